"""A layer on a single token, in 7 launches rather than 10. Such a step is bound by reading weights and by launches,
so each matrix product takes in the norm before it, and the activation or the residual sum after it.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.interface import Matrix


class Launch(NamedTuple):
    outputs: int = 4  # of a program: few, so that a 1,024-wide model still fills the GPU
    inputs: int = 1024  # of one step: 16 bytes of each row for each thread
    warps: int = 4


_USUAL = Launch()


@triton.jit
def _row_product(
    out: tl.tensor,  # [OUTPUTS]
    x: tl.tensor,  # [INPUTS]
    weights: tl.tensor,  # [OUTPUTS, INPUTS]; if GATED, the gate's and then as many again
    bias: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = rows < OUTPUTS
    sums, ups = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    squares = tl.zeros([1, COLUMNS], tl.float32)
    for start in tl.range(0, INPUTS, COLUMNS, loop_unroll_factor=2):  # twice the loads in flight
        columns = start + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(x + columns, mask=columns < INPUTS, other=0.0).to(tl.float32)
        if norm is not None:  # its scale is applied at the end
            squares += values * values
            values *= tl.load(norm + columns, mask=columns < INPUTS, other=0.0).to(tl.float32)
        inside = live[:, None] & (columns < INPUTS)
        sums += _read_once(weights + rows[:, None] * INPUTS + columns, inside) * values
        if GATED:
            ups += _read_once(weights + (OUTPUTS + rows[:, None]) * INPUTS + columns, inside) * values
    y, up = tl.sum(sums, 1), tl.sum(ups, 1)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(squares) / INPUTS + eps)
        y, up = y * scale, up * scale
    if bias is not None:
        y += tl.load(bias + rows, mask=live, other=0.0).to(tl.float32)
        if GATED:
            up += tl.load(bias + OUTPUTS + rows, mask=live, other=0.0).to(tl.float32)
    if GATED:
        y *= tl.sigmoid(y) * up
    if ADD:
        y += tl.load(out + rows, mask=live, other=0.0).to(tl.float32)
        tl.debug_barrier()  # several warps hold each row: all must have read it before one overwrites it
    tl.store(out + rows, y, mask=live)


@triton.jit
def _read_once(at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(at, mask=mask, other=0.0, eviction_policy="evict_first").to(tl.float32)


def row_product(
    x: Tensor,
    matrix: Matrix,
    norm: Tensor | None = None,
    eps: float = 0.0,
    gated: bool = False,
    add_to: Tensor | None = None,
    launch: Launch = _USUAL,
) -> Tensor:
    """The product of one row, RMS-normalised if `norm`. If `gated`, silu(left half) * right half of it."""
    outputs, inputs = matrix.outputs // (1 + gated), x.shape[1]
    out = x.new_empty(1, outputs) if add_to is None else add_to
    _row_product[(triton.cdiv(outputs, launch.outputs),)](
        out,
        x,
        matrix.weights,
        matrix.bias,
        norm,
        eps,
        OUTPUTS=outputs,
        INPUTS=inputs,
        ROWS=launch.outputs,
        COLUMNS=min(launch.inputs, triton.next_power_of_2(inputs)),
        GATED=gated,
        ADD=add_to is not None,
        num_warps=launch.warps,
    )
    return out
