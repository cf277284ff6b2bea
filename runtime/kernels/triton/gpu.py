"""What the kernels know of their GPU, and programmatic dependent launch (PDL).

A decoding step is hundreds of short kernels, and memory idles between them. From Hopper on, PDL lets a kernel start
while the one before it still runs, and prefetch its weights meanwhile.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# Triton's interpreter runs no PTX, and its bfloat16 arithmetic is wrong, so there a kernel computes in float32.
IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Gpu(NamedTuple):
    sms: int  # streaming multiprocessors
    generation: int  # the compute capability's major number
    minor: int = 0
    may_launch_early: bool = True  # This is false if PDL has not passed its proof.

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        if device.type == "cuda":
            card = torch.cuda.get_device_properties(device)
            return cls(card.multi_processor_count, card.major, card.minor)
        return cls(8, 0)  # The interpreter runs one program at a time, so few SMs will do.

    @property
    def has_large_shared_memory(self) -> bool:
        """Whether a program may have 227 KB of shared memory. Other cards' launch shapes keep within 99 KB."""
        return self.generation in (9, 10, 11)

    @property
    def has_tensor_memory(self) -> bool:
        """Whether this is a Blackwell server GPU, where Triton miscompiles chained dots (triton#10821, triton#9871).

        It does so only on tiles of 64 rows or more with 4 or 8 warps, so kernels with such dots take smaller tiles.
        """
        return self.generation in (10, 11)

    @property
    def launches_early(self) -> bool:
        return self.generation >= 9 and self.may_launch_early

    @property
    def pdl_arguments(self) -> dict[str, Any]:
        """The launch arguments of a kernel that calls `await_inputs`."""
        return dict.fromkeys(("PDL", "launch_pdl"), self.launches_early)


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    """Waits for all earlier kernels to end. Every program calls this before it loads, stores or returns."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(starts: tl.tensor, wanted: tl.tensor, BYTES: tl.constexpr) -> None:
    """Prefetches BYTES from each wanted address into the L2 cache. The addresses and BYTES are multiples of 16."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $3; mov.b32 $0, 0; }",
        "=r,l,r,r",
        [starts.to(tl.int64), wanted.to(tl.int32), tl.full(starts.shape, BYTES, tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
