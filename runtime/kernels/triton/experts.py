"""A mixture of experts, with grids that depend on shapes alone, so that it runs inside a graph.

A choice is one of a token's experts, numbered token * CHOSEN + rank. The kernels choose, list each expert's choices,
multiply those by its weights (twice), and sum each token's results in the order of its choices.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.cases import ExpertsCase
from runtime.kernels.interface import LEAST_TOTAL_WEIGHT, Activation, Experts, Matrix, Variant
from runtime.kernels.triton.codes import arguments_of, in_order_of
from runtime.kernels.triton.fused import activate, gate_halves
from runtime.kernels.triton.gpu import Gpu, await_inputs
from runtime.kernels.triton.tiles import gate_and_up, multiply_tile, steps_of, weight_rows_of

_CHOICES_AT_ONCE = tl.constexpr(1024)
_COLUMNS = tl.constexpr(512)  # the columns that one program sums
_LEAST_TOTAL = tl.constexpr(LEAST_TOTAL_WEIGHT)


class Launch(NamedTuple):
    rows: int  # an expert's tokens that a program takes at a time
    w_rows: int  # rows of weights, of which a gated output has two
    inputs: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"{self.rows}×{self.w_rows}×{self.inputs} w{self.warps} s{self.stages}"


def launches_for(case: ExpertsCase, gpu: Gpu) -> list[Launch]:
    """The launches all sum a token's products in one order. The last is the same for any number of tokens."""
    is_quantised = case.gate_up.format or case.down.format
    if case.dtype == torch.float32:
        return [Launch(16, 16, 64, 8, 2) if is_quantised else Launch(16, 32, 32, 4, 2)]
    if is_quantised:  # Triton unpacks codes in registers only if each warp has 16 rows of weights.
        warps = 2 if gpu.has_tensor_memory else 4
        wide = [Launch(64, 16 * warps, 64, warps, 4)]
        narrow = Launch(16, 32, 64, 2, 4)
    else:
        wide = [Launch(64, 128, 64, 4, 3)]
        if gpu.has_large_shared_memory and case.tokens > 512:
            would_spill = gpu.has_tensor_memory or case.down.is_biased
            wide.insert(0, Launch(128, 128 if would_spill else 256, 64, 8, 3))
        narrow = Launch(16, 32, 128, 4, 4)
    return [*wide, narrow] if case.tokens > 64 else [narrow]


