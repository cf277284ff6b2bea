"""Sampling over shards of the vocabulary, without exchanging whole logits.

A token's noise depends only on its id, so each shard can draw among its own tokens. It offers that draw and its
likeliest `top_k`, and the ordinary sampler then draws among all the offers. That gives the same token, because:

- the offers hold the whole vocabulary's likeliest `top_k`, so they have the same peak and the same cut-off;
- where that cut-off is above a shard's own, all its tokens that pass have been offered; and where it is not, the same
  tokens pass as in its own draw, which is therefore its best.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from runtime.kernels import Kernels
from runtime.model.sampling.rule import Need, SamplingRule

MOST_CANDIDATES = 256
_SERVED = Need.HOST | Need.TOKEN_IDS
_TOP_K, _TEMPERATURE, _TOP_P, _MIN_P = 2, 3, 4, 5  # columns of the settings: see `Kernels.sample`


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
    return rule.temperature > 0 and filtered and not 0 < rule.top_k <= min(MOST_CANDIDATES, smallest_shard)


class _Offer(NamedTuple):
    """A shard's, for each row. All of it travels as int32."""

    tokens: Tensor  # [rows, count + 1] its likeliest in order, then its own draw
    logits: Tensor  # [rows, count + 1]
    unoffered_ties: Tensor  # [rows, 1] its other tokens whose logit equals the last of the likeliest


def _offer(kernels: Kernels, own: range, logits: Tensor, settings: Tensor, count: int) -> _Offer:
    own_logits = logits[:, own.start : own.stop].clone()
    top_k_only = settings.clone()
    top_k_only.view(torch.float32)[:, _TOP_P].fill_(1)
    top_k_only.view(torch.float32)[:, _MIN_P].fill_(0)
    drawn = kernels.sample(logits, top_k_only).clamp(min=own.start) - own.start  # NO_TOKEN becomes any of its own
    tokens = torch.cat([own_logits.topk(count).indices, drawn[:, None].long()], dim=1)
    values = own_logits.gather(1, tokens)
    unoffered = own_logits.scatter_(1, tokens, torch.nan)
    ties = (unoffered == values[:, count - 1 : count]).sum(1, keepdim=True)
    return _Offer((tokens + own.start).int(), values, ties.int())


def _exchange(shards: Shards, offer: _Offer) -> _Offer:
    """Every shard's, each field as [rows, shards, width]."""
    packed = torch.cat([offer.tokens, offer.logits.view(torch.int32), offer.unoffered_ties], dim=1)
    tokens, logits, ties = torch.stack(shards.gather(packed), dim=1).split([each.shape[1] for each in offer], dim=2)
    return _Offer(tokens, logits.view(torch.float32), ties)


def _widen_top_p(settings: Tensor, offered: Tensor, offers: _Offer) -> Tensor:
    """Top-p is a share of all that the other filters keep, and they keep every tie at the cut-off, offered or not."""
    temperature, top_p, min_p = settings.view(torch.float32)[:, _TEMPERATURE:].split(1, dim=1)
    ranked = offered.topk(min(offers.logits[0].numel(), offered.shape[1])).values
    cutoff = ranked.gather(1, (settings[:, _TOP_K : _TOP_K + 1].long() - 1).clamp(0, ranked.shape[1] - 1))

    def kept_weights(logits: Tensor) -> Tensor:
        weights = ((logits - ranked[:, :1]) / temperature).exp()
        return weights.where((logits >= cutoff) & (weights >= min_p), 0)

    left_out = (kept_weights(offers.logits[:, :, -2]) * offers.unoffered_ties[:, :, 0]).sum(1, keepdim=True)
    widened = (top_p * (1 + left_out / kept_weights(ranked).sum(1, keepdim=True))).clamp(max=1)
    settings = settings.clone()
    settings.view(torch.float32)[:, _TOP_P : _TOP_P + 1] = widened.where(left_out > 0, top_p)
    return settings


def draw_among_candidates(
    kernels: Kernels, shards: Shards, own: range, logits: Tensor, settings: Tensor, rules: Sequence[SamplingRule]
) -> Tensor:
    """`logits` is [rows, vocab_size], and minus infinity outside this shard's `own` tokens. It is overwritten."""
    count = max(rule.top_k if rule.temperature and rule.top_k else 1 for rule in rules)
    offers = _exchange(shards, _offer(kernels, own, logits, settings, count))
    logits.fill_(-torch.inf).scatter_(1, offers.tokens.flatten(1).long(), offers.logits.flatten(1))
    if any(rule.temperature and rule.top_p < 1 for rule in rules):
        settings = _widen_top_p(settings, logits, offers)
    return kernels.sample(logits, settings)
