"""Each kernel in plain PyTorch: the definition that the tuned ones are tested against, and what training runs."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.errors import NO_TOKEN
from runtime.kernels.interface import (
    LEAST_TOTAL_WEIGHT,
    Activation,
    Attention,
    AttentionRule,
    Batch,
    Experts,
    Gate,
    Kernels,
    Matrix,
    Norm,
    Penalised,
    Rotary,
    query_heads,
)
from runtime.kernels.quantised import KV_GROUP, Quantised, head_dim_of, unpack_codes
from runtime.kernels.reference_delta import delta_rule

_WORD = 0xFFFFFFFF
_GATES: dict[Gate, Callable[[Tensor], Tensor]] = {
    Gate.SILU: F.silu,
    Gate.GELU: partial(F.gelu, approximate="tanh"),
    Gate.RELU: F.relu,
    Gate.SIGMOID: torch.sigmoid,
    Gate.IDENTITY: lambda gates: gates,
}


def _rms_norm(x: Tensor, norm: Norm) -> Tensor:
    groups = x.float().unflatten(-1, norm.gains.shape)
    return (F.rms_norm(groups, groups.shape[-1:], eps=norm.eps) * norm.gains).reshape(x.shape)


def _mix(x: Tensor) -> Tensor:
    """Chris Wellons' lowbias32 hash, on 32-bit words held in int64."""
    x = (x ^ x >> 16) * 0x7FEB352D & _WORD
    x = (x ^ x >> 15) * 0x846CA68B & _WORD
    return x ^ x >> 16


def gumbel(keys: Tensor, vocab: int) -> Tensor:
    """[rows, vocab] Gumbel noise that depends only on each row's key, [rows, 2], and the token id."""
    low, high = (keys.long() & _WORD).split(1, dim=1)
    bits = _mix(_mix(torch.arange(vocab, device=keys.device) ^ low) + high & _WORD)
    # The largest noise comes from the smallest v, where float32 is finest. The factor keeps v below 1.
    v = ((bits >> 1).float() + 0.5) * ((1 - 2**-24) * 2**-31)
    return -torch.log(-torch.log1p(-v))


def float_weights(matrix: Matrix) -> Tensor:
    """The weights, as floats, of a matrix that these kernels packed."""
    if matrix.scaling is None:
        return matrix.weights
    codes = unpack_codes(matrix.weights, matrix.scaling.format)
    return Quantised(codes, matrix.scaling).dequantised().to(matrix.scaling.dtype)


def as_cached(heads: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts heads, [..., head_dim], to what a cache of `dtype` holds."""
    if dtype != torch.int8:
        return heads.to(dtype)
    head_dim = heads.shape[-1]
    groups = F.pad(heads.float(), (0, -head_dim % KV_GROUP)).unflatten(-1, (-1, KV_GROUP))
    largest = groups.abs().amax(-1, keepdim=True)
    codes = (groups * (127 / largest)).nan_to_num(0, 0, 0).round().flatten(-2)[..., :head_dim]
    return torch.cat([codes.to(torch.int8), (largest[..., 0] / 127).view(torch.int8)], dim=-1)


def from_cached(heads: Tensor) -> Tensor:
    """Converts what a cache holds to float32 heads, [..., head_dim]."""
    if heads.dtype != torch.int8:
        return heads.float()
    head_dim = head_dim_of(heads)
    scales = heads[..., head_dim:].contiguous().view(torch.float32)
    return heads[..., :head_dim] * scales.repeat_interleave(KV_GROUP, dim=-1)[..., :head_dim]


def _activated(gate_up: Tensor, activation: Activation) -> Tensor:
    gate, has_halves, limit, alpha = activation
    left, right = gate_up.float().chunk(2, dim=-1) if has_halves else (gate_up.float(),) * 2
    if limit:
        left = left.clamp(max=limit)
        return (left * (alpha * left).sigmoid() * (1 + right.clamp(-limit, limit))).to(gate_up.dtype)
    return (_GATES[gate](left) * right).to(gate_up.dtype)


def _ranked(scores: Tensor, count: int) -> Tensor:
    return scores.sort(dim=1, descending=True, stable=True).indices[:, :count]


def _routed(logits: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """Each token's experts and their weights, both [tokens, chosen]."""
    routing = experts.routing
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(1)
    merits = logits if experts.score_biases is None else scores + experts.score_biases
    if routing.groups > 1:
        by_group = merits.unflatten(1, (routing.groups, -1))
        best_groups = _ranked(by_group.topk(2).values.sum(2), routing.chosen_groups)
        is_allowed = F.one_hot(best_groups, routing.groups).any(1)
        merits = by_group.where(is_allowed[:, :, None], -torch.inf).flatten(1)
    chosen = _ranked(merits, routing.chosen)
    weights = scores.gather(1, chosen)
    if routing.renormalise:
        weights = weights / (weights.sum(1, keepdim=True) + LEAST_TOTAL_WEIGHT)
    return chosen, weights if experts.weight_scales is None else weights * experts.weight_scales[chosen]


def _rotated(heads: Tensor, cos_sin: Tensor) -> Tensor:
    cos, sin = cos_sin.tensor_split(2, dim=2)
    half = cos.shape[2]
    a, b, rest = heads.tensor_split([half, 2 * half], dim=2)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=2)


