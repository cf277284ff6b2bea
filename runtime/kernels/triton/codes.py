"""What the products with quantised weights share: codes are unpacked in registers, between their load and their use.

A plane is the codes at one place in a group's bytes. At 4 bits there are two, each of consecutive inputs.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.interface import Matrix
from runtime.kernels.triton.gpu import Gpu, await_inputs

RESTORE = tl.constexpr(2.0**69)  # the part of 2^149 that `times_codes` leaves out, to stay within float32
_COLUMNS = tl.constexpr(512)
LONGEST_SPAN = 64  # more codes at once would not leave a large tile enough registers


def arguments_of(matrix: Matrix) -> dict[str, Any]:
    """For a kernel that calls the functions here. Floats have no scales."""
    if (scaling := matrix.scaling) is None:
        return {"scales": None, "zeros": None, "BITS": 0, "GROUP": 0}
    return {
        "scales": scaling.scales,
        "zeros": scaling.zeros,
        "BITS": scaling.format.bits,
        "GROUP": scaling.format.group,
    }


@triton.jit
def times_codes(packed: tl.tensor, factors: tl.tensor, PLACE: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """factors * the codes at bit PLACE / RESTORE, in float32.

    Converting an integer would be the slowest instruction of all. But its bits, as they lie, are the subnormal float
    code * 2^(PLACE - 149), which a GPU multiplies exactly and at full speed.
    """
    subnormals = (packed & ((1 << BITS) - 1 << PLACE)).to(tl.float32, bitcast=True)
    return subnormals * (factors * (2.0 ** (149 - PLACE) / RESTORE))


@triton.jit
def scaling_at(scales: tl.tensor, zeros: tl.tensor, mask: tl.tensor, BITS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Scales, and zeros in codes, as float32."""
    scale = tl.load(scales, mask=mask, other=0.0)
    zero = tl.load(zeros, mask=mask, other=0)
    return scale.to(tl.float32), zero.to(tl.float32) * ((1 << BITS) / 256)


@triton.jit
def add_span(
    y: tl.tensor,  # [outputs, rows]
    x_rows: tl.tensor,  # [1, rows] where each starts
    live_rows: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    outputs: tl.tensor,  # [outputs, 1]
    live_outputs: tl.tensor,
    span: tl.tensor,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    UPCAST: tl.constexpr,
) -> tl.tensor:
    """Adds to `y` the products of a span: SPAN of one group's codes. Spans of [spans, 1, 1] have a tile each."""
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    BYTES: tl.constexpr = GROUP * BITS // 8
    SPAN_BYTES: tl.constexpr = SPAN * BITS // 8
    group = span // (GROUP // SPAN)
    first_byte = span % (GROUP // SPAN) * SPAN_BYTES
    at = outputs * GROUPS + group
    inside = live_outputs & (group < GROUPS)
    places = tl.arange(0, SPAN_BYTES)
    packed = tl.load(weights + at * BYTES + first_byte + places[None, :], mask=inside, other=0).to(tl.int32)
    scale, zero = scaling_at(scales + at, zeros + at, inside, BITS)
    for plane in tl.static_range(8 // BITS):
        inputs = group * GROUP + plane * BYTES + first_byte + places[:, None]
        values = tl.load(x_rows + inputs, mask=live_rows & (inputs < INPUTS), other=0.0)
        if UPCAST:
            values = values.to(tl.float32)
        unpacked = times_codes(packed, scale, BITS * plane, BITS) * RESTORE - zero * scale
        y = tl.dot(unpacked.to(values.dtype), values, y, input_precision="ieee")
    return y


@triton.jit
def _reorder(
    out: tl.tensor,  # [rows, COLUMNS]
    x: tl.tensor,  # [rows / COPIES, INPUTS]
    orders: tl.tensor,  # [experts, COLUMNS]
    experts: tl.tensor,  # [rows]; None if there is one order
    COPIES: tl.constexpr,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    if experts is not None:
        orders += tl.load(experts + row) * COLUMNS
    inputs = tl.load(orders + columns, mask=columns < COLUMNS, other=-1)
    values = tl.load(x + row // COPIES * INPUTS + inputs, mask=inputs >= 0, other=0.0)
    tl.store(out + row * COLUMNS + columns, values, mask=columns < COLUMNS)


def in_order_of(matrix: Matrix, x: Tensor, gpu: Gpu, experts: Tensor | None = None) -> Tensor:
    """Activations in the order of the matrix's columns. Experts each have their own, so each choice gets a row."""
    if matrix.scaling is None or (order := matrix.scaling.order) is None:
        return x
    rows = len(x if experts is None else experts)
    columns = order.shape[-1]
    out = x.new_empty(rows, columns)
    grid = (rows, triton.cdiv(columns, _COLUMNS.value))
    _reorder[grid](out, x, order, experts, rows // len(x), x.shape[1], columns, **gpu.early_launch)
    return out
