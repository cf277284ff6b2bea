"""Matrix products with quantised weights, of any number of rows. Each takes in what surrounds it."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.interface import Gate, Matrix, Norm
from runtime.kernels.triton.codes import LONGEST_SPAN, RESTORE, add_span, arguments_of, scaling_at, times_codes
from runtime.kernels.triton.gpu import Gpu, await_inputs, must_upcast
from runtime.kernels.triton.products import finish, prefetch_weights, read_once

_PIECES = tl.constexpr(32)  # in a step of a single row's product: one for each thread of its warp
_PIECE_BYTES = tl.constexpr(16)  # one load of a thread. A group is whole pieces
_PREFETCHED_BYTES = 2048  # of each line


class Launch(NamedTuple):
    rows: int  # of a program
    lines: int  # of a program: rows of weights, of which a gated output has two
    groups: int  # in a step of a tile's loop. Few rows give few programs, so then each warp takes a group
    warps: int
    depth: int  # steps whose loads are in flight at once


def launch_for(rows: int, group: int, dtype: torch.dtype) -> Launch:
    """These fit sm_89's shared memory. Triton unpacks in registers only if each warp has 16 lines."""
    if rows == 1:
        return Launch(1, 8, 0, 1, 2)
    if dtype == torch.float32:  # which has no use for tensor cores
        return Launch(16, 16, 1, 8, 2)
    if rows <= 16:
        return Launch(16, 16, 4, 4, 4)
    if rows <= 96:  # a step's activations must give each thread 16 bytes
        return Launch(32 if group > 32 else 64, 64, 1, 4, 4)
    return Launch(128, 64, 1, 4, 3)