@triton.jit
def _in_top_groups(scores: tl.tensor, GROUPS: tl.constexpr, SIZE: tl.constexpr, CHOSEN: tl.constexpr) -> tl.tensor:
    """Keeps the scores of the experts in the CHOSEN top groups, and gives the others minus infinity."""
    experts, groups = tl.arange(0, scores.shape[0])[None, :], tl.arange(0, GROUPS)
    members = tl.where(experts // SIZE == groups[:, None], scores[None, :], float("-inf"))
    best, best_expert = tl.max(members, 1, return_indices=True)
    sums = best + tl.max(tl.where(experts == best_expert[:, None], float("-inf"), members), 1)
    is_earlier = groups[None, :] < groups[:, None]
    is_ahead = (sums[None, :] > sums[:, None]) | ((sums[None, :] == sums[:, None]) & is_earlier)
    is_chosen = tl.sum(is_ahead.to(tl.int32), 1) < CHOSEN
    return tl.max(tl.where(is_chosen[:, None], members, float("-inf")), 0)


@triton.jit
def _choose(
    choices: tl.tensor,  # [tokens, CHOSEN] experts
    routing_weights: tl.tensor,  # [tokens, CHOSEN]
    router_logits: tl.tensor,
    score_biases: tl.tensor,
    weight_scales: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    CHOSEN: tl.constexpr,
    RENORMALISE: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one token: it chooses the experts with the top scores, and stores their weights."""
    await_inputs(PDL)
    token, experts = tl.program_id(0), tl.arange(0, PADDED)
    exists = experts < EXPERTS
    logits = tl.load(router_logits + token * EXPERTS + experts, mask=exists, other=float("-inf"))
    if SIGMOID:
        weights = tl.sigmoid(logits)
        scores = weights + tl.load(score_biases + experts, mask=exists, other=float("-inf"))
    else:
        weights = tl.exp(logits - tl.max(logits))
        weights /= tl.sum(weights)
        scores = logits
    scores = tl.where(scores == scores, scores, float("inf"))  # A NaN is chosen, and so reaches the result.
    if GROUPS > 1:
        scores = _in_top_groups(scores, PADDED_GROUPS, EXPERTS // GROUPS, CHOSEN_GROUPS)
    ranks = tl.full([PADDED], CHOSEN, tl.int32)
    for rank in tl.static_range(CHOSEN):
        unchosen = (ranks == CHOSEN) & exists
        best = tl.max(tl.where(unchosen, scores, float("-inf")))
        ranks = tl.where(experts == tl.min(tl.where(unchosen & (scores == best), experts, PADDED)), rank, ranks)
    chosen = ranks < CHOSEN
    if RENORMALISE:
        weights /= tl.sum(tl.where(chosen, weights, 0.0)) + _LEAST_TOTAL
    if weight_scales is not None:
        weights *= tl.load(weight_scales + experts, mask=exists)
    tl.store(choices + token * CHOSEN + ranks, experts, mask=chosen)
    tl.store(routing_weights + token * CHOSEN + ranks, weights, mask=chosen)


@triton.jit(do_not_specialize=["tokens"])
def _list_choices(
    lists: tl.tensor,  # [experts, 1 + tokens]: how many choices an expert has, then those
    choices: tl.tensor,
    tokens: tl.tensor,
    CHOSEN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one expert, and lists the numbers of the choices that name it."""
    await_inputs(PDL)
    own_list = lists + tl.program_id(0) * (1 + tokens)
    count = tl.zeros([], tl.int32)
    for first in range(0, tokens * CHOSEN, _CHOICES_AT_ONCE):
        numbers = first + tl.arange(0, _CHOICES_AT_ONCE)
        is_own = tl.load(choices + numbers, mask=numbers < tokens * CHOSEN, other=-1) == tl.program_id(0)
        tl.store(own_list + count + tl.cumsum(is_own.to(tl.int32)), numbers, mask=is_own)
        count += tl.sum(is_own.to(tl.int32))
    tl.store(own_list, count)


@triton.jit(do_not_specialize=["tokens"])
def _expert_matmul(
    out: tl.tensor,  # [choices, OUTPUTS]
    x: tl.tensor,  # [choices / CHOICES_PER_ROW, INPUTS]
    weights: tl.tensor,  # [experts, OUTPUTS, INPUTS]; with HALVES, twice the outputs
    biases: tl.tensor,  # one for each row of weights, or None
    lists: tl.tensor,
    tokens: tl.tensor,
    scales: tl.tensor,  # None, unless the weights are codes
    zeros: tl.tensor,
    factors: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    CHOICES_PER_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STEPS: tl.constexpr,
    STEP: tl.constexpr,
    GATE: tl.constexpr,  # This and the next three are the fields of `Activation`.
    HALVES: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes some outputs of one expert, for all its choices. An expert with none reads no weights."""
    await_inputs(PDL)
    expert = tl.program_id(1).to(tl.int64)
    own_list = lists + expert * (1 + tokens)
    count = tl.load(own_list)
    outputs = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    w_rows, _ = weight_rows_of(tl.program_id(0), OUTPUTS, BLOCK_N, HALVES)
    w_rows += expert * OUTPUTS * (2 if HALVES else 1)
    for first in range(0, count, ROWS):
        rows = first + tl.arange(0, ROWS)[None, :]
        live_rows = rows < count
        choices = tl.load(own_list + 1 + rows, mask=live_rows, other=0).to(tl.int64)
        x_rows = x + choices // CHOICES_PER_ROW * INPUTS
        y = multiply_tile(
            x_rows, live_rows, weights, scales, zeros, factors, w_rows, 0, STEPS, STEP, INPUTS, BITS, GROUP
        )
        if biases is not None:
            y += tl.load(biases + w_rows).to(tl.float32)
        y, up = gate_and_up(y, HALVES)
        if LIMIT > 0:  # This is gpt-oss's activation.
            y = tl.minimum(y, LIMIT, tl.PropagateNan.ALL)
            y *= tl.sigmoid(ALPHA * y) * (1 + tl.clamp(up, -LIMIT, LIMIT, tl.PropagateNan.ALL))
        elif GATE:
            y = activate(y, GATE) * up
        tl.store(out + choices * OUTPUTS + outputs, y, mask=live_rows & (outputs < OUTPUTS))


@triton.jit
def _sum_choices(
    out: tl.tensor,
    results: tl.tensor,  # [choices, WIDTH]
    routing_weights: tl.tensor,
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
        total += tl.load(routing_weights + choice) * result.to(tl.float32)
    total *= SCALE
    if ADD:
        total += tl.load(out + token * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, total, mask=inside)


def _matmul(
    x: Tensor, matrix: Matrix, activation: Activation | None, lists: Tensor, choices: Tensor, gpu: Gpu, launch: Launch
) -> Tensor:
    x = in_order_of(matrix, x, gpu, choices)
    tokens = lists.shape[1] - 1
    inputs = x.shape[1]
    gate, has_halves, limit, alpha = activation or (0, False, 0.0, 1.0)
    outputs = matrix.outputs // (2 if has_halves else 1)
    out = x.new_empty(len(choices), outputs)
    block_n = launch.w_rows // (2 if has_halves else 1)
    steps, step = steps_of(matrix, inputs, launch.inputs)
    _expert_matmul[triton.cdiv(outputs, block_n), len(lists)](
        out,
        x,
        matrix.weights,
        matrix.bias,
        lists,
        tokens,
        **arguments_of(matrix),
        CHOICES_PER_ROW=len(choices) // len(x),
        OUTPUTS=outputs,
        INPUTS=inputs,
        ROWS=launch.rows,
        BLOCK_N=block_n,
        STEPS=steps,
        STEP=step,
        GATE=int(gate),
        HALVES=has_halves,
        LIMIT=limit,
        ALPHA=alpha,
        num_warps=launch.warps,
        num_stages=launch.stages,
        maxnreg=255,  # Left to itself, ptxas may spill a few registers to fit one more program.
        **gpu.pdl_arguments,
    )
    return out


def _in_triton(x: Tensor, experts: Experts, choices: Tensor, gpu: Gpu, launch: Launch) -> Tensor:
    """Each choice's result, [choices, width]."""
    lists = choices.new_empty(len(experts.down.weights), 1 + len(x))
    _list_choices[(len(lists),)](lists, choices, len(x), experts.routing.chosen, **gpu.pdl_arguments)
    inner = _matmul(x, experts.gate_up, experts.activation, lists, choices, gpu, launch)
    return _matmul(inner, experts.down, None, lists, choices, gpu, launch)


def _grouped(x: Tensor, experts: Experts, choices: Tensor, gpu: Gpu) -> Tensor:
    """Each choice's result by torch's grouped matmul, which takes the rows sorted by expert."""
    sorted_choices, order = choices.sort()
    each_expert = torch.arange(len(experts.down.weights), dtype=torch.int32, device=x.device)
    ends = torch.searchsorted(sorted_choices, each_expert, right=True, out_int32=True)
    gate_up = torch._grouped_mm(x[order // experts.routing.chosen], experts.gate_up.weights.mT, ends)
    results = torch._grouped_mm(gate_halves(gate_up, experts.activation.gate, gpu), experts.down.weights.mT, ends)
    return torch.empty_like(results).index_copy_(0, order, results)


def _mixture(
    gpu: Gpu, multiply: Callable[..., Tensor], x: Tensor, router_logits: Tensor, experts: Experts, add_to: Tensor | None
) -> Tensor:
    tokens, count = router_logits.shape
    chosen = experts.routing.chosen
    width = x.shape[1]
    pdl = gpu.pdl_arguments
    choices, routing_weights = (x.new_empty(tokens * chosen, dtype=dtype) for dtype in (torch.int32, torch.float32))
    by_expert = router_logits, experts.score_biases, experts.weight_scales
    padded = map(triton.next_power_of_2, (count, experts.routing.groups))
    _choose[(tokens,)](choices, routing_weights, *by_expert, count, *padded, *experts.routing, num_warps=1, **pdl)
    results = multiply(x, experts, choices, gpu)
    out = torch.empty_like(x) if add_to is None else add_to
    grid = tokens, triton.cdiv(width, _COLUMNS.value)
    _sum_choices[grid](out, results, routing_weights, width, chosen, experts.down.scale, add_to is not None, **pdl)
    return out


def _can_be_grouped(case: ExpertsCase, gpu: Gpu) -> bool:
    """Whether torch has a kernel for the case. Elsewhere its grouped matmul reads the groups' ends on the host."""
    are_floats = not (case.gate_up.format or case.down.format)
    are_aligned = case.down.outputs % 8 == case.down.inputs % 8 == 0
    is_plain = case.activation == Activation(case.activation.gate) and not case.down.is_biased
    return gpu.generation in (9, 10) and case.dtype == torch.bfloat16 and are_floats and are_aligned and is_plain


def variants(case: ExpertsCase, gpu: Gpu, batch_invariant: bool) -> list[Variant]:
    mixture = partial(_mixture, gpu)
    ours = [
        Variant(f"expert matmul: {launch}", partial(mixture, partial(_in_triton, launch=launch)))
        for launch in launches_for(case, gpu)
    ]
    if batch_invariant or case.tokens <= 64 or not _can_be_grouped(case, gpu):
        return ours
    return [*ours, Variant("grouped matmul", partial(mixture, _grouped))]
