"""What the kernels know of their card, and how one starts before the last has ended.

A decoding step is hundreds of short kernels, and memory idles between them. From Hopper on, a kernel can be launched
early (CUDA's programmatic dependent launch): it starts while the one before it runs, and may fetch weights meanwhile.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# Triton's interpreter runs no PTX, and its bfloat16 arithmetic is wrong, so there a kernel computes in float32.
IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Gpu(NamedTuple):
    processors: int
    generation: int  # the compute capability's major number

    @property
    def has_tensor_memory(self) -> bool:
        """Blackwell's server cards, where Triton miscompiles a dot that feeds a dot (triton#10821, triton#9871).

        It does so only on tiles of 64 rows or more with 4 or 8 warps, so kernels with such dots take smaller tiles.
        """
        return self.generation in (10, 11)

    @property
    def early_launch(self) -> dict[str, Any]:
        """The launch arguments of a kernel that calls `await_inputs`."""
        return dict.fromkeys(("EARLY", "launch_pdl"), self.generation >= 9)


@triton.jit
def await_inputs(EARLY: tl.constexpr) -> None:
    """Every program calls this before it loads, stores or returns. Then all earlier kernels have ended."""
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(starts: tl.tensor, wanted: tl.tensor, BYTES: tl.constexpr) -> None:
    """Asks for BYTES from each wanted address to be brought into the L2 cache. All are multiples of 16."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $3; mov.b32 $0, 0; }",
        "=r,l,r,r",
        [starts.to(tl.int64), wanted.to(tl.int32), tl.full(starts.shape, BYTES, tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
