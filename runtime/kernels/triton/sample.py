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
def _cut_off(
    row: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    widest: tl.tensor,
    limit: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
    BY_MASS: tl.constexpr,
) -> tl.tensor:
    """The widest gap, up to `widest`, such that narrower ones number (or weigh) less than `limit`."""
    found = tl.zeros([], tl.uint32)
    for digit in range(16):  # two bits a pass
        step = tl.full([], 1, tl.uint32) << (30 - 2 * digit)
        first, second, third = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
        for start in range(0, VOCAB, TILE):
            gaps = _gaps(row, start + tl.arange(0, TILE), peak, temperature, VOCAB)
            bits = gaps.to(tl.uint32, bitcast=True)
            weights = tl.exp(-gaps) if BY_MASS else 1.0
            first += tl.where(bits < found + step, weights, 0.0)
            second += tl.where(bits < found + 2 * step, weights, 0.0)
            third += tl.where(bits < found + 3 * step, weights, 0.0)
        under = (tl.sum(first) < limit).to(tl.uint32) + (tl.sum(second) < limit).to(tl.uint32)
        found += (under + (tl.sum(third) < limit).to(tl.uint32)) * step
    return tl.minimum(found, widest.to(tl.uint32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def _first_best(best: tl.tensor, where: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.min(tl.where(best == tl.max(best), where, VOCAB - 1))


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

    if temperature > 0:
        peak, top_k = tl.max(best), tl.load(setting + 2)
        top_p = tl.load(setting + 4).to(tl.float32, bitcast=True)
        min_p = tl.load(setting + 5).to(tl.float32, bitcast=True)
        widest = tl.where(min_p > 0, tl.abs(tl.log(tl.maximum(min_p, 1e-37))), float("inf"))
        if top_k > 0:
            widest = _cut_off(row, peak, temperature, widest, top_k.to(tl.float32), VOCAB, TILE, False)
        if top_p < 1:
            mass = tl.zeros([TILE], tl.float32)
            for start in range(0, VOCAB, TILE):
                gaps = _gaps(row, start + tl.arange(0, TILE), peak, temperature, VOCAB)
                mass += tl.where(gaps <= widest, tl.exp(-gaps), 0.0)
            widest = _cut_off(row, peak, temperature, widest, top_p * tl.sum(mass), VOCAB, TILE, True)

        key_low = tl.load(setting).to(tl.uint32, bitcast=True)
        key_high = tl.load(setting + 1).to(tl.uint32, bitcast=True)
        best = tl.full([TILE], float("-inf"), tl.float32)
        for start in range(0, VOCAB, TILE):
            tokens = start + tl.arange(0, TILE)
            gaps = _gaps(row, tokens, peak, temperature, VOCAB)
            x = tl.where(gaps <= widest, _gumbel(tokens, key_low, key_high) - gaps, float("-inf"))
            where = tl.where(x > best, tokens, where)
            best = tl.maximum(x, best)
    tl.store(out + tl.program_id(0), _first_best(best, where, VOCAB))


def sample(logits: Tensor, settings: Tensor) -> Tensor:
    rows, vocab = logits.shape
    out = logits.new_empty(rows, dtype=torch.int32)
    _sample[(rows,)](out, logits, settings, vocab, min(8192, triton.next_power_of_2(vocab)), num_warps=16)
    return out
