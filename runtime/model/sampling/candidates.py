"""Sampling over shards of the vocabulary, without exchanging whole logits.

A token's noise depends only on its id, so each shard can sample among its own tokens. Its candidates are that token
and its likeliest `top_k`. The ordinary sampler then chooses among all candidates. That gives the same token, because:

- the candidates hold the whole vocabulary's likeliest `top_k`, so they have the same peak and the same cut-off;
- if that cut-off is above a shard's own, all of the shard's tokens that pass are candidates; and if it is not, the
  same tokens pass as when the shard sampled, so the token that it sampled is its best.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from runtime.kernels.interface import Kernels
from runtime.model.sampling.rule import Need, SamplingRule

MOST_CANDIDATES = 256
_SERVED = Need.HOST | Need.TOKEN_IDS  # Sampling among candidates serves these needs and no others.
_TOP_K, _TEMPERATURE, _TOP_P, _MIN_P = 2, 3, 4, 5  # columns of the settings that `Kernels.sample` takes


class Shards(Protocol):
    rank: int
    size: int

    def sum(self, tensor: Tensor) -> Tensor: ...

    def gather(self, tensor: Tensor) -> list[Tensor]: ...


def needs_whole_logits(rule: SamplingRule, smallest_shard: int) -> bool:
    """Whether shards must exchange a row's logits: for a need not served here, or a filter that may keep many."""
    if rule.needs(rule.prompt_len) not in _SERVED or smallest_shard < 1:
        return True
    filtered = rule.top_k > 0 or rule.top_p < 1 or rule.min_p > 0
    if rule.temperature == 0 or not filtered:
        return False
    return not 0 < rule.top_k <= min(MOST_CANDIDATES, smallest_shard)


class _Candidates(NamedTuple):
    """One shard's candidates for each row."""

    tokens: Tensor  # [rows, count + 1] its likeliest tokens in order, then the one that it sampled
    logits: Tensor  # [rows, count + 1]
    ties_left_out: Tensor  # [rows, 1] how many of its other tokens have the same logit as the last of the likeliest


def _own_candidates(kernels: Kernels, own: range, logits: Tensor, settings: Tensor, count: int) -> _Candidates:
    own_logits = logits[:, own.start : own.stop].clone()
    top_k_only = settings.clone()
    top_k_only.view(torch.float32)[:, _TOP_P].fill_(1)
    top_k_only.view(torch.float32)[:, _MIN_P].fill_(0)
    # NO_TOKEN becomes the shard's first token.
    sampled = kernels.sample(logits, top_k_only).clamp(min=own.start) - own.start
    tokens = torch.cat([own_logits.topk(count).indices, sampled[:, None].long()], dim=1)
    values = own_logits.gather(1, tokens)
    others = own_logits.scatter_(1, tokens, torch.nan)
    ties = (others == values[:, count - 1 : count]).sum(1, keepdim=True)
    return _Candidates((tokens + own.start).int(), values, ties.int())


def _exchange(shards: Shards, own: _Candidates) -> _Candidates:
    """Gathers every shard's candidates in one int32 message. Each field becomes [rows, shards, width]."""
    packed = torch.cat([own.tokens, own.logits.view(torch.int32), own.ties_left_out], dim=1)
    gathered = torch.stack(shards.gather(packed), dim=1)
    tokens, logits, ties = gathered.split([field.shape[1] for field in own], dim=2)
    return _Candidates(tokens, logits.view(torch.float32), ties)


def _widen_top_p(settings: Tensor, row_logits: Tensor, candidates: _Candidates) -> Tensor:
    """Raises top-p for the ties at the cut-off that are not candidates, since they count in the total too."""
    temperature, top_p, min_p = settings.view(torch.float32)[:, _TEMPERATURE:].split(1, dim=1)
    ranked = row_logits.topk(min(candidates.logits[0].numel(), row_logits.shape[1])).values
    top_k = settings[:, _TOP_K : _TOP_K + 1].long()
    cutoff = ranked.gather(1, (top_k - 1).clamp(0, ranked.shape[1] - 1))

    def kept_weights(logits: Tensor) -> Tensor:
        weights = ((logits - ranked[:, :1]) / temperature).exp()
        return weights.where((logits >= cutoff) & (weights >= min_p), 0)

    tied_logits = candidates.logits[:, :, -2]  # the last of each shard's likeliest
    left_out = (kept_weights(tied_logits) * candidates.ties_left_out[:, :, 0]).sum(1, keepdim=True)
    widened = (top_p * (1 + left_out / kept_weights(ranked).sum(1, keepdim=True))).clamp(max=1)
    settings = settings.clone()
    settings.view(torch.float32)[:, _TOP_P : _TOP_P + 1] = widened.where(left_out > 0, top_p)
    return settings


def draw_among_candidates(
    kernels: Kernels, shards: Shards, own: range, logits: Tensor, settings: Tensor, rules: Sequence[SamplingRule]
) -> Tensor:
    """`logits` is [rows, vocab_size], and minus infinity outside this shard's `own` tokens. It is overwritten."""
    count = max(rule.top_k if rule.temperature and rule.top_k else 1 for rule in rules)
    candidates = _exchange(shards, _own_candidates(kernels, own, logits, settings, count))
    logits.fill_(-torch.inf).scatter_(1, candidates.tokens.flatten(1).long(), candidates.logits.flatten(1))
    if any(rule.temperature and rule.top_p < 1 for rule in rules):
        settings = _widen_top_p(settings, logits, candidates)
    return kernels.sample(logits, settings)