@triton.jit
def _lines(
    program: tl.tensor, OUTPUTS: tl.constexpr, OWN: tl.constexpr, GATE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A program's rows of weights, [lines, 1], and which of them exist. A gate's row is followed by its other half."""
    HALVES: tl.constexpr = 2 if GATE else 1
    numbers = tl.arange(0, OWN * HALVES)[:, None]
    outputs = program.to(tl.int64) * OWN + numbers // HALVES
    return numbers % HALVES * OUTPUTS + outputs, outputs < OUTPUTS


@triton.jit
def _apart(fours: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """From [a, b, 4] to four of [a, b]."""
    even, odd = fours.reshape(fours.shape[0], fours.shape[1], 2, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    return first, second, third, fourth


@triton.jit
def _piece_dots(
    words: tl.tensor,  # [lines, pieces, 4]
    x: tl.tensor,
    gains: tl.tensor,
    first_inputs: tl.tensor,  # [pieces]
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    PLANE_INPUTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each piece: codes . (x * gains), the sum of x * gains, and that of x^2, for the norm's scale."""
    dots = tl.zeros([words.shape[0], words.shape[1]], tl.float32)
    total = tl.zeros(first_inputs.shape, tl.float32)
    squares = tl.zeros(first_inputs.shape, tl.float32)
    each_word = _apart(words)
    for word in tl.static_range(4):
        for plane in tl.static_range(8 // BITS):
            inputs = first_inputs[:, None] + plane * PLANE_INPUTS + 4 * word + tl.arange(0, 4)[None, :]
            values = tl.load(x + inputs, mask=inputs < INPUTS, other=0.0).to(tl.float32)
            if gains is not None:
                squares += tl.sum(values * values, 1)
                values *= tl.load(gains + inputs, mask=inputs < INPUTS, other=0.0)
            total += tl.sum(values, 1)
            each_value = _apart(values[None, :, :])
            for byte in tl.static_range(4):  # a subnormal has room for half a word
                half = each_word[word] >> byte // 2 * 16
                dots += times_codes(half, each_value[byte], byte % 2 * 8 + plane * BITS, BITS)
    return dots * RESTORE, total, squares


@triton.jit
def _quantised_row_product(
    out: tl.tensor,  # [OUTPUTS]
    x: tl.tensor,  # [INPUTS]
    weights: tl.tensor,  # [OUTPUTS, groups, bytes]; if GATE, the gate's and then as many again
    bias: tl.tensor,
    gains: tl.tensor,  # of the norm, or None
    eps: tl.tensor,
    scales: tl.tensor,  # [OUTPUTS, groups]
    zeros: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OWN: tl.constexpr,
    DEPTH: tl.constexpr,
    PREFETCHED_BYTES: tl.constexpr,
    GATE: tl.constexpr,
    SCALE: tl.constexpr,
    ADD: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Each thread keeps its own pieces from the load to the sum, so nothing passes through shared memory."""
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    BYTES: tl.constexpr = GROUP * BITS // 8
    LINE_BYTES: tl.constexpr = GROUPS * BYTES
    prefetch_weights(weights, OUTPUTS, LINE_BYTES, OWN, GATE, PREFETCHED_BYTES)
    await_inputs(EARLY)
    lines, live = _lines(tl.program_id(0), OUTPUTS, OWN, GATE)
    first_words = (weights + lines * LINE_BYTES).to(tl.pointer_type(tl.int32))
    sums = tl.zeros([lines.shape[0], _PIECES], tl.float32)
    squares = tl.zeros([_PIECES], tl.float32)
    for start in tl.range(0, LINE_BYTES, _PIECES * _PIECE_BYTES, loop_unroll_factor=DEPTH):
        places = start // 4 + tl.arange(0, _PIECES * 4)[None, :]
        words = read_once(first_words + places, live & (places < LINE_BYTES // 4)).reshape(lines.shape[0], _PIECES, 4)
        first_bytes = start + tl.arange(0, _PIECES) * _PIECE_BYTES
        groups = first_bytes // BYTES
        at = lines * GROUPS + groups[None, :]
        scale, zero = scaling_at(scales + at, zeros + at, live & (groups < GROUPS)[None, :], BITS)
        first_inputs = groups * GROUP + first_bytes % BYTES
        dots, sum_of_x, own_squares = _piece_dots(words, x, gains, first_inputs, INPUTS, BITS, BYTES)
        sums += (dots - zero * sum_of_x[None, :]) * scale
        squares += own_squares
    y = tl.sum(sums, 1)
    if gains is not None:
        y *= tl.rsqrt(tl.sum(squares) / INPUTS + eps)
    up = y
    if GATE:
        y, up = y.reshape(OWN, 2).split()
    own = tl.program_id(0).to(tl.int64) * OWN + tl.arange(0, OWN)
    finish(out + own, own < OUTPUTS, y, up, bias, own, OUTPUTS, GATE, SCALE, ADD)


@triton.jit(do_not_specialize=["row_count"])
def _quantised_tile_product(
    out: tl.tensor,  # [rows, OUTPUTS]
    x: tl.tensor,  # [rows, INPUTS]
    weights: tl.tensor,
    bias: tl.tensor,
    row_count: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    UPCAST: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OWN: tl.constexpr,
    GROUPS_A_STEP: tl.constexpr,
    GATE: tl.constexpr,
    SCALE: tl.constexpr,
    ADD: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Programs with the same weights are neighbours in the grid, so that the L2 cache serves all but the first."""
    await_inputs(EARLY)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[None, :]
    lines, live = _lines(tl.program_id(1), OUTPUTS, OWN, GATE)
    x_rows, live_rows = x + rows * INPUTS, rows < row_count
    if GROUPS_A_STEP > 1:
        y = tl.zeros([GROUPS_A_STEP, lines.shape[0], ROWS], tl.float32)
        in_step = tl.arange(0, GROUPS_A_STEP)[:, None, None]
    else:
        y, in_step = tl.zeros([lines.shape[0], ROWS], tl.float32), 0
    for first in range(0, (INPUTS + GROUP - 1) // GROUP * (GROUP // SPAN), GROUPS_A_STEP):
        span = first + in_step
        y = add_span(y, x_rows, live_rows, weights, scales, zeros, lines, live, span, INPUTS, BITS, GROUP, SPAN, UPCAST)
    if GROUPS_A_STEP > 1:
        y = tl.sum(y, 0)
    up = y
    if GATE:
        y, up = y.reshape(OWN, 2, ROWS).permute(0, 2, 1).split()
    outputs = tl.program_id(1) * OWN + tl.arange(0, OWN)[:, None]
    inside = (outputs < OUTPUTS) & live_rows
    finish(out + rows * OUTPUTS + outputs, inside, y, up, bias, outputs, OUTPUTS, GATE, SCALE, ADD)


def product(
    out: Tensor,
    x: Tensor,
    matrix: Matrix,
    norm: Norm | None,
    gate: Gate | None,
    add: bool,
    gpu: Gpu,
    launch: Launch | None = None,
) -> None:
    """Writes or adds to `out`. `x` is in the order of the matrix's columns. `norm` needs one row."""
    (rows, inputs), outputs, early = x.shape, out.shape[1], gpu.early_launch
    codes = arguments_of(matrix)
    launch = launch or launch_for(rows, codes["GROUP"], x.dtype)
    own = launch.lines // (2 if gate else 1)
    tensors = (out, x, matrix.weights, matrix.bias)
    shape: dict[str, Any] = {
        "OUTPUTS": outputs,
        "INPUTS": inputs,
        "OWN": own,
        "GATE": int(gate or 0),
        "SCALE": matrix.scale,
        "ADD": add,
        "num_warps": launch.warps,
        **codes,
        **early,
    }
    if rows == 1:
        prefetched = min(_PREFETCHED_BYTES, matrix.weights.shape[1]) if early["EARLY"] else 0
        _quantised_row_product[(triton.cdiv(outputs, own),)](
            *tensors,
            *(norm or (None, 0.0)),
            DEPTH=launch.depth,
            PREFETCHED_BYTES=prefetched,
            **shape,
        )
    else:
        assert norm is None
        _quantised_tile_product[triton.cdiv(rows, launch.rows), triton.cdiv(outputs, own)](
            *tensors,
            rows,
            SPAN=codes["GROUP"] if launch.groups > 1 else min(codes["GROUP"], LONGEST_SPAN),
            ROWS=launch.rows,
            GROUPS_A_STEP=launch.groups,
            UPCAST=must_upcast(x),
            num_stages=launch.depth,
            maxnreg=255,
            **shape,
        )
