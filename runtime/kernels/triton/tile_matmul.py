"""Matmuls of a few rows on tensor cores, with floats or codes. Each takes in the activation or the residual sum.

They are bound by reading the weights, so every processor must have some to read. A matrix with few outputs therefore
has its inputs divided into parts (split-K), and a second kernel sums the parts in a fixed order.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.interface import Gate, Matrix
from runtime.kernels.quantised import WeightFormat
from runtime.kernels.triton.codes import arguments_of
from runtime.kernels.triton.gpu import Gpu, await_inputs
from runtime.kernels.triton.matmul import finish, prefetch_weights
from runtime.kernels.triton.tiles import gate_and_up, lines_of, multiply_tile, steps_of

_SUMMED_AT_ONCE = tl.constexpr(256)
_FEW_OUTPUTS = 8192  # a quantised matrix with fewer gives too few programs, so its inputs are divided


class Launch(NamedTuple):
    rows: int
    lines: int  # rows of weights, of which a gated output has two
    inputs: int  # the most in one step
    warps: int
    stages: int
    parts: int  # of the inputs
    prefetched: int  # bytes of each line that a program fetches while earlier kernels run
    unroll: int = 1  # steps of codes in one turn of the loop


def launch_for(rows: int, matrix: Matrix, dtype: torch.dtype, gpu: Gpu) -> Launch:
    if dtype == torch.float32:  # which has no use for tensor cores
        return Launch(rows=16, lines=16, inputs=64, warps=8, stages=2, parts=1, prefetched=0)
    if not matrix.scaling:
        return Launch(rows=16, lines=32, inputs=128, warps=4, stages=4, parts=1, prefetched=2048)
    tile_rows = min(64, max(16, triton.next_power_of_2(rows)))
    warps = 4 if tile_rows == 64 and not gpu.has_tensor_memory else 2
    if tile_rows == 16 and matrix.scaling.format == WeightFormat(4, 32):
        warps = 1  # so that a step's activations give each thread 16 bytes to load
    parts = 4 if matrix.outputs < _FEW_OUTPUTS else 1
    inputs = 64 if tile_rows == 64 else 128  # more codes at once would not leave the widest tile enough registers
    # Triton unpacks codes in registers only if each warp has 16 lines.
    return Launch(tile_rows, lines=16 * warps, inputs=inputs, warps=warps, stages=4, parts=parts, prefetched=512)


@triton.jit(do_not_specialize=["row_count"])
def _tile_product(
    out: tl.tensor,  # [rows, OUTPUTS]
    partials: tl.tensor,  # float32 [parts, rows, all lines]; None if there is one part
    x: tl.tensor,  # [rows, INPUTS]
    weights: tl.tensor,  # [OUTPUTS, LINE]; if GATE, the gate's and then as many again
    bias: tl.tensor,
    row_count: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    OWN: tl.constexpr,
    INPUTS: tl.constexpr,
    LINE: tl.constexpr,
    STEPS: tl.constexpr,
    STEPS_A_PART: tl.constexpr,
    STEP: tl.constexpr,
    PREFETCHED_BYTES: tl.constexpr,
    UNROLL: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,
    SCALE: tl.constexpr,
    ADD: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Programs with the same weights are neighbours in the grid, so that the L2 cache serves all but the first."""
    HALVES: tl.constexpr = 2 if GATE else 1
    part = tl.program_id(2)
    first_step = part * STEPS_A_PART
    # A step takes fewer elements of a line than it has inputs only where two codes share a byte.
    first_element = first_step * (STEP // 2 if BITS == 4 else STEP)
    prefetch_weights(weights + first_element, tl.program_id(1), OUTPUTS, LINE, OWN, GATE, PREFETCHED_BYTES)
    await_inputs(EARLY)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[None, :]
    live_rows = rows < row_count
    lines, live_lines = lines_of(tl.program_id(1), OUTPUTS, OWN, GATE)
    end_step = tl.minimum(first_step + STEPS_A_PART, STEPS)
    y = multiply_tile(
        x + rows * INPUTS,
        live_rows,
        weights,
        scales,
        zeros,
        lines,
        first_step,
        end_step,
        STEP,
        INPUTS,
        BITS,
        GROUP,
        UNROLL,
    )
    if partials is None:
        y, up = gate_and_up(y, GATE)
        outputs = tl.program_id(1) * OWN + tl.arange(0, OWN)[:, None]
        inside = (outputs < OUTPUTS) & live_rows
        finish(out + rows * OUTPUTS + outputs, inside, y, up, bias, outputs, OUTPUTS, GATE, SCALE, ADD)
    else:
        tl.store(partials + (part * row_count + rows) * (HALVES * OUTPUTS) + lines, y, mask=live_lines & live_rows)


@triton.jit
def _sum_parts(
    out: tl.tensor,
    partials: tl.tensor,
    bias: tl.tensor,
    PARTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,
    SCALE: tl.constexpr,
    ADD: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    row = tl.program_id(0).to(tl.int64)
    outputs = tl.program_id(1) * _SUMMED_AT_ONCE + tl.arange(0, _SUMMED_AT_ONCE)
    inside = outputs < OUTPUTS
    y = tl.zeros([_SUMMED_AT_ONCE], tl.float32)
    up = tl.zeros([_SUMMED_AT_ONCE], tl.float32)
    for part in tl.static_range(PARTS):
        at = partials + (part * tl.num_programs(0) + row) * (OUTPUTS * (2 if GATE else 1)) + outputs
        y += tl.load(at, mask=inside, other=0.0)
        if GATE:
            up += tl.load(at + OUTPUTS, mask=inside, other=0.0)
    finish(out + row * OUTPUTS + outputs, inside, y, up, bias, outputs, OUTPUTS, GATE, SCALE, ADD)


def tile_product(
    out: Tensor, x: Tensor, matrix: Matrix, gate: Gate | None, add: bool, gpu: Gpu, launch: Launch | None = None
) -> None:
    """Writes or adds to `out`. `x` is in the order of the matrix's columns."""
    rows, inputs = x.shape
    outputs = out.shape[1]
    launch = launch or launch_for(rows, matrix, x.dtype, gpu)
    own = launch.lines // (2 if gate else 1)
    steps, step = steps_of(matrix, inputs, launch.inputs)
    steps_a_part = triton.cdiv(steps, launch.parts)
    parts = triton.cdiv(steps, steps_a_part)
    partials = x.new_empty(parts, rows, matrix.outputs, dtype=torch.float32) if parts > 1 else None
    line_bytes = matrix.weights.shape[1] * matrix.weights.itemsize
    bits = matrix.scaling.format.bits if matrix.scaling else 8 * x.itemsize
    last_part_bytes = line_bytes - (parts - 1) * steps_a_part * step * bits // 8  # no part is shorter
    can_prefetch = gpu.early_launch["EARLY"] and line_bytes % 16 == 0
    ending: dict[str, Any] = {"OUTPUTS": outputs, "GATE": int(gate or 0), "SCALE": matrix.scale, "ADD": add}
    _tile_product[triton.cdiv(rows, launch.rows), triton.cdiv(outputs, own), parts](
        *(out, partials, x, matrix.weights, matrix.bias, rows),
        **arguments_of(matrix),
        ROWS=launch.rows,
        OWN=own,
        INPUTS=inputs,
        LINE=matrix.weights.shape[1],
        STEPS=steps,
        STEPS_A_PART=steps_a_part,
        STEP=step,
        PREFETCHED_BYTES=min(launch.prefetched, last_part_bytes) if can_prefetch else 0,
        UNROLL=launch.unroll,
        num_warps=launch.warps,
        num_stages=launch.stages,
        maxnreg=255,  # left to itself, ptxas may spill a few registers to fit one more program
        **ending,
        **gpu.early_launch,
    )
    if partials is not None:
        grid = rows, triton.cdiv(outputs, _SUMMED_AT_ONCE.value)
        _sum_parts[grid](out, partials, matrix.bias, parts, num_warps=2, **ending, **gpu.early_launch)
