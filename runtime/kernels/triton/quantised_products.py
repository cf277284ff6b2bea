"""Matrix products with quantised weights, of any number of rows. Each takes in what surrounds it."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.interface import Gate, Matrix, Norm
from runtime.kernels.triton.codes import add_group, arguments_of, steps_from_zero
from runtime.kernels.triton.gpu import Gpu, await_inputs, must_upcast
from runtime.kernels.triton.products import finish, prefetch_weights, read_once

_PIECE = tl.constexpr(16)  # bytes in one load of a thread. A group is whole pieces
_PREFETCHED_BYTES = 2048  # of each output


class Launch(NamedTuple):
    rows: int  # of a program
    outputs: int  # of a program, with a gate's two halves together
    inputs: int  # of one step of its loop; 0 for one group
    warps: int
    depth: int  # steps whose loads are in flight at once


def launch_for(rows: int, dtype: torch.dtype) -> Launch:
    """Few rows give few programs, so their warps share out the groups of a step."""
    if rows == 1:
        return Launch(1, 8, 1024, 4, 2)
    if dtype == torch.float32:  # which has no use for tensor cores
        return Launch(16, 32, 0, 8, 2)
    if rows <= 96:
        return Launch(16 if rows <= 16 else 32, 32, 256, 4, 3)
    return Launch(128, 128, 0, 8, 3)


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
    STEP: tl.constexpr,
    DEPTH: tl.constexpr,
    PREFETCHED_BYTES: tl.constexpr,
    GATE: tl.constexpr,
    SCALE: tl.constexpr,
    ADD: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    BYTES: tl.constexpr = GROUP * BITS // 8
    STEP_BYTES: tl.constexpr = STEP * BITS // 8
    HALVES: tl.constexpr = 2 if GATE else 1
    prefetch_weights(weights, OUTPUTS, GROUPS * BYTES, OWN, GATE, PREFETCHED_BYTES)
    await_inputs(EARLY)
    lines = tl.arange(0, OWN * HALVES)[:, None]  # an output's gate, then its other half
    outputs = tl.program_id(0).to(tl.int64) * OWN + lines // HALVES
    first_group, live = (lines % HALVES * OUTPUTS + outputs) * GROUPS, outputs < OUTPUTS
    sums, squares = tl.zeros([OWN * HALVES, STEP_BYTES // _PIECE], tl.float32), tl.zeros([1, STEP_BYTES], tl.float32)
    for start in tl.range(0, GROUPS * BYTES, STEP_BYTES, loop_unroll_factor=DEPTH):
        places = start + tl.arange(0, STEP_BYTES)[None, :]
        packed = read_once(weights + first_group * BYTES + places, live & (places < GROUPS * BYTES))
        groups = (start + tl.arange(0, STEP_BYTES // _PIECE)[None, :] * _PIECE) // BYTES  # of each piece
        scale = tl.load(scales + first_group + groups, mask=live & (groups < GROUPS), other=0.0).to(tl.float32)
        zero = tl.load(zeros + first_group + groups, mask=live & (groups < GROUPS), other=0)
        pieces = packed.reshape(OWN * HALVES, STEP_BYTES // _PIECE, _PIECE)
        for plane in tl.static_range(8 // BITS):
            inputs = places // BYTES * GROUP + plane * BYTES + places % BYTES
            values = tl.load(x + inputs, mask=inputs < INPUTS, other=0.0).to(tl.float32)
            if gains is not None:  # the norm's scale is applied at the end
                squares += values * values
                values *= tl.load(gains + inputs, mask=inputs < INPUTS, other=0.0)
            steps = steps_from_zero(pieces, zero[:, :, None], BITS, plane)
            sums += tl.sum(steps * values.reshape(1, STEP_BYTES // _PIECE, _PIECE), 2) * scale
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
    outputs = tl.program_id(1).to(tl.int64) * OWN + tl.arange(0, OWN)[:, None]
    x_rows, live_rows, live = x + rows * INPUTS, rows < row_count, outputs < OUTPUTS
    if GROUPS_A_STEP > 1:
        y, in_step = tl.zeros([GROUPS_A_STEP, OWN, ROWS], tl.float32), tl.arange(0, GROUPS_A_STEP)[:, None, None]
    else:
        y, in_step = tl.zeros([OWN, ROWS], tl.float32), 0
    up = y
    for first in range(0, (INPUTS + GROUP - 1) // GROUP, GROUPS_A_STEP):
        group = first + in_step
        y = add_group(y, x_rows, live_rows, weights, scales, zeros, outputs, live, group, INPUTS, BITS, GROUP, UPCAST)
        if GATE:
            up = add_group(
                up, x_rows, live_rows, weights, scales, zeros, OUTPUTS + outputs, live, group,
                INPUTS, BITS, GROUP, UPCAST,
            )  # fmt: skip
    if GROUPS_A_STEP > 1:
        y, up = tl.sum(y, 0), tl.sum(up, 0)
    finish(out + rows * OUTPUTS + outputs, live & live_rows, y, up, bias, outputs, OUTPUTS, GATE, SCALE, ADD)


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
    launch, codes = launch or launch_for(rows, x.dtype), arguments_of(matrix)
    own, tensors = launch.outputs // (2 if gate else 1), (out, x, matrix.weights, matrix.bias)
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
            STEP=launch.inputs,
            DEPTH=launch.depth,
            PREFETCHED_BYTES=prefetched,
            **shape,
        )
    else:
        assert norm is None
        _quantised_tile_product[triton.cdiv(rows, launch.rows), triton.cdiv(outputs, own)](
            *tensors,
            rows,
            ROWS=launch.rows,
            GROUPS_A_STEP=max(1, launch.inputs // codes["GROUP"]),
            UPCAST=must_upcast(x),
            num_stages=launch.depth,
            maxnreg=255,
            **shape,
        )
