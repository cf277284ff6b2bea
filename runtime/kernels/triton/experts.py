"""A mixture of experts, with grids that depend on shapes alone, so that it runs inside a graph.

A choice is one of a token's experts, numbered token * CHOSEN + rank. The kernels choose, list each expert's choices,
multiply those by its weights (twice), and sum each token's results in the order of its choices.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.interface import Experts, Gate, Matrix
from runtime.kernels.triton.codes import arguments_of, in_order_of
from runtime.kernels.triton.fused import activate
from runtime.kernels.triton.gpu import Gpu, await_inputs
from runtime.kernels.triton.tiles import gate_and_up, multiply_tile, steps_of, weight_rows_of

_CHOICES_AT_ONCE = tl.constexpr(1024)
_COLUMNS = tl.constexpr(512)


class Launch(NamedTuple):
    rows: int  # an expert's tokens that a program takes at a time
    w_rows: int  # rows of weights, of which a gated output has two
    inputs: int
    warps: int
    stages: int


def launch_for(tokens: int, dtype: torch.dtype, is_quantised: bool, gpu: Gpu) -> Launch:
    if dtype == torch.float32:
        return Launch(16, 16, 64, 8, 2) if is_quantised else Launch(16, 32, 32, 4, 2)
    if is_quantised:  # Triton unpacks codes in registers only if each warp has 16 rows of weights.
        warps = 2 if tokens <= 64 or gpu.has_tensor_memory else 4
        return Launch(16 if tokens <= 64 else 64, 16 * warps, 64, warps, 4)
    return Launch(16, 32, 128, 4, 4) if tokens <= 64 else Launch(64, 128, 64, 4, 3)


@triton.jit
def _choose(
    choices: tl.tensor,  # [tokens, CHOSEN] experts
    shares: tl.tensor,  # [tokens, CHOSEN] routing weights
    router_logits: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    CHOSEN: tl.constexpr,
    RENORMALISE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token, experts = tl.program_id(0), tl.arange(0, PADDED)
    logits = tl.load(router_logits + token * EXPERTS + experts, mask=experts < EXPERTS, other=float("-inf"))
    scores = tl.where(logits == logits, logits, float("inf"))  # A NaN is chosen, and so reaches the result.
    ranks = tl.full([PADDED], CHOSEN, tl.int32)
    for rank in tl.static_range(CHOSEN):
        left = (ranks == CHOSEN) & (experts < EXPERTS)
        best = tl.max(tl.where(left, scores, float("-inf")))
        ranks = tl.where(experts == tl.min(tl.where(left & (scores == best), experts, PADDED)), rank, ranks)
    chosen = ranks < CHOSEN
    weights = tl.exp(logits - tl.max(scores))
    total = tl.sum(tl.where(chosen, weights, 0.0)) if RENORMALISE else tl.sum(weights)
    tl.store(choices + token * CHOSEN + ranks, experts, mask=chosen)
    tl.store(shares + token * CHOSEN + ranks, weights / total, mask=chosen)


@triton.jit(do_not_specialize=["tokens"])
def _list_choices(
    lists: tl.tensor,  # [experts, 1 + tokens]: how many choices an expert has, then those
    choices: tl.tensor,
    tokens: tl.tensor,
    CHOSEN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    own_list = lists + tl.program_id(0) * (1 + tokens)
    count = tl.zeros([], tl.int32)
    for first in range(0, tokens * CHOSEN, _CHOICES_AT_ONCE):
        numbers = first + tl.arange(0, _CHOICES_AT_ONCE)
        own = tl.load(choices + numbers, mask=numbers < tokens * CHOSEN, other=-1) == tl.program_id(0)
        tl.store(own_list + count + tl.cumsum(own.to(tl.int32)), numbers, mask=own)
        count += tl.sum(own.to(tl.int32))
    tl.store(own_list, count)


@triton.jit(do_not_specialize=["tokens"])
def _expert_matmul(
    out: tl.tensor,  # [choices, OUTPUTS]
    x: tl.tensor,  # [choices / CHOICES_PER_ROW, INPUTS]
    weights: tl.tensor,  # [experts, OUTPUTS, INPUTS]; with a GATE, twice the outputs
    lists: tl.tensor,
    tokens: tl.tensor,
    scales: tl.tensor,  # None, unless the weights are codes
    zeros: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    CHOICES_PER_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STEPS: tl.constexpr,
    STEP: tl.constexpr,
    GATE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes some outputs of one expert, for all its choices. An expert with none reads no weights."""
    await_inputs(PDL)
    expert = tl.program_id(1).to(tl.int64)
    own_list = lists + expert * (1 + tokens)
    count = tl.load(own_list)
    outputs = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    w_rows, _ = weight_rows_of(tl.program_id(0), OUTPUTS, BLOCK_N, GATE)
    w_rows += expert * OUTPUTS * (2 if GATE else 1)
    for first in range(0, count, ROWS):
        rows = first + tl.arange(0, ROWS)[None, :]
        live_rows = rows < count
        choices = tl.load(own_list + 1 + rows, mask=live_rows, other=0).to(tl.int64)
        x_rows = x + choices // CHOICES_PER_ROW * INPUTS
        y = multiply_tile(x_rows, live_rows, weights, scales, zeros, w_rows, 0, STEPS, STEP, INPUTS, BITS, GROUP, 1)
        y, up = gate_and_up(y, GATE)
        if GATE:
            y = activate(y, GATE) * up
        tl.store(out + choices * OUTPUTS + outputs, y, mask=live_rows & (outputs < OUTPUTS))


