"""What the delta rule's recurrent and chunked kernels share: a request's positions, and its cells' addresses."""

import triton
import triton.language as tl

from runtime.kernels.interface import CELL_POSITIONS, CONV_WIDTH

CELL = tl.constexpr(CELL_POSITIONS)
EARLIER_TAPS = tl.constexpr(CONV_WIDTH - 1)  # the positions before its own that the convolution reads


@triton.jit
def paged(
    memory: tl.tensor, blocks: tl.tensor, at: tl.tensor, mask: tl.tensor, STRIDE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The addresses of the elements `at` in the memory that the block ids at `blocks` make, end to end."""
    return memory + tl.load(blocks + at // BLOCK, mask=mask, other=0).to(tl.int64) * STRIDE + at % BLOCK


@triton.jit
def span_of(query_starts: tl.tensor, kv_lens: tl.tensor, request: tl.tensor) -> tuple[tl.tensor, ...]:
    """A request's first row in the batch, that row's position, and the position after its last row."""
    first_row = tl.load(query_starts + request)
    end = tl.load(kv_lens + request)
    return first_row, end - (tl.load(query_starts + request + 1) - first_row), end


@triton.jit
def middle_of(start: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The bounds of a request's middle: the whole cells of positions [start, end) that neither read nor write a log.

    Their convolution reads only rows of this batch, and they lie before the last two cells, which are logged. If there
    are none, both bounds are `end`.
    """
    first = tl.where(start > 0, tl.cdiv(start + EARLIER_TAPS, CELL) * CELL, 0)
    last = (end // CELL - 1) * CELL
    return tl.where(first < last, first, end), tl.where(first < last, last, end)


@triton.jit
def decay_and_strength(
    b: tl.tensor, a: tl.tensor, rate: tl.tensor, least_step: tl.tensor, most_step: tl.tensor, MAMBA: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The log of the state's decay, and the factor of what is added to it. `a` includes its bias."""
    step = tl.where(a > 20, a, tl.log(1 + tl.exp(tl.minimum(a, 20, tl.PropagateNan.ALL))))  # softplus(a)
    if MAMBA:
        step = tl.clamp(step, least_step, most_step, tl.PropagateNan.ALL)
    return -rate * step, step if MAMBA else tl.sigmoid(b)