def scale_and_filter(logits: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
    """The logits over the temperature, and which of them the filters keep. `settings` are as in `Kernels.sample`.

    The filters run in vLLM's order: min-p, top-k, top-p. Tokens tied at a cut-off are all kept.
    """
    vocab = logits.shape[1]
    top_k = settings[:, 2:3].long()
    temperature, top_p, min_p = settings.view(torch.float32)[:, 3:].split(1, dim=1)
    scaled = (logits - logits.amax(1, keepdim=True)) / temperature.where(temperature > 0, 1)
    ranked = scaled.sort(descending=True).values
    floor = ranked.gather(1, top_k.where(top_k > 0, vocab).clamp(max=vocab) - 1).maximum(min_p.log())
    probabilities = ranked.where(ranked >= floor, -torch.inf).double().softmax(1)
    in_nucleus = (probabilities.cumsum(1) - probabilities < top_p) | (top_p >= 1)
    floor = floor.maximum(ranked.gather(1, in_nucleus.sum(1, keepdim=True).clamp(min=1) - 1))
    return scaled, scaled >= floor


class ReferenceKernels(Kernels):
    name = "reference"
    can_be_captured = False
    delta_rule = staticmethod(delta_rule)

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        norm: Norm | None = None,
        gate: Gate | None = None,
        add_to: Tensor | None = None,
        float_out: bool = False,
    ) -> Tensor:
        y = F.linear(self.rms_norm(x, norm) if norm else x, float_weights(matrix), matrix.bias)
        y = (y.float() if float_out else y) * matrix.scale
        y = _activated(y, Activation(gate)) if gate else y
        return y if add_to is None else add_to + y

    def experts(self, x: Tensor, router_logits: Tensor, experts: Experts, add_to: Tensor | None = None) -> Tensor:
        chosen, shares = _routed(router_logits, experts)
        total = torch.zeros_like(x, dtype=torch.float32)
        each_expert = zip(float_weights(experts.gate_up), float_weights(experts.down), strict=True)
        for expert, (gate_up, down) in enumerate(each_expert):
            gate_up_bias, down_bias = (
                None if matrix.bias is None else matrix.bias[expert] for matrix in (experts.gate_up, experts.down)
            )
            tokens, rank = torch.where(chosen == expert)
            inner = _activated(F.linear(x[tokens], gate_up, gate_up_bias), experts.activation)
            total = total.index_add(0, tokens, F.linear(inner, down, down_bias) * shares[tokens, rank, None])
        return (total * experts.down.scale + (0 if add_to is None else add_to)).to(x.dtype)

    def rms_norm(self, x: Tensor, norm: Norm, add_to: Tensor | None = None) -> Tensor:
        y = _rms_norm(x, norm)
        return (y if add_to is None else add_to + y).to(x.dtype)

    def rms_norm_columns(self, x: Tensor, first: int, norm: Norm) -> Tensor:
        before, columns, after = x.tensor_split([first, first + len(norm.gains)], dim=1)
        return torch.cat([before, self.rms_norm(columns, norm), after], dim=1)

    def rope_store(
        self, qkv: Tensor, kv: Tensor, batch: Batch, rotary: Rotary, norms: Norm | None = None, shares_kv: bool = False
    ) -> Tensor:
        kv_heads, block_size = kv.shape[2:4]
        head_dim = head_dim_of(kv)
        new_heads = 0 if shares_kv else kv_heads
        sizes = [query_heads(qkv, kv, shares_kv), new_heads, new_heads]
        parts = list(qkv.float().unflatten(1, (-1, head_dim)).split(sizes, dim=1))
        if norms:
            for part, gains in enumerate(norms.gains):
                parts[part] = _rms_norm(parts[part], Norm(gains, norms.eps))
        q, k, v = parts
        q, k = (_rotated(heads, rotary.table[batch.positions, None]) for heads in (q, k))
        if rotary.query_scales is not None:
            q = q * rotary.query_scales[batch.positions, None, None]
        if shares_kv:
            return q.flatten(1).to(qkv.dtype)
        k = k.where(v.isfinite(), torch.nan)
        v = v.where(v.isfinite(), 0)
        live = batch.slots >= 0
        slots = batch.slots[live]
        heads = torch.stack([k, v], dim=1)[live].to(qkv.dtype)
        kv[slots // block_size, :, :, slots % block_size] = as_cached(heads, kv.dtype)
        return torch.cat([q, k, v], dim=1).flatten(1).to(qkv.dtype)

    def attention_for(self, batch: Batch, like_qkv: Tensor, like_kv: Tensor, rule: AttentionRule) -> Attention:
        return partial(self._attention, batch, rule)

    def _attention(self, batch: Batch, rule: AttentionRule, qkv: Tensor, kv: Tensor, sinks: Tensor | None) -> Tensor:
        scale, window, causal, _, shares_kv = rule
        block_size, head_dim = kv.shape[3], head_dim_of(kv)
        q = qkv.unflatten(1, (-1, head_dim))[:, : query_heads(qkv, kv, shares_kv)]
        out = torch.zeros_like(q)
        for request, (start, end) in enumerate(pairwise(batch.query_starts.tolist())):
            if start == end:
                continue
            length = int(batch.kv_lens[request])
            oldest = max(0, length - (end - start) + 1 - window) if window else 0
            positions = torch.arange(oldest, length, device=kv.device)
            blocks = batch.block_ids[batch.table_starts[request] + positions // block_size]
            cached = from_cached(kv[blocks, :, :, positions % block_size])
            k, v = cached.permute(1, 2, 0, 3)  # [kv_heads, keys, head_dim]
            distances = positions[start - end :, None] - positions
            visible = ((distances >= 0) | (not causal)) & (distances < (window or len(positions)))
            queries = q[start:end].float().unflatten(1, (len(k), -1))  # [queries, kv_heads, group, head_dim]
            scores = torch.einsum("qhgd,hkd->hgqk", queries * scale, k).where(visible, -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks.view(len(k), -1, 1, 1).expand_as(scores[..., :1])], dim=3)
            weights = scores.softmax(3)[..., : len(positions)]
            out[start:end] = torch.einsum("hgqk,hkd->qhgd", weights, v).flatten(1, 2)
        return out.flatten(1)

    def gated(self, x: Tensor, gates: Tensor, gate: Gate) -> Tensor:
        return (x * _GATES[gate](gates.float())).to(x.dtype)

    def penalise(self, logits: Tensor, penalised: Penalised) -> None:
        rows, strengths, block_ids, tokens, seen = penalised
        row, table_start, length, prompt_len = rows.long().unbind(1)
        owner = torch.repeat_interleave(length, output_size=seen)  # This and all that follows is [seen].
        position = torch.arange(seen, device=logits.device) - (length.cumsum(0) - length)[owner]
        block = block_ids[table_start[owner] + position // tokens.shape[1]]
        offset = position % tokens.shape[1]
        flat = logits.view(-1)
        at = row[owner] * logits.shape[1] + tokens[block, offset]
        repetition, presence, frequency = strengths[owner].unbind(1)
        values = flat[at]
        # The logits serve as their own counters: sums of ones are exact in any order.
        counts = flat.index_fill_(0, at, 0).index_add_(0, at, (position >= prompt_len[owner]).float())[at]
        values = torch.where(values > 0, values / repetition, values * repetition)
        flat.scatter_(0, at, values - frequency * counts - presence * counts.clamp(max=1))

    def mask(self, logits: Tensor, chosen: Tensor, masks: Tensor) -> None:
        tokens = torch.arange(logits.shape[1], device=logits.device)
        words = masks[chosen.clamp(min=0)][:, tokens // 32]
        is_allowed = (words >> tokens % 32 & 1).bool() | (chosen < 0)[:, None]
        logits.masked_fill_(~is_allowed, -torch.inf)

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        scaled, is_kept = scale_and_filter(logits, settings)
        noisy = (scaled + gumbel(settings[:, :2], logits.shape[1])).where(is_kept, -torch.inf)
        temperature = settings.view(torch.float32)[:, 3:4]
        return noisy.where(temperature > 0, logits).argmax(1).int().where(logits.amax(1).isfinite(), NO_TOKEN)
