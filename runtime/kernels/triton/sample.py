"""Gumbel-max sampling in one launch, with no sort. `reference.py` defines the noise and the filters.

The filters work on a token's gap, (largest logit - logit) / temperature. Gaps are not negative, so
their float32 bits order as integers, and a cut-off can be found bit by bit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def _gumbel(tokens: tl.tensor, key_low: tl.tensor, key_high: tl.tensor) -> tl.tensor:
    bits = _mix(_mix(tokens.to(tl.uint32) ^ key_low) + key_high)
    v = ((bits >> 1).to(tl.float32) + 0.5) * 4.6566125955216364e-10  # (1 - 2^-24) / 2^31
    series = v * (1.0 + v * (0.5 + v * (1.0 / 3.0 + v * 0.25)))  # -log(1 - v), where 1 - v would round
    return -tl.log(tl.where(v < 1.0 / 64.0, series, -tl.log(1.0 - v)))


@triton.jit
def _gaps(row: tl.tensor, tokens: tl.tensor, peak: tl.tensor, temperature: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.abs(peak - tl.load(row + tokens, mask=tokens < VOCAB, other=float("-inf"))) / temperature


@triton.jit
def _bits(gaps: tl.tensor) -> tl.tensor:
    return gaps.to(tl.uint32, bitcast=True)


@triton.jit
def _kth_gap(
    row: tl.tensor, peak: tl.tensor, temperature: tl.tensor, k: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """The bits of the widest gap such that fewer than `k` are narrower."""
    found = tl.zeros([], tl.uint32)
    for digit in range(16):  # two bits a pass
        step = tl.full([], 1, tl.uint32) << (30 - 2 * digit)
        first, second, third = tl.zeros([TILE], tl.int32), tl.zeros([TILE], tl.int32), tl.zeros([TILE], tl.int32)
        for start in range(0, VOCAB, TILE):
            bits = _bits(_gaps(row, start + tl.arange(0, TILE), peak, temperature, VOCAB))
            first += (bits < found + step).to(tl.int32)
            second += (bits < found + 2 * step).to(tl.int32)
            third += (bits < found + 3 * step).to(tl.int32)
        under = (tl.sum(first) < k).to(tl.uint32) + (tl.sum(second) < k).to(tl.uint32)
        found += (under + (tl.sum(third) < k).to(tl.uint32)) * step
    return found


@triton.jit
def _first_best(best: tl.tensor, where: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.min(tl.where(best == tl.max(best), where, VOCAB - 1))


@triton.jit
def _draw(
    row: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    setting: tl.tensor,
    below: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The winner among the tokens whose gap's bits are below `below`."""
    key_low, key_high = tl.load(setting).to(tl.uint32, bitcast=True), tl.load(setting + 1).to(tl.uint32, bitcast=True)
    best, where = tl.full([TILE], float("-inf"), tl.float32), tl.zeros([TILE], tl.int32)
    for start in range(0, VOCAB, TILE):
        tokens = start + tl.arange(0, TILE)
        gaps = _gaps(row, tokens, peak, temperature, VOCAB)
        x = tl.where(_bits(gaps) < below, _gumbel(tokens, key_low, key_high) - gaps, float("-inf"))
        where = tl.where(x > best, tokens, where)
        best = tl.maximum(x, best)
    return _first_best(best, where, VOCAB)


@triton.jit
def _sample(out: tl.tensor, logits: tl.tensor, settings: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr) -> None:
    row = logits + tl.program_id(0).to(tl.int64) * VOCAB
    setting = settings + tl.program_id(0) * 6
    temperature = tl.load(setting + 3).to(tl.float32, bitcast=True)

    best, where = tl.full([TILE], float("-inf"), tl.float32), tl.zeros([TILE], tl.int32)
    for start in range(0, VOCAB, TILE):
        tokens = start + tl.arange(0, TILE)
        x = tl.load(row + tokens, mask=tokens < VOCAB, other=float("-inf"))
        where = tl.where(x > best, tokens, where)
        best = tl.maximum(x, best)
    winner = _first_best(best, where, VOCAB)

    if temperature > 0:
        peak, top_k = tl.max(best), tl.load(setting + 2)
        top_p = tl.load(setting + 4).to(tl.float32, bitcast=True)
        min_p = tl.load(setting + 5).to(tl.float32, bitcast=True)
        widest = _bits(tl.where(min_p > 0, tl.abs(tl.log(tl.maximum(min_p, 1e-37))), float("inf")))
        if top_k > 0:
            widest = tl.minimum(widest, _kth_gap(row, peak, temperature, top_k, VOCAB, TILE))

        # If the winner is outside the nucleus, so is every token no likelier: draw again among the rest.
        below = widest + 1
        while below > 0:
            winner = _draw(row, peak, temperature, setting, below, VOCAB, TILE)
            again_below = tl.zeros([], tl.uint32)
            if top_p < 1:
                own = _bits(_gaps(row, winner, peak, temperature, VOCAB))
                total, likelier = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
                for start in range(0, VOCAB, TILE):
                    gaps = _gaps(row, start + tl.arange(0, TILE), peak, temperature, VOCAB)
                    total += tl.where(_bits(gaps) <= widest, tl.exp(-gaps), 0.0)
                    likelier += tl.where(_bits(gaps) < own, tl.exp(-gaps), 0.0)
                if (own < below) & (tl.sum(likelier) >= top_p * tl.sum(total)):  # NaN logits fail the first
                    again_below = own
            below = again_below
    tl.store(out + tl.program_id(0), winner)


def sample(logits: Tensor, settings: Tensor) -> Tensor:
    rows, vocab = logits.shape
    out = logits.new_empty(rows, dtype=torch.int32)
    _sample[(rows,)](out, logits, settings, vocab, min(8192, triton.next_power_of_2(vocab)), num_warps=16)
    return out
