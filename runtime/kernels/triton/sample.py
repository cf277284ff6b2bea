"""Gumbel-max sampling in one launch, with no sort. `kernels/reference.py` defines the noise and the filters.

The filters work on a token's gap, (largest logit - logit) / temperature. Gaps are not negative, so
their float32 bits order as integers, and a cut-off can be found bit by bit.

A program takes one row, as tiles of LANES tokens. Top-k reads the row twice. The first pass finds each lane's best
token, and the k-th best of those bounds the cut-off. The second gives each lane a shortlist of its tokens within that
bound, which is seldom longer than one. All the rest reads only the shortlists.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.errors import NO_TOKEN

_NO_TOKEN = tl.constexpr(NO_TOKEN)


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
def _tile(
    index: tl.tensor, shortlists: tl.tensor, lengths: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """One tile of tokens from the lanes' shortlists, or from the vocabulary if there are none. VOCAB means no token."""
    tokens = index * LANES + tl.arange(0, LANES)
    if shortlists is not None:
        tokens = tl.load(shortlists + tokens, mask=index < lengths, other=VOCAB)
    return tokens


@triton.jit
def _first_best(best: tl.tensor, best_token: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """The lowest token among the lanes that have the largest value."""
    return tl.min(tl.where(best == tl.max(best), best_token, VOCAB - 1))


@triton.jit
def _kth_of(bits: tl.tensor, k: tl.tensor) -> tl.tensor:
    """The largest value such that fewer than `k` of `bits` are below it."""
    found = tl.zeros([], tl.uint32)
    for bit in range(31):
        trial = found + (tl.full([], 1, tl.uint32) << (30 - bit))
        found = tl.where(tl.sum((bits < trial).to(tl.int32)) < k, trial, found)
    return found


@triton.jit
def _kth_gap(
    row: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    k: tl.tensor,
    shortlists: tl.tensor,
    lengths: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """The bits of the k-th smallest gap among the shortlists' tokens, found as `_kth_of` finds it."""
    found, tiles = tl.zeros([], tl.uint32), tl.max(lengths)
    for bit in range(31):
        trial = found + (tl.full([], 1, tl.uint32) << (30 - bit))
        narrower = tl.zeros([LANES], tl.int32)
        for index in range(tiles):
            gaps = _gaps(row, _tile(index, shortlists, lengths, VOCAB, LANES), peak, temperature, VOCAB)
            narrower += (_bits(gaps) < trial).to(tl.int32)
        found = tl.where(tl.sum(narrower) < k, trial, found)
    return found


@triton.jit
def _draw(
    row: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    setting: tl.tensor,
    widest: tl.tensor,
    tiles: tl.tensor,
    shortlists: tl.tensor,
    lengths: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """The winner among the tokens whose gap's bits are at most `widest`, and within their nucleus."""
    key_low = tl.load(setting).to(tl.uint32, bitcast=True)
    key_high = tl.load(setting + 1).to(tl.uint32, bitcast=True)
    top_p = tl.load(setting + 4).to(tl.float32, bitcast=True)
    # If the winner is outside the nucleus, so is every token no likelier: draw again among the rest.
    winner, below = tl.zeros([], tl.int32), widest + 1
    while below > 0:
        best = tl.full([LANES], float("-inf"), tl.float32)
        best_token = tl.zeros([LANES], tl.int32)
        for index in range(tiles):
            tokens = _tile(index, shortlists, lengths, VOCAB, LANES)
            gaps = _gaps(row, tokens, peak, temperature, VOCAB)
            x = tl.where(_bits(gaps) < below, _gumbel(tokens, key_low, key_high) - gaps, float("-inf"))
            best_token = tl.where(x > best, tokens, best_token)
            best = tl.maximum(x, best)
        winner = _first_best(best, best_token, VOCAB)
        below = tl.zeros([], tl.uint32)
        if top_p < 1:
            winners_gap = _bits(_gaps(row, winner, peak, temperature, VOCAB))
            total = tl.zeros([LANES], tl.float32)
            likelier = tl.zeros([LANES], tl.float32)
            for index in range(tiles):
                gaps = _gaps(row, _tile(index, shortlists, lengths, VOCAB, LANES), peak, temperature, VOCAB)
                total += tl.where(_bits(gaps) <= widest, tl.exp(-gaps), 0.0)
                likelier += tl.where(_bits(gaps) < winners_gap, tl.exp(-gaps), 0.0)
            if tl.sum(likelier) >= top_p * tl.sum(total):
                below = winners_gap
    return winner


@triton.jit
def _sample(
    out: tl.tensor,
    logits: tl.tensor,
    settings: tl.tensor,  # int32 [rows, 6]: the noise key's two words, top_k, temperature, top_p and min_p
    scratch: tl.tensor,  # int32 [rows, VOCAB]
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = logits + tl.program_id(0).to(tl.int64) * VOCAB
    setting = settings + tl.program_id(0) * 6
    temperature = tl.load(setting + 3).to(tl.float32, bitcast=True)
    TILES: tl.constexpr = (VOCAB + LANES - 1) // LANES
    lanes = tl.arange(0, LANES)

    best = tl.full([LANES], float("-inf"), tl.float32)
    best_token = tl.zeros([LANES], tl.int32)
    for index in tl.range(TILES, loop_unroll_factor=4):
        tokens = index * LANES + lanes
        x = tl.load(row + tokens, mask=tokens < VOCAB, other=float("-inf"))
        x = tl.where(x == x, x, float("inf"))  # A NaN becomes the peak, and so gives NO_TOKEN.
        best_token = tl.where(x > best, tokens, best_token)
        best = tl.maximum(x, best)
    winner, peak = _first_best(best, best_token, VOCAB), tl.max(best)

    if tl.abs(peak) == float("inf"):
        winner = tl.full([], _NO_TOKEN, tl.int32)
    elif temperature > 0:
        top_k = tl.load(setting + 2)
        min_p = tl.load(setting + 5).to(tl.float32, bitcast=True)
        widest = _bits(tl.where(min_p > 0, tl.abs(tl.log(tl.maximum(min_p, 1e-37))), float("inf")))
        if (top_k > 0) & (top_k < VOCAB):
            widest = tl.minimum(widest, _kth_of(_bits(tl.abs(peak - best) / temperature), top_k))
            shortlists = scratch + tl.program_id(0).to(tl.int64) * VOCAB
            lengths = tl.zeros([LANES], tl.int32)
            for index in range(TILES):
                tokens = index * LANES + lanes
                kept = (_bits(_gaps(row, tokens, peak, temperature, VOCAB)) <= widest) & (tokens < VOCAB)
                tl.store(shortlists + lengths * LANES + lanes, tokens, mask=kept)
                lengths += kept.to(tl.int32)
            tl.debug_barrier()  # Another thread may read a lane's shortlist.
            if tl.max(lengths) > 1:  # Otherwise the bound is already the cut-off.
                widest = tl.minimum(widest, _kth_gap(row, peak, temperature, top_k, shortlists, lengths, VOCAB, LANES))
            winner = _draw(row, peak, temperature, setting, widest, tl.max(lengths), shortlists, lengths, VOCAB, LANES)
        else:
            winner = _draw(row, peak, temperature, setting, widest, TILES, None, None, VOCAB, LANES)
    tl.store(out + tl.program_id(0), winner)


def sample(logits: Tensor, settings: Tensor) -> Tensor:
    rows, vocab = logits.shape
    out = logits.new_empty(rows, dtype=torch.int32)
    scratch = torch.empty_like(logits, dtype=torch.int32)
    _sample[(rows,)](out, logits, settings, scratch, vocab, min(4096, triton.next_power_of_2(vocab)), num_warps=16)
    return out
