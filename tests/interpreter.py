"""Makes Triton's interpreter faster, and says which tests cannot run where it is broken."""

import re
from importlib.metadata import version

from packaging.version import Version

_NEEDING_IT = r"triton|test_real_shapes|test_cuda_double|test_gpu_check_rehearses"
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
