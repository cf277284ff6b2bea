"""The matmul of one row with quantised weights. It fuses the norm before it, and the activation or sum after it."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.interface import Gate, Matrix, Norm
from runtime.kernels.triton.codes import RESTORE, arguments_of, scaling_at, times_codes
from runtime.kernels.triton.gpu import Gpu, await_inputs
from runtime.kernels.triton.matmul import epilogue, prefetch_weights, read_once
from runtime.kernels.triton.tiles import weight_rows_of

_VECTOR_BYTES = tl.constexpr(16)  # A vector is what one thread loads at once. A group of codes is whole vectors.


class Launch(NamedTuple):
    w_rows: int  # rows of weights in a program, of which a gated output has two
    warps: int
    depth: int  # steps whose loads are in flight at once
    prefetched: int  # bytes of each row of weights that a program prefetches while earlier kernels run


def launch_for(matrix: Matrix, gpu: Gpu) -> Launch:
    return Launch(8, 1, 2, 2048)


@triton.jit
def _unbind(fours: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Splits [a, b, 4] into four tensors of [a, b]."""
    even, odd = fours.reshape(fours.shape[0], fours.shape[1], 2, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    return first, second, third, fourth


@triton.jit
def _vector_dots(
    words: tl.tensor,  # [w_rows, vectors, 4]
    x: tl.tensor,
    gains: tl.tensor,
    first_inputs: tl.tensor,  # [vectors]
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    PLANE_INPUTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each vector: codes . (x * gains), the sum of x * gains, and that of x^2, for the norm's scale."""
    dots = tl.zeros([words.shape[0], words.shape[1]], tl.float32)
    total = tl.zeros(first_inputs.shape, tl.float32)
    squares = tl.zeros(first_inputs.shape, tl.float32)
    each_word = _unbind(words)
    for word in tl.static_range(4):
        for plane in tl.static_range(8 // BITS):
            inputs = first_inputs[:, None] + plane * PLANE_INPUTS + 4 * word + tl.arange(0, 4)[None, :]
            values = tl.load(x + inputs, mask=inputs < INPUTS, other=0.0).to(tl.float32)
            if gains is not None:
                squares += tl.sum(values * values, 1)
                values *= tl.load(gains + inputs, mask=inputs < INPUTS, other=0.0)
            total += tl.sum(values, 1)
            each_value = _unbind(values[None, :, :])
            for byte in tl.static_range(4):  # A subnormal has room for half a word.
                half = each_word[word] >> byte // 2 * 16
                dots += times_codes(half, each_value[byte], byte % 2 * 8 + plane * BITS, BITS)
    return dots * RESTORE, total, squares


@triton.jit
def _quantised_row_matmul(
    out: tl.tensor,  # [OUTPUTS]
    x: tl.tensor,  # [INPUTS]
    weights: tl.tensor,  # [OUTPUTS, groups, bytes]; if GATE, the gate's and then as many again
    bias: tl.tensor,
    gains: tl.tensor,  # the norm's gains, or None
    eps: tl.tensor,
    scales: tl.tensor,  # [OUTPUTS, groups]
    zeros: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    VECTORS: tl.constexpr,  # vectors in a step: one for each thread
    DEPTH: tl.constexpr,
    PREFETCHED_BYTES: tl.constexpr,
    GATE: tl.constexpr,
    SCALE: tl.constexpr,
    ADD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each thread keeps its own vectors from the load to the sum, so nothing passes through shared memory."""
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    BYTES: tl.constexpr = GROUP * BITS // 8
    W_ROW_BYTES: tl.constexpr = GROUPS * BYTES
    prefetch_weights(weights, tl.program_id(0), OUTPUTS, W_ROW_BYTES, BLOCK_N, GATE, PREFETCHED_BYTES)
    await_inputs(PDL)
    w_rows, live = weight_rows_of(tl.program_id(0), OUTPUTS, BLOCK_N, GATE)
    first_words = (weights + w_rows * W_ROW_BYTES).to(tl.pointer_type(tl.int32))
    sums = tl.zeros([w_rows.shape[0], VECTORS], tl.float32)
    squares = tl.zeros([VECTORS], tl.float32)
    for start in tl.range(0, W_ROW_BYTES, VECTORS * _VECTOR_BYTES, loop_unroll_factor=DEPTH):
        places = start // 4 + tl.arange(0, VECTORS * 4)[None, :]
        words = read_once(first_words + places, live & (places < W_ROW_BYTES // 4)).reshape(w_rows.shape[0], VECTORS, 4)
        first_bytes = start + tl.arange(0, VECTORS) * _VECTOR_BYTES
        groups = first_bytes // BYTES
        at = w_rows * GROUPS + groups[None, :]
        scale, zero = scaling_at(scales + at, zeros + at, live & (groups < GROUPS)[None, :], BITS)
        first_inputs = groups * GROUP + first_bytes % BYTES
        dots, sum_of_x, own_squares = _vector_dots(words, x, gains, first_inputs, INPUTS, BITS, BYTES)
        sums += (dots - zero * sum_of_x[None, :]) * scale
        squares += own_squares
    y = tl.sum(sums, 1)
    if gains is not None:
        y *= tl.rsqrt(tl.sum(squares) / INPUTS + eps)
    up = y
    if GATE:
        y, up = y.reshape(BLOCK_N, 2).split()
    own = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    epilogue(out + own, own < OUTPUTS, y, up, bias, own, OUTPUTS, GATE, SCALE, ADD)


def row_matmul(
    out: Tensor,
    x: Tensor,
    matrix: Matrix,
    norm: Norm | None,
    gate: Gate | None,
    add: bool,
    gpu: Gpu,
    launch: Launch | None = None,
) -> None:
    """Multiplies one row, in the order of the matrix's columns, and writes the result to `out` or adds it there."""
    inputs, outputs = x.shape[1], out.shape[1]
    launch = launch or launch_for(matrix, gpu)
    pdl = gpu.pdl_arguments
    own = launch.w_rows // (2 if gate else 1)
    _quantised_row_matmul[(triton.cdiv(outputs, own),)](
        *(out, x, matrix.weights, matrix.bias),
        *(norm or (None, 0.0)),
        **arguments_of(matrix),
        OUTPUTS=outputs,
        INPUTS=inputs,
        BLOCK_N=own,
        DEPTH=launch.depth,
        PREFETCHED_BYTES=min(launch.prefetched, matrix.weights.shape[1]) if pdl["PDL"] else 0,
        GATE=int(gate or 0),
        SCALE=matrix.scale,
        ADD=add,
        num_warps=launch.warps,
        VECTORS=32 * launch.warps,
        maxnreg=255,  # Left to itself, ptxas may spill a few registers to fit one more program.
        **pdl,
    )
