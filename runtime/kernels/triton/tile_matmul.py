"""Matmuls on tensor cores, with floats or codes. Each fuses the activation or the residual sum.

With few rows they are bound by reading the weights, so every SM must have some to read. A matrix with few outputs then
has its inputs divided into splits (split-K), and a second kernel sums the splits in a fixed order.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.cases import LinearCase
from runtime.kernels.interface import Gate, Matrix
from runtime.kernels.quantised import WeightFormat
from runtime.kernels.triton.codes import arguments_of
from runtime.kernels.triton.gpu import Gpu, await_inputs
from runtime.kernels.triton.matmul import epilogue, prefetch_weights
from runtime.kernels.triton.tiles import gate_and_up, multiply_tile, steps_of, weight_rows_of

_SUMMED_AT_ONCE = tl.constexpr(256)
_FEW_OUTPUTS = 8192  # A matrix with fewer outputs gives too few programs, so it may use split-K.
_ROW_TILES_TOGETHER = tl.constexpr(16)  # the group size of the swizzle


class Launch(NamedTuple):
    rows: int
    w_rows: int  # rows of weights, of which a gated output has two
    inputs: int  # the most in one step
    warps: int
    stages: int
    splits: int  # split-K's ranges of inputs
    prefetched: int  # bytes of each row of weights that a program prefetches while earlier kernels run

    def __str__(self) -> str:
        splits = f" k{self.splits}" if self.splits > 1 else ""
        return f"{self.rows}×{self.w_rows}×{self.inputs} w{self.warps} s{self.stages}{splits} p{self.prefetched}"


# Dots of float32 do not run on tensor cores.
_FLOAT32 = Launch(rows=16, w_rows=16, inputs=64, warps=8, stages=2, splits=1, prefetched=0)
_NARROW = Launch(rows=16, w_rows=32, inputs=128, warps=4, stages=4, splits=1, prefetched=2048)


def _launches_for_floats(rows: int, splits: int, gpu: Gpu) -> list[Launch]:
    step = 128 if gpu.has_large_shared_memory else 64
    if rows <= 16:
        return [_NARROW, Launch(16, 64, 128, 4, 4, splits, 2048)]
    if rows <= 64:
        return [Launch(rows, 64, step, 4, 4, splits, 1024), Launch(rows, 32, step, 4, 4, 1, 1024)]
    wide = [Launch(128, 256, 64, 8, 3, 1, 0)] if gpu.has_large_shared_memory and rows > 128 else []
    return [*wide, Launch(128, 128, 64, 8, 3, 1, 0), *([Launch(64, 64, step, 4, 4, 1, 0)] if rows <= 512 else [])]


def _launch_for_codes(rows: int, format: WeightFormat, splits: int, gpu: Gpu) -> Launch:
    tile_rows = min(64, max(16, rows))
    warps = 4 if tile_rows == 64 and not gpu.has_tensor_memory else 2
    if tile_rows == 16 and format == WeightFormat(4, 32):
        warps = 1  # A step's activations then give each thread 16 bytes to load.
    inputs = 64 if tile_rows == 64 else 128  # More codes at once would cost the widest tile too many registers.
    # Triton unpacks codes in registers only if each warp has 16 rows of weights.
    return Launch(tile_rows, w_rows=16 * warps, inputs=inputs, warps=warps, stages=4, splits=splits, prefetched=512)


def _invariant_launches(case: LinearCase, gpu: Gpu) -> list[Launch]:
    """Launches that all sum a row's products in one order. The last is the same for any number of rows.

    Tensor cores add 16 products at a time to the sum, whatever the tile. Codes are scaled once a step, so they keep one
    length of step.
    """
    if format := case.matrix.format:
        *usual, narrow = (_launch_for_codes(rows, format, 1, gpu)._replace(inputs=64) for rows in (case.rows, 16))
    else:
        usual, narrow = _launches_for_floats(case.rows, 1, gpu), _NARROW
    return [*(launch for launch in usual if launch != narrow), narrow]


def launches_for(case: LinearCase, gpu: Gpu, batch_invariant: bool) -> list[Launch]:
    format = case.matrix.format
    if case.dtype == torch.float32:
        is_needed = batch_invariant or (format and (case.float_out or case.rows <= 16))
        return [_FLOAT32] if is_needed else []
    if batch_invariant:
        return _invariant_launches(case, gpu)
    splits = 4 if case.matrix.outputs < _FEW_OUTPUTS else 1
    if format:
        usual = _launch_for_codes(case.rows, format, splits, gpu)
        with_more_programs = [usual._replace(splits=2 * splits)] if case.rows <= 64 else []
        return [usual, *with_more_programs] if case.rows <= 256 else []
    return _launches_for_floats(case.rows, splits, gpu) if case.rows <= 64 else []


@triton.jit(do_not_specialize=["row_count"])
def _tile_matmul(
    out: tl.tensor,  # [rows, OUTPUTS]
    partials: tl.tensor,  # float32 [splits, rows, all w_rows]; None if there is one split
    x: tl.tensor,  # [rows, INPUTS]
    weights: tl.tensor,  # [OUTPUTS, W_ROW]; if GATE, the gate's and then as many again
    bias: tl.tensor,
    row_count: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    factors: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    INPUTS: tl.constexpr,
    W_ROW: tl.constexpr,
    STEPS: tl.constexpr,
    STEPS_PER_SPLIT: tl.constexpr,
    STEP: tl.constexpr,
    PREFETCHED_BYTES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,
    SCALE: tl.constexpr,
    ADD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Programs that run together share a few tiles of weights and of rows, so that the L2 cache serves most reads."""
    COLUMN_TILES: tl.constexpr = (OUTPUTS + BLOCK_N - 1) // BLOCK_N
    row_tiles = tl.num_programs(0) // COLUMN_TILES
    row_tile, column_tile = tl.swizzle2d(0, tl.program_id(0), row_tiles, COLUMN_TILES, _ROW_TILES_TOGETHER)
    HALVES: tl.constexpr = 2 if GATE else 1
    split = tl.program_id(1)
    first_step = split * STEPS_PER_SPLIT
    # At 4 bits two codes share a byte, so a step takes half as many elements of a row as it has inputs.
    first_element = first_step * (STEP // 2 if BITS == 4 else STEP)
    prefetch_weights(weights + first_element, column_tile, OUTPUTS, W_ROW, BLOCK_N, GATE, PREFETCHED_BYTES)
    await_inputs(PDL)
    rows = row_tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[None, :]
    live_rows = rows < row_count
    w_rows, live_w_rows = weight_rows_of(column_tile, OUTPUTS, BLOCK_N, GATE)
    end_step = tl.minimum(first_step + STEPS_PER_SPLIT, STEPS)
    y = multiply_tile(
        x + rows * INPUTS,
        live_rows,
        weights,
        scales,
        zeros,
        factors,
        w_rows,
        first_step,
        end_step,
        STEP,
        INPUTS,
        BITS,
        GROUP,
    )
    if partials is None:
        y, up = gate_and_up(y, GATE)
        outputs = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
        inside = (outputs < OUTPUTS) & live_rows
        epilogue(out + rows * OUTPUTS + outputs, inside, y, up, bias, outputs, OUTPUTS, GATE, SCALE, ADD)
    else:
        tl.store(partials + (split * row_count + rows) * (HALVES * OUTPUTS) + w_rows, y, mask=live_w_rows & live_rows)


@triton.jit
def _sum_splits(
    out: tl.tensor,
    partials: tl.tensor,
    bias: tl.tensor,
    SPLITS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,
    SCALE: tl.constexpr,
    ADD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    outputs = tl.program_id(1) * _SUMMED_AT_ONCE + tl.arange(0, _SUMMED_AT_ONCE)
    inside = outputs < OUTPUTS
    y = tl.zeros([_SUMMED_AT_ONCE], tl.float32)
    up = tl.zeros([_SUMMED_AT_ONCE], tl.float32)
    for split in tl.static_range(SPLITS):
        at = partials + (split * tl.num_programs(0) + row) * (OUTPUTS * (2 if GATE else 1)) + outputs
        y += tl.load(at, mask=inside, other=0.0)
        if GATE:
            up += tl.load(at + OUTPUTS, mask=inside, other=0.0)
    epilogue(out + row * OUTPUTS + outputs, inside, y, up, bias, outputs, OUTPUTS, GATE, SCALE, ADD)


def tile_matmul(out: Tensor, x: Tensor, matrix: Matrix, gate: Gate | None, add: bool, gpu: Gpu, launch: Launch) -> None:
    """Multiplies rows, in the order of the matrix's columns, and writes the result to `out` or adds it there."""
    rows, inputs = x.shape
    outputs = out.shape[1]
    block_n = launch.w_rows // (2 if gate else 1)
    steps, step = steps_of(matrix, inputs, launch.inputs)
    steps_per_split = triton.cdiv(steps, launch.splits)
    splits = triton.cdiv(steps, steps_per_split)
    partials = x.new_empty(splits, rows, matrix.outputs, dtype=torch.float32) if splits > 1 else None
    w_row_bytes = matrix.weights.shape[1] * matrix.weights.itemsize
    bits = matrix.scaling.format.bits if matrix.scaling else 8 * x.itemsize
    last_split_bytes = w_row_bytes - (splits - 1) * steps_per_split * step * bits // 8  # No split is shorter.
    can_prefetch = gpu.launches_early and w_row_bytes % 16 == 0
    epilogue_arguments: dict[str, Any] = {"OUTPUTS": outputs, "GATE": int(gate or 0), "SCALE": matrix.scale, "ADD": add}
    _tile_matmul[triton.cdiv(rows, launch.rows) * triton.cdiv(outputs, block_n), splits](
        *(out, partials, x, matrix.weights, matrix.bias, rows),
        **arguments_of(matrix),
        ROWS=launch.rows,
        BLOCK_N=block_n,
        INPUTS=inputs,
        W_ROW=matrix.weights.shape[1],
        STEPS=steps,
        STEPS_PER_SPLIT=steps_per_split,
        STEP=step,
        PREFETCHED_BYTES=min(launch.prefetched, last_split_bytes) if can_prefetch else 0,
        num_warps=launch.warps,
        num_stages=launch.stages,
        maxnreg=255,  # Left to itself, ptxas may spill a few registers to fit one more program.
        **epilogue_arguments,
        **gpu.pdl_arguments,
    )
    if partials is not None:
        grid = rows, triton.cdiv(outputs, _SUMMED_AT_ONCE.value)
        _sum_splits[grid](out, partials, matrix.bias, splits, num_warps=2, **epilogue_arguments, **gpu.pdl_arguments)
