"""The matmul of one row with float weights, and the prefetch and epilogue that every matmul of a few rows shares.

Such a matmul is bound by reading the weights and by its launch. So it fuses the activation or the residual sum after
it, and with one row also the norm before it. A program computes BLOCK_N outputs.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.interface import Gate, Matrix, Norm
from runtime.kernels.triton.fused import activate
from runtime.kernels.triton.gpu import Gpu, await_inputs, prefetch


class Launch(NamedTuple):
    outputs: int  # outputs in a program
    inputs: int  # inputs in one step of the loop
    warps: int
    depth: int  # steps whose loads are in flight at once
    prefetched: int  # inputs of each output that a program prefetches while earlier kernels run


def launch_for(matrix: Matrix, gpu: Gpu) -> Launch:
    return Launch(4, 1024, 4, 2, 1024)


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
    """Multiplies one row by the matrix, and writes the result to `out` or adds it there."""
    inputs, outputs = x.shape[1], out.shape[1]
    launch = launch or launch_for(matrix, gpu)
    pdl = gpu.pdl_arguments
    can_prefetch = pdl["PDL"] and inputs * x.itemsize % 16 == 0
    _row_matmul[(triton.cdiv(outputs, launch.outputs),)](
        *(out, x, matrix.weights, matrix.bias),
        *(norm or (None, 0.0)),
        OUTPUTS=outputs,
        INPUTS=inputs,
        BLOCK_N=launch.outputs,
        STEP=min(launch.inputs, max(16, triton.next_power_of_2(inputs))),
        DEPTH=launch.depth,
        PREFETCHED_BYTES=min(launch.prefetched, inputs) * x.itemsize if can_prefetch else 0,
        GATE=int(gate or 0),
        SCALE=matrix.scale,
        ADD=add,
        num_warps=launch.warps,
        **pdl,
    )
