"""Divides a batch's attention into pieces of similar size, on the device and once for all layers.

A tile is a run of one request's queries. A piece is a tile with a range of its keys. The keys of a request are split
by its own length: into as many parts as it has whole shares of the batch's keys. So one long context beside many short
ones is spread over the GPU, and a batch of equals that fills the GPU is not split at all.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.interface import Batch

MOST_PARTS = tl.constexpr(32)
_LEAST_SHARE = tl.constexpr(128)  # keys
_REQUESTS_AT_ONCE = tl.constexpr(256)
# A piece is a row of these int32 fields. One with no tokens is padding.
FIRST_TOKEN, TOKENS, FIRST_POSITION, TABLE_START, FIRST_KEY, END_KEY, PART, PARTS = map(tl.constexpr, range(8))
FIELDS = tl.constexpr(8)


class Pieces(NamedTuple):
    rows: Tensor  # [pieces, FIELDS]. Parts of split tiles come first, each tile's side by side
    most_split: int  # a bound on how many those are


@triton.jit
def _sizes(
    query_starts: tl.tensor,
    kv_lens: tl.tensor,
    request: tl.tensor,
    requests: tl.tensor,
    TILE: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The tiles of each of `request`, and the most keys that one of those reads."""
    real = request < requests
    starts = tl.load(query_starts + request, mask=real, other=0)
    ends = tl.load(query_starts + request + 1, mask=real, other=0)
    keys = tl.load(kv_lens + request, mask=real, other=0)
    if WINDOW:
        keys = tl.minimum(keys, WINDOW + TILE)
    return tl.cdiv(ends - starts, TILE), keys


@triton.jit
def _parts(keys: tl.tensor, share: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(keys // share, 1), MOST_PARTS)


@triton.jit(do_not_specialize=["requests", "shares"])
def _divide(
    pieces: tl.tensor,
    query_starts: tl.tensor,
    kv_lens: tl.tensor,
    table_starts: tl.tensor,
    requests: tl.tensor,
    shares: tl.tensor,
    TILE: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    """A program writes one piece."""
    lanes = tl.arange(0, _REQUESTS_AT_ONCE)
    all_keys = tl.zeros([], tl.int64)
    for first in range(0, requests, _REQUESTS_AT_ONCE):
        tiles, keys = _sizes(query_starts, kv_lens, first + lanes, requests, TILE, WINDOW)
        all_keys += tl.sum(tiles.to(tl.int64) * keys)
    share = tl.minimum(tl.maximum(tl.cdiv(all_keys, shares), _LEAST_SHARE), 2**30).to(tl.int32)

    split_pieces = tl.zeros([], tl.int32)
    for first in range(0, requests, _REQUESTS_AT_ONCE):
        tiles, keys = _sizes(query_starts, kv_lens, first + lanes, requests, TILE, WINDOW)
        split_pieces += tl.sum(tl.where(_parts(keys, share) > 1, tiles * _parts(keys, share), 0))

    # Among the pieces of its own kind, split or whole, this one is number `rank`. Which request has that one?
    is_split = tl.program_id(0) < split_pieces
    rank = tl.program_id(0) - tl.where(is_split, 0, split_pieces)
    request = tl.zeros([], tl.int32)
    before = tl.zeros([], tl.int32)
    counted = tl.zeros([], tl.int32)
    for first in range(0, requests, _REQUESTS_AT_ONCE):
        tiles, keys = _sizes(query_starts, kv_lens, first + lanes, requests, TILE, WINDOW)
        counts = tl.where((_parts(keys, share) > 1) == is_split, tiles * _parts(keys, share), 0)
        passed = counted + tl.cumsum(counts) <= rank
        request += tl.sum(passed.to(tl.int32))
        before += tl.sum(tl.where(passed, counts, 0))
        counted += tl.sum(counts)

    piece = pieces + tl.program_id(0) * FIELDS
    if request >= requests:
        tl.store(piece + tl.arange(0, FIELDS), 0)
        return
    own_tiles, own_keys = _sizes(query_starts, kv_lens, request, requests, TILE, WINDOW)
    parts = _parts(own_keys, share)
    tile = own_tiles - 1 - (rank - before) // parts  # a prompt's last tile sees the most keys, so it starts first
    part = (rank - before) % parts
    first_token = tl.load(query_starts + request) + tile * TILE
    remaining = tl.load(query_starts + request + 1) - first_token
    tokens = tl.minimum(remaining, TILE)
    first_position = tl.load(kv_lens + request) - remaining
    visible = first_position + tokens
    skipped = tl.maximum(first_position + 1 - WINDOW, 0) // KEYS if WINDOW else 0  # steps before the window
    steps = tl.cdiv(visible, KEYS) - skipped
    tl.store(piece + FIRST_TOKEN, first_token)
    tl.store(piece + TOKENS, tokens)
    tl.store(piece + FIRST_POSITION, first_position)
    tl.store(piece + TABLE_START, tl.load(table_starts + request))
    tl.store(piece + FIRST_KEY, (skipped + steps * part // parts) * KEYS)
    tl.store(piece + END_KEY, tl.minimum((skipped + steps * (part + 1) // parts) * KEYS, visible))
    tl.store(piece + PART, part)
    tl.store(piece + PARTS, parts)


def pieces_of(batch: Batch, tile: int, keys: int, window: int, shares: int) -> Pieces:
    """`tile` is a tile's tokens, and parts begin on multiples of `keys`.

    The number of rows depends on shapes alone, never on lengths, so a captured graph serves any contexts.
    """
    requests = len(batch.kv_lens)
    tiles = min(requests * triton.cdiv(batch.max_query_len, tile), len(batch.slots) // tile + requests)
    most_split = min(shares, tiles * MOST_PARTS.value)
    rows = batch.kv_lens.new_empty(tiles - 1 + most_split, FIELDS.value, dtype=torch.int32)
    by_request = batch.query_starts, batch.kv_lens, batch.table_starts
    _divide[(len(rows),)](rows, *by_request, requests, shares, tile, keys, window)
    return Pieces(rows, most_split)
