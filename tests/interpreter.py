"""Makes Triton's interpreter faster, and says which tests cannot run where it is broken."""

import re
from importlib.metadata import version

from packaging.version import Version

_NEEDING_IT = r"[Tt]riton|test_real_shapes|test_cuda_double|test_gpu_check_rehearses"
# Before Triton 3.7 the interpreter takes a loop's bound from an array, which numpy refuses from 2.4 on.
_IS_BROKEN = Version(version("triton")) < Version("3.7") and Version(version("numpy")) >= Version("2.4")


def is_broken_for(test_id):
    return _IS_BROKEN and re.search(_NEEDING_IT, test_id) is not None


def patch_once_a_launch():
    """It patches the whole language again for each call of one jit function by another. Once a module is enough."""
    from triton.runtime import interpreter

    launch, call, patched = interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__, set()

    def launch_afresh(executor, *arguments, **options):
        patched.clear()
        return launch(executor, *arguments, **options)

    def call_patched(function, *arguments, **options):
        if function.fn.__module__ in patched:
            return function.rewrite()(*arguments, **options)
        patched.add(function.fn.__module__)
        return call(function, *arguments, **options)

    interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__ = launch_afresh, call_patched


def dot_as_on_tensor_cores(builder, a, b, sums, *precision):
    """Adds 16 products at a time to the sums, in order. numpy's own matmul chooses its order by the tile's shape."""
    total = sums.data
    for first in range(0, a.data.shape[-1], 16):
        products = a.data[..., first : first + 16].astype("float64") @ b.data[..., first : first + 16, :]
        total = (total + products).astype(sums.data.dtype)
    return type(sums)(total, sums.dtype)


def prepare_for_batch_invariance(set_attribute=setattr):
    """The interpreter then sums as a GPU does, and short contexts reach every stripe of attention, and wrap around."""
    from triton.runtime.interpreter import InterpreterBuilder

    from runtime.kernels.triton import invariant_attention

    set_attribute(InterpreterBuilder, "create_dot", dot_as_on_tensor_cores)
    set_attribute(invariant_attention, "SPAN", 64)
    set_attribute(invariant_attention, "STRIPES", 4)
