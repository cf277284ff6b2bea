"""Split-KV: divides a batch's attention into work items of similar size, on the device and once for all layers.

A tile is a run of one request's queries. A work item is a tile with one split, or range, of its keys. A share is the
batch's keys divided by the number of items that fills the GPU, and a request gets a split for each whole share of keys
that it has. So one long context beside many short ones is spread over the GPU, and a batch of equal contexts that fills
the GPU is not split at all.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.interface import Batch

_REQUESTS_AT_ONCE = tl.constexpr(256)
# A work item is a row of these int32 fields. An item with no tokens is padding.
FIRST_TOKEN, TOKENS, FIRST_POSITION, TABLE_START, FIRST_KEY, END_KEY, SPLIT, SPLITS = map(tl.constexpr, range(8))
FIELDS = tl.constexpr(8)


class WorkItems(NamedTuple):
    rows: Tensor  # [items, FIELDS]. The items of split tiles come first, each tile's side by side.
    most_split: int  # an upper bound on the items that belong to split tiles


@triton.jit
def _sizes(
    query_starts: tl.tensor,
    kv_lens: tl.tensor,
    request: tl.tensor,
    requests: tl.tensor,
    TILE: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Gives each request in `request` its number of tiles, and the most keys that one of those reads."""
    real = request < requests
    starts = tl.load(query_starts + request, mask=real, other=0)
    ends = tl.load(query_starts + request + 1, mask=real, other=0)
    keys = tl.load(kv_lens + request, mask=real, other=0)
    if WINDOW:
        keys = tl.minimum(keys, WINDOW + TILE)
    return tl.cdiv(ends - starts, TILE), keys


@triton.jit
def _splits(keys: tl.tensor, share: tl.tensor, MOST_SPLITS: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(keys // share, 1), MOST_SPLITS)


@triton.jit(do_not_specialize=["requests", "shares"])
def _plan_work_items(
    items: tl.tensor,
    query_starts: tl.tensor,
    kv_lens: tl.tensor,
    table_starts: tl.tensor,
    requests: tl.tensor,
    shares: tl.tensor,
    TILE: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    CAUSAL: tl.constexpr,
    LEAST_SHARE: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    STRIPED: tl.constexpr,
) -> None:
    """Each program writes one work item."""
    lanes = tl.arange(0, _REQUESTS_AT_ONCE)
    all_keys = tl.zeros([], tl.int64)
    for first in range(0, requests, _REQUESTS_AT_ONCE):
        tiles, keys = _sizes(query_starts, kv_lens, first + lanes, requests, TILE, WINDOW)
        all_keys += tl.sum(tiles.to(tl.int64) * keys)
    share = tl.minimum(tl.maximum(tl.cdiv(all_keys, shares), LEAST_SHARE), 2**30).to(tl.int32)

    split_items = tl.zeros([], tl.int32)
    for first in range(0, requests, _REQUESTS_AT_ONCE):
        tiles, keys = _sizes(query_starts, kv_lens, first + lanes, requests, TILE, WINDOW)
        split_counts = _splits(keys, share, MOST_SPLITS)
        split_items += tl.sum(tl.where(split_counts > 1, tiles * split_counts, 0))

    # This item is number `rank` among those of its kind, split or whole. The loop finds the request that has it.
    is_split = tl.program_id(0) < split_items
    rank = tl.program_id(0) - tl.where(is_split, 0, split_items)
    request = tl.zeros([], tl.int32)
    before = tl.zeros([], tl.int32)
    counted = tl.zeros([], tl.int32)
    for first in range(0, requests, _REQUESTS_AT_ONCE):
        tiles, keys = _sizes(query_starts, kv_lens, first + lanes, requests, TILE, WINDOW)
        split_counts = _splits(keys, share, MOST_SPLITS)
        counts = tl.where((split_counts > 1) == is_split, tiles * split_counts, 0)
        passed = counted + tl.cumsum(counts) <= rank
        request += tl.sum(passed.to(tl.int32))
        before += tl.sum(tl.where(passed, counts, 0))
        counted += tl.sum(counts)

    item = items + tl.program_id(0) * FIELDS
    if request >= requests:
        tl.store(item + tl.arange(0, FIELDS), 0)
        return
    own_tiles, own_keys = _sizes(query_starts, kv_lens, request, requests, TILE, WINDOW)
    splits = _splits(own_keys, share, MOST_SPLITS)
    tile = own_tiles - 1 - (rank - before) // splits  # A prompt's last tile sees most keys, so it starts first.
    split = (rank - before) % splits
    first_token = tl.load(query_starts + request) + tile * TILE
    remaining = tl.load(query_starts + request + 1) - first_token
    tokens = tl.minimum(remaining, TILE)
    first_position = tl.load(kv_lens + request) - remaining
    visible = first_position + (tokens if CAUSAL else remaining)
    skipped = tl.maximum(first_position + 1 - WINDOW, 0) // KEYS if WINDOW else 0  # steps before the window
    steps = tl.cdiv(visible, KEYS) - skipped
    tl.store(item + FIRST_TOKEN, first_token)
    tl.store(item + TOKENS, tokens)
    tl.store(item + FIRST_POSITION, first_position)
    tl.store(item + TABLE_START, tl.load(table_starts + request))
    if STRIPED:
        tl.store(item + FIRST_KEY, skipped * KEYS)
        tl.store(item + END_KEY, visible)
    else:
        tl.store(item + FIRST_KEY, (skipped + steps * split // splits) * KEYS)
        tl.store(item + END_KEY, tl.minimum((skipped + steps * (split + 1) // splits) * KEYS, visible))
    tl.store(item + SPLIT, split)
    tl.store(item + SPLITS, splits)


def plan_work_items(
    batch: Batch,
    tile: int,
    keys: int,
    window: int,
    causal: bool,
    shares: int,
    least_share: int,
    most_splits: int,
    striped: bool,
) -> WorkItems:
    """Plans a batch with tiles of `tile` tokens, and splits that begin on multiples of `keys`.

    If `striped`, each split has the whole range of its tile's keys, and finds its own stripes within that.
    The number of rows depends on shapes alone, never on lengths, so a captured graph serves any contexts.
    """
    requests = len(batch.kv_lens)
    tiles = min(requests * triton.cdiv(batch.max_query_len, tile), len(batch.slots) // tile + requests)
    most_split = min(shares, tiles * most_splits)
    rows = batch.kv_lens.new_empty(tiles - 1 + most_split, FIELDS.value, dtype=torch.int32)
    by_request = batch.query_starts, batch.kv_lens, batch.table_starts
    _plan_work_items[(len(rows),)](
        rows, *by_request, requests, shares, tile, keys, window, causal, least_share, most_splits, striped
    )
    return WorkItems(rows, most_split)
