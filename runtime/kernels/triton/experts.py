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
from runtime.kernels.triton.codes import LONGEST_SPAN, add_span, arguments_of, in_order_of
from runtime.kernels.triton.fused import activate
from runtime.kernels.triton.gpu import Gpu, await_inputs, must_upcast

_CHOICES_AT_ONCE = tl.constexpr(1024)
_COLUMNS = tl.constexpr(512)


class Launch(NamedTuple):
    rows: int  # of an expert's, at a time
    outputs: int
    inputs: int
    warps: int
    stages: int


def launch_for(tokens: int, dtype: torch.dtype, is_quantised: bool = False) -> Launch:
    if dtype == torch.float32:
        return Launch(16, 16, LONGEST_SPAN, 8, 2) if is_quantised else Launch(16, 32, 32, 4, 2)
    if is_quantised:  # a step is one span, and a warp has 16 outputs
        return Launch(16, 32, LONGEST_SPAN, 2, 4) if tokens <= 64 else Launch(64, 64, LONGEST_SPAN, 4, 3)
    return Launch(16, 32, 128, 4, 4) if tokens <= 64 else Launch(64, 64, 64, 4, 3)


@triton.jit
def _choose(
    choices: tl.tensor,  # [tokens, CHOSEN] experts
    shares: tl.tensor,  # [tokens, CHOSEN]
    router_logits: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    CHOSEN: tl.constexpr,
    RENORMALISE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    token, experts = tl.program_id(0), tl.arange(0, PADDED)
    logits = tl.load(router_logits + token * EXPERTS + experts, mask=experts < EXPERTS, other=float("-inf"))
    liking = tl.where(logits == logits, logits, float("inf"))  # a NaN is chosen, and so reaches the result
    ranks = tl.full([PADDED], CHOSEN, tl.int32)
    for rank in tl.static_range(CHOSEN):
        left = (ranks == CHOSEN) & (experts < EXPERTS)
        best = tl.max(tl.where(left, liking, float("-inf")))
        ranks = tl.where(experts == tl.min(tl.where(left & (liking == best), experts, PADDED)), rank, ranks)
    chosen = ranks < CHOSEN
    weights = tl.exp(logits - tl.max(liking))
    total = tl.sum(tl.where(chosen, weights, 0.0)) if RENORMALISE else tl.sum(weights)
    tl.store(choices + token * CHOSEN + ranks, experts, mask=chosen)
    tl.store(shares + token * CHOSEN + ranks, weights / total, mask=chosen)


@triton.jit(do_not_specialize=["tokens"])
def _list_choices(
    lists: tl.tensor,  # [experts, 1 + tokens]: how many choices an expert has, then those
    choices: tl.tensor,
    tokens: tl.tensor,
    CHOSEN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    own_list = lists + tl.program_id(0) * (1 + tokens)
    count = tl.zeros([], tl.int32)
    for first in range(0, tokens * CHOSEN, _CHOICES_AT_ONCE):
        numbers = first + tl.arange(0, _CHOICES_AT_ONCE)
        own = tl.load(choices + numbers, mask=numbers < tokens * CHOSEN, other=-1) == tl.program_id(0)
        tl.store(own_list + count + tl.cumsum(own.to(tl.int32)), numbers, mask=own)
        count += tl.sum(own.to(tl.int32))
    tl.store(own_list, count)


@triton.jit(do_not_specialize=["tokens"])
def _expert_product(
    out: tl.tensor,  # [choices, OUTPUTS]
    x: tl.tensor,  # [choices / CHOICES_A_ROW, INPUTS]
    weights: tl.tensor,  # [experts, OUTPUTS, INPUTS]; with a GATE, twice the outputs
    lists: tl.tensor,
    tokens: tl.tensor,
    scales: tl.tensor,  # None, unless the weights are codes
    zeros: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    CHOICES_A_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
    GATE: tl.constexpr,
    UPCAST: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program takes some outputs of one expert, for all its choices. An expert with none reads no weights."""
    await_inputs(EARLY)
    expert = tl.program_id(1).to(tl.int64)
    own_list = lists + expert * (1 + tokens)
    count = tl.load(own_list)
    outputs = tl.program_id(0) * OWN + tl.arange(0, OWN)[:, None]
    lines, live = expert * OUTPUTS * (2 if GATE else 1) + outputs, outputs < OUTPUTS  # of all the experts' weights
    for first in range(0, count, ROWS):
        rows = first + tl.arange(0, ROWS)[None, :]
        choices = tl.load(own_list + 1 + rows, mask=rows < count, other=0).to(tl.int64)
        y = tl.zeros([OWN, ROWS], tl.float32)
        up = tl.zeros([OWN, ROWS], tl.float32)
        x_rows = x + choices // CHOICES_A_ROW * INPUTS
        live_rows = rows < count
        if scales is None:
            for start in range(0, INPUTS, STEP):
                inputs = start + tl.arange(0, STEP)
                values = tl.load(x_rows + inputs[:, None], mask=live_rows & (inputs[:, None] < INPUTS), other=0.0)
                if UPCAST:
                    values = values.to(tl.float32)
                at = weights + lines * INPUTS + inputs[None, :]
                inside = live & (inputs[None, :] < INPUTS)
                y = tl.dot(tl.load(at, mask=inside, other=0.0).to(values.dtype), values, y, input_precision="ieee")
                if GATE:
                    second_half = tl.load(at + OUTPUTS * INPUTS, mask=inside, other=0.0)
                    up = tl.dot(second_half.to(values.dtype), values, up, input_precision="ieee")
        else:
            for span in range((INPUTS + GROUP - 1) // GROUP * (GROUP // STEP)):
                y = add_span(
                    y, x_rows, live_rows, weights, scales, zeros, lines, live, span, INPUTS, BITS, GROUP, STEP, UPCAST
                )
                if GATE:
                    up = add_span(
                        up, x_rows, live_rows, weights, scales, zeros, OUTPUTS + lines, live, span,
                        INPUTS, BITS, GROUP, STEP, UPCAST,
                    )  # fmt: skip
        if GATE:
            y = activate(y, GATE) * up
        tl.store(out + choices * OUTPUTS + outputs, y, mask=live_rows & live)


@triton.jit
def _sum_choices(
    out: tl.tensor,
    results: tl.tensor,  # [choices, WIDTH]
    shares: tl.tensor,
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
    SCALE: tl.constexpr,
    ADD: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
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


def _product(x: Tensor, matrix: Matrix, gate: Gate | None, lists: Tensor, choices: Tensor, gpu: Gpu) -> Tensor:
    x = in_order_of(matrix, x, gpu, choices)
    tokens = lists.shape[1] - 1
    inputs = x.shape[1]
    outputs = matrix.outputs // (2 if gate else 1)
    out = x.new_empty(len(choices), outputs)
    launch = launch_for(tokens, x.dtype, matrix.scaling is not None)
    step = min(
        launch.inputs, matrix.scaling.format.group if matrix.scaling else max(16, triton.next_power_of_2(inputs))
    )
    _expert_product[triton.cdiv(outputs, launch.outputs), len(lists)](
        out,
        x,
        matrix.weights,
        lists,
        tokens,
        **arguments_of(matrix),
        CHOICES_A_ROW=len(choices) // len(x),
        OUTPUTS=outputs,
        INPUTS=inputs,
        ROWS=launch.rows,
        OWN=launch.outputs,
        STEP=step,
        GATE=int(gate or 0),
        UPCAST=must_upcast(x),
        num_warps=launch.warps,
        num_stages=launch.stages,
        maxnreg=255,  # as for attention
        **gpu.early_launch,
    )
    return out


def mix(out: Tensor, x: Tensor, router_logits: Tensor, experts: Experts, add: bool, gpu: Gpu) -> Tensor:
    tokens, count = router_logits.shape
    chosen = experts.chosen
    width = x.shape[1]
    early = gpu.early_launch
    choices, shares = (x.new_empty(tokens * chosen, dtype=dtype) for dtype in (torch.int32, torch.float32))
    lists = choices.new_empty(count, 1 + tokens)
    padded = triton.next_power_of_2(count)
    _choose[(tokens,)](choices, shares, router_logits, count, padded, chosen, experts.renormalise, num_warps=1, **early)
    _list_choices[(count,)](lists, choices, tokens, chosen, **early)
    inner = _product(x, experts.gate_up, experts.gate, lists, choices, gpu)
    results = _product(inner, experts.down, None, lists, choices, gpu)
    grid = tokens, triton.cdiv(width, _COLUMNS.value)
    _sum_choices[grid](out, results, shares, width, chosen, experts.down.scale, add, **early)
    return out
