"""Matrix products of a few rows. They are bound by reading the weights and by launches, so each takes in the
activation or the residual sum after it, and that of a single row also takes in the norm before it.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.interface import Gate, Matrix, Norm
from runtime.kernels.triton.fused import activate
from runtime.kernels.triton.gpu import Gpu, await_inputs, must_upcast, prefetch

FEW_ROWS = 16  # one tile of the tensor cores; more go to cuBLAS


class Launch(NamedTuple):
    outputs: int  # of a program
    inputs: int  # of one step of its loop
    warps: int
    depth: int  # steps whose loads are in flight at once
    prefetched: int  # inputs of each output that it fetches while earlier kernels run


def launch_for(rows: int) -> Launch:
    return Launch(4, 1024, 4, 2, 1024) if rows == 1 else Launch(32, 128, 4, 4, 1024)


@triton.jit
def prefetch_weights(
    weights: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OWN: tl.constexpr,
    GATE: tl.constexpr,
    BYTES: tl.constexpr,
) -> None:
    """The start of each of this program's rows of weights, a thread a row."""
    if BYTES:
        thread = tl.arange(0, 32 * tl.extra.cuda.num_warps())
        output = tl.program_id(0).to(tl.int64) * OWN + thread % OWN
        wanted = (thread < OWN * (2 if GATE else 1)) & (output < OUTPUTS)
        prefetch(weights + (thread // OWN * OUTPUTS + output) * INPUTS, wanted, BYTES)


@triton.jit
def read_once(at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(at, mask=mask, other=0.0, eviction_policy="evict_first")


@triton.jit
def finish(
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
    if bias is not None:
        y += tl.load(bias + outputs, mask=outputs < OUTPUTS, other=0.0).to(tl.float32)
        if GATE:
            up += tl.load(bias + OUTPUTS + outputs, mask=outputs < OUTPUTS, other=0.0).to(tl.float32)
    y *= SCALE
    if GATE:
        y = activate(y, GATE) * up * SCALE
    if ADD:
        y += tl.load(at, mask=inside, other=0.0).to(tl.float32)
        tl.debug_barrier()  # several warps may hold a value: all must have read it before one overwrites it
    tl.store(at, y, mask=inside)


@triton.jit
def _row_product(
    out: tl.tensor,  # [OUTPUTS]
    x: tl.tensor,  # [INPUTS]
    weights: tl.tensor,  # [OUTPUTS, INPUTS]; if GATE, the gate's and then as many again
    bias: tl.tensor,
    gains: tl.tensor,  # of the norm, or None
    eps: tl.tensor,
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
    prefetch_weights(weights, OUTPUTS, INPUTS, OWN, GATE, PREFETCHED_BYTES)
    await_inputs(EARLY)
    outputs = tl.program_id(0).to(tl.int64) * OWN + tl.arange(0, OWN)
    live = outputs < OUTPUTS
    sums = tl.zeros([OWN, STEP], tl.float32)
    ups = tl.zeros([OWN, STEP], tl.float32)
    squares = tl.zeros([1, STEP], tl.float32)
    for start in tl.range(0, INPUTS, STEP, loop_unroll_factor=DEPTH):
        inputs = start + tl.arange(0, STEP)[None, :]
        values = tl.load(x + inputs, mask=inputs < INPUTS, other=0.0).to(tl.float32)
        if gains is not None:  # the norm's scale is applied at the end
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
    finish(out + outputs, live, y, up, bias, outputs, OUTPUTS, GATE, SCALE, ADD)


@triton.jit(do_not_specialize=["row_count"])
def _tile_product(
    out: tl.tensor,  # [rows, OUTPUTS]
    x: tl.tensor,  # [rows, INPUTS]
    weights: tl.tensor,
    bias: tl.tensor,
    row_count: tl.tensor,
    ROWS: tl.constexpr,
    UPCAST: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
    PREFETCHED_BYTES: tl.constexpr,
    GATE: tl.constexpr,
    SCALE: tl.constexpr,
    ADD: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The weights are the tensor cores' left operand, whose side of a tile is the long one."""
    prefetch_weights(weights, OUTPUTS, INPUTS, OWN, GATE, PREFETCHED_BYTES)
    await_inputs(EARLY)
    outputs = tl.program_id(0).to(tl.int64) * OWN + tl.arange(0, OWN)[:, None]
    rows = tl.arange(0, ROWS)[None, :]
    y = tl.zeros([OWN, ROWS], tl.float32)
    up = tl.zeros([OWN, ROWS], tl.float32)
    for start in range(0, INPUTS, STEP):
        inputs = start + tl.arange(0, STEP)
        present = (rows < row_count) & (inputs[:, None] < INPUTS)
        values = tl.load(x + rows * INPUTS + inputs[:, None], mask=present, other=0.0)
        if UPCAST:
            values = values.to(tl.float32)
        at = weights + outputs * INPUTS + inputs[None, :]
        inside = (outputs < OUTPUTS) & (inputs[None, :] < INPUTS)
        y = tl.dot(read_once(at, inside).to(values.dtype), values, y, input_precision="ieee")
        if GATE:
            up = tl.dot(read_once(at + OUTPUTS * INPUTS, inside).to(values.dtype), values, up, input_precision="ieee")
    inside = (outputs < OUTPUTS) & (rows < row_count)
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
    """Writes or adds to `out`. `norm` needs one row."""
    (rows, inputs), outputs = x.shape, out.shape[1]
    launch = launch or launch_for(rows)
    early = gpu.early_launch
    can_prefetch = early["EARLY"] and inputs * x.itemsize % 16 == 0
    grid = (triton.cdiv(outputs, launch.outputs),)
    tensors = (out, x, matrix.weights, matrix.bias)
    shape: dict[str, Any] = {
        "OUTPUTS": outputs,
        "INPUTS": inputs,
        "OWN": launch.outputs,
        "STEP": min(launch.inputs, max(16, triton.next_power_of_2(inputs))),
        "PREFETCHED_BYTES": min(launch.prefetched, inputs) * x.itemsize if can_prefetch else 0,
        "GATE": int(gate or 0),
        "SCALE": matrix.scale,
        "ADD": add,
        "num_warps": launch.warps,
    }
    if rows == 1:
        _row_product[grid](*tensors, *(norm or (None, 0.0)), DEPTH=launch.depth, **shape, **early)
    else:
        assert norm is None
        padded_rows = max(16, triton.next_power_of_2(rows))
        _tile_product[grid](*tensors, rows, padded_rows, must_upcast(x), num_stages=launch.depth, **shape, **early)