@triton.jit
def _sum_choices(
    out: tl.tensor,
    results: tl.tensor,  # [choices, WIDTH]
    shares: tl.tensor,
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
    SCALE: tl.constexpr,
    ADD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    inside = columns < WIDTH
    total = tl.zeros([_COLUMNS], tl.float32)
    for rank in tl.static_range(CHOSEN):
        choice = token * CHOSEN + rank
        result = tl.load(results + choice * WIDTH + columns, mask=inside, other=0.0)
        total += tl.load(shares + choice) * result.to(tl.float32)
    total *= SCALE
    if ADD:
        total += tl.load(out + token * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, total, mask=inside)


def _matmul(x: Tensor, matrix: Matrix, gate: Gate | None, lists: Tensor, choices: Tensor, gpu: Gpu) -> Tensor:
    x = in_order_of(matrix, x, gpu, choices)
    tokens = lists.shape[1] - 1
    inputs = x.shape[1]
    outputs = matrix.outputs // (2 if gate else 1)
    out = x.new_empty(len(choices), outputs)
    launch = launch_for(tokens, x.dtype, matrix.scaling is not None, gpu)
    own = launch.w_rows // (2 if gate else 1)
    steps, step = steps_of(matrix, inputs, launch.inputs)
    _expert_matmul[triton.cdiv(outputs, own), len(lists)](
        out,
        x,
        matrix.weights,
        lists,
        tokens,
        **arguments_of(matrix),
        CHOICES_PER_ROW=len(choices) // len(x),
        OUTPUTS=outputs,
        INPUTS=inputs,
        ROWS=launch.rows,
        BLOCK_N=own,
        STEPS=steps,
        STEP=step,
        GATE=int(gate or 0),
        num_warps=launch.warps,
        num_stages=launch.stages,
        maxnreg=255,  # Left to itself, ptxas may spill a few registers to fit one more program.
        **gpu.pdl_arguments,
    )
    return out


def fused_moe(out: Tensor, x: Tensor, router_logits: Tensor, experts: Experts, add: bool, gpu: Gpu) -> Tensor:
    tokens, count = router_logits.shape
    chosen = experts.chosen
    width = x.shape[1]
    pdl = gpu.pdl_arguments
    choices, shares = (x.new_empty(tokens * chosen, dtype=dtype) for dtype in (torch.int32, torch.float32))
    lists = choices.new_empty(count, 1 + tokens)
    padded = triton.next_power_of_2(count)
    _choose[(tokens,)](choices, shares, router_logits, count, padded, chosen, experts.renormalise, num_warps=1, **pdl)
    _list_choices[(count,)](lists, choices, tokens, chosen, **pdl)
    inner = _matmul(x, experts.gate_up, experts.gate, lists, choices, gpu)
    results = _matmul(inner, experts.down, None, lists, choices, gpu)
    grid = tokens, triton.cdiv(width, _COLUMNS.value)
    _sum_choices[grid](out, results, shares, width, chosen, experts.down.scale, add, **pdl)
    return out
