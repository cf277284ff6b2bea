"""The matmul of one row, with floats or codes, and the prefetch and epilogue that every matmul of a few rows shares.

Such a matmul is bound by reading the weights and by its launch. So it fuses the activation or the residual sum after
it, and with one row also the norm before it. A program computes BLOCK_N outputs.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.cases import LinearCase
from runtime.kernels.interface import Gate, Matrix, Norm
from runtime.kernels.triton.codes import (
    FP4_INPUTS,
    FP4_UNIT,
    FP8_UNIT,
    RESTORE,
    arguments_of,
    fp4_in_units,
    fp4_scale_at,
    fp8_in_units,
    scaling_at,
    times_codes,
)
from runtime.kernels.triton.fused import activate
from runtime.kernels.triton.gpu import Gpu, await_inputs, prefetch
from runtime.kernels.triton.tiles import weight_rows_of

_VECTOR_BYTES = tl.constexpr(16)  # A vector is what one thread loads at once. A group of codes is whole vectors.


class Launch(NamedTuple):
    outputs: int  # outputs in a program
    inputs: int  # floats in one step of the loop. With codes, a step has a vector for each thread
    warps: int
    depth: int  # steps whose loads are in flight at once
    prefetched: int  # elements of each row of weights that a program prefetches while earlier kernels run

    def __str__(self) -> str:
        return f"{self.outputs}×{self.inputs} w{self.warps} d{self.depth} p{self.prefetched}"


def launches_for(case: LinearCase) -> list[Launch]:
    if case.matrix.format:  # A program has 8 or 4 rows of codes, of which a gated output takes two.
        return [Launch(w_rows // (2 if case.gate else 1), 0, 1, 2, 2048) for w_rows in (8, 4)]
    return [Launch(4, 1024, 4, 2, 1024), Launch(2, 1024, 4, 4, 4096)]


@triton.jit
def prefetch_weights(
    weights: tl.tensor,
    program: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    GATE: tl.constexpr,
    BYTES: tl.constexpr,
) -> None:
    """Prefetches the first BYTES of each of a program's rows of weights, with a thread for each row."""
    if BYTES:
        thread = tl.arange(0, 32 * tl.extra.cuda.num_warps())
        output = program.to(tl.int64) * BLOCK_N + thread % BLOCK_N
        wanted = (thread < BLOCK_N * (2 if GATE else 1)) & (output < OUTPUTS)
        prefetch(weights + (thread // BLOCK_N * OUTPUTS + output) * INPUTS, wanted, BYTES)


@triton.jit
def read_once(at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(at, mask=mask, other=0.0, eviction_policy="evict_first")


@triton.jit
def epilogue(
    at: tl.tensor,
    inside: tl.tensor,
    y: tl.tensor,
    up: tl.tensor,
    bias: tl.tensor,
    outputs: tl.tensor,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,
    SCALE: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    """Applies the bias, the scale and the gate to a matmul's sums. It stores them at `at`, or adds them there."""
    if bias is not None:
        y += tl.load(bias + outputs, mask=outputs < OUTPUTS, other=0.0).to(tl.float32)
        if GATE:
            up += tl.load(bias + OUTPUTS + outputs, mask=outputs < OUTPUTS, other=0.0).to(tl.float32)
    y *= SCALE
    if GATE:
        y = activate(y, GATE) * up * SCALE
    if ADD:
        y += tl.load(at, mask=inside, other=0.0).to(tl.float32)
        tl.debug_barrier()  # Several warps may hold a value, and all must read it before one overwrites it.
    tl.store(at, y, mask=inside)


@triton.jit
def _row_matmul(
    out: tl.tensor,  # [OUTPUTS]
    x: tl.tensor,  # [INPUTS]
    weights: tl.tensor,  # [OUTPUTS, INPUTS]; if GATE, the gate's and then as many again
    bias: tl.tensor,
    gains: tl.tensor,  # the norm's gains, or None
    eps: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STEP: tl.constexpr,
    DEPTH: tl.constexpr,
    PREFETCHED_BYTES: tl.constexpr,
    GATE: tl.constexpr,
    SCALE: tl.constexpr,
    ADD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    prefetch_weights(weights, tl.program_id(0), OUTPUTS, INPUTS, BLOCK_N, GATE, PREFETCHED_BYTES)
    await_inputs(PDL)
    outputs = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    live = outputs < OUTPUTS
    sums = tl.zeros([BLOCK_N, STEP], tl.float32)
    ups = tl.zeros([BLOCK_N, STEP], tl.float32)
    squares = tl.zeros([1, STEP], tl.float32)
    for start in tl.range(0, INPUTS, STEP, loop_unroll_factor=DEPTH):
        inputs = start + tl.arange(0, STEP)[None, :]
        values = tl.load(x + inputs, mask=inputs < INPUTS, other=0.0).to(tl.float32)
        if gains is not None:  # The norm's scale is applied at the end.
            squares += values * values
            values *= tl.load(gains + inputs, mask=inputs < INPUTS, other=0.0)
        at = weights + outputs[:, None] * INPUTS + inputs
        inside = live[:, None] & (inputs < INPUTS)
        sums += read_once(at, inside).to(tl.float32) * values
        if GATE:
            ups += read_once(at + OUTPUTS * INPUTS, inside).to(tl.float32) * values
    y, up = tl.sum(sums, 1), tl.sum(ups, 1)
    if gains is not None:
        scale = tl.rsqrt(tl.sum(squares) / INPUTS + eps)
        y, up = y * scale, up * scale
    epilogue(out + outputs, live, y, up, bias, outputs, OUTPUTS, GATE, SCALE, ADD)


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
    IS_FLOAT: tl.constexpr,
    FIRST_PLANE: tl.constexpr,
    END_PLANE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Gives for each vector codes . (x * gains), the sum of x * gains for the zero, and that of x^2 for the norm."""
    dots = tl.zeros([words.shape[0], words.shape[1]], tl.float32)
    total = tl.zeros(first_inputs.shape, tl.float32)
    squares = tl.zeros(first_inputs.shape, tl.float32)
    each_word = _unbind(words)
    for word in tl.static_range(4):
        for plane in tl.static_range(FIRST_PLANE, END_PLANE):
            inputs = first_inputs[:, None] + plane * PLANE_INPUTS + 4 * word + tl.arange(0, 4)[None, :]
            values = tl.load(x + inputs, mask=inputs < INPUTS, other=0.0).to(tl.float32)
            if gains is not None:
                squares += tl.sum(values * values, 1)
                values *= tl.load(gains + inputs, mask=inputs < INPUTS, other=0.0)
            total += tl.sum(values, 1)
            each_value = _unbind(values[None, :, :])
            for byte in tl.static_range(4):
                if IS_FLOAT and BITS == 4:
                    dots += fp4_in_units(each_word[word], 2 * byte + plane) * (
                        each_value[byte] * (1 / FP4_UNIT / RESTORE)
                    )
                elif IS_FLOAT:
                    dots += fp8_in_units(each_word[word], byte) * (each_value[byte] * (1 / FP8_UNIT / RESTORE))
                else:  # A subnormal has room for half a word.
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
    factors: tl.tensor,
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
    PACKED: tl.constexpr = GROUP if factors is None else FP4_INPUTS  # the inputs whose planes lie in the same bytes
    GROUPS: tl.constexpr = (INPUTS + PACKED - 1) // PACKED
    BYTES: tl.constexpr = PACKED * BITS // 8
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
        inside = live & (groups < GROUPS)[None, :]
        first_inputs = groups * PACKED + first_bytes % BYTES
        if factors is not None:  # The codes are FP4, and each plane of a vector has a scale of its own.
            for plane in tl.static_range(2):
                within = (first_bytes % BYTES + plane * BYTES)[None, :]
                scale = fp4_scale_at(scales + at * (PACKED // GROUP) + within // GROUP, inside, GROUP)
                dots, _, own_squares = _vector_dots(
                    words, x, gains, first_inputs, INPUTS, 4, BYTES, True, plane, plane + 1
                )
                sums += dots * scale
                squares += own_squares
        else:
            if zeros is None:
                scale = tl.load(scales + at, mask=inside, other=0.0)
            else:
                scale, zero = scaling_at(scales + at, zeros + at, inside, BITS)
            dots, sum_of_x, own_squares = _vector_dots(
                words, x, gains, first_inputs, INPUTS, BITS, BYTES, zeros is None, 0, 8 // BITS
            )
            if zeros is not None:
                dots -= zero * sum_of_x[None, :]
            sums += dots * scale
            squares += own_squares
    if factors is not None:
        sums *= tl.load(factors + w_rows)
    y = tl.sum(sums, 1)
    if gains is not None:
        y *= tl.rsqrt(tl.sum(squares) / INPUTS + eps)
    up = y
    if GATE:
        y, up = y.reshape(BLOCK_N, 2).split()
    outputs = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    epilogue(out + outputs, outputs < OUTPUTS, y, up, bias, outputs, OUTPUTS, GATE, SCALE, ADD)


def row_matmul(
    out: Tensor,
    x: Tensor,
    matrix: Matrix,
    norm: Norm | None,
    gate: Gate | None,
    add: bool,
    gpu: Gpu,
    launch: Launch,
) -> None:
    """Multiplies one row, in the order of the matrix's columns, and writes the result to `out` or adds it there."""
    inputs, outputs = x.shape[1], out.shape[1]
    if matrix.scaling:
        kernel = _quantised_row_matmul
        # Left to itself, ptxas may spill a few registers to fit one more program.
        own_arguments = arguments_of(matrix) | {"VECTORS": 32 * launch.warps, "maxnreg": 255}
    else:
        kernel = _row_matmul
        own_arguments = {"STEP": min(launch.inputs, max(16, triton.next_power_of_2(inputs)))}
    weights = matrix.weights
    w_row_bytes = weights.shape[1] * weights.itemsize
    can_prefetch = gpu.launches_early and w_row_bytes % 16 == 0
    kernel[(triton.cdiv(outputs, launch.outputs),)](
        *(out, x, weights, matrix.bias),
        *(norm or (None, 0.0)),
        OUTPUTS=outputs,
        INPUTS=inputs,
        BLOCK_N=launch.outputs,
        DEPTH=launch.depth,
        PREFETCHED_BYTES=min(launch.prefetched * weights.itemsize, w_row_bytes) if can_prefetch else 0,
        GATE=int(gate or 0),
        SCALE=matrix.scale,
        ADD=add,
        num_warps=launch.warps,
        **own_arguments,
        **gpu.pdl_arguments,
    )
