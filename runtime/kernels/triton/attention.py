"""Ragged paged attention: one kernel for any mix of prefill, decode and verification.

A program takes a tile of one request's queries for every head that shares a KV head, so each key
is read once for the whole group. When there are too few programs to fill the GPU, each also takes
only one split of the keys, and a second kernel merges the splits.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.interface import Batch, query_heads

MAX_SPLITS = 64
_MIN_SPLIT_KEYS = tl.constexpr(128)


class Launch(NamedTuple):
    rows: int  # query tokens x group heads in a tile
    keys: int
    warps: int
    stages: int


class Gpu(NamedTuple):
    processors: int
    generation: int  # the compute capability's major number


# The smallest shape that holds a request's queries is used, or else the last. A table spares users the autotuner's
# start-up time. Triton divides the stages between the block table's loads and the keys' that depend on them, so it
# takes five for one tile to load while another is used. These fit sm_89's 99 KB of shared memory and sm_80's registers.
_HALF_PRECISION = (Launch(16, 64, 4, 5), Launch(32, 64, 4, 5), Launch(64, 32, 4, 5), Launch(128, 32, 8, 5))
_ON_HOPPER = (*_HALF_PRECISION[:2], Launch(64, 64, 4, 5), Launch(128, 64, 8, 5))
_LARGE_ELEMENTS = (Launch(16, 16, 8, 2),)  # float32, or heads wider than 128


def launch_for(rows: int, group: int, head_dim: int, dtype: torch.dtype, gpu: Gpu) -> Launch:
    table: tuple[Launch, ...] = _ON_HOPPER if gpu.generation == 9 else _HALF_PRECISION
    if dtype == torch.float32 or head_dim > 128:
        table = _LARGE_ELEMENTS
    launch = next((launch for launch in table if launch.rows >= rows), table[-1])
    return launch._replace(rows=max(launch.rows, triton.next_power_of_2(group)))


@triton.jit
def _find_request(query_starts: tl.tensor, requests: tl.tensor, tile: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    """Request r owns the tiles from query_starts[r] // TOKENS + r on. One wide load beats a binary search."""
    begun = tl.zeros([256], tl.int32)
    for first in range(0, requests, 256):
        index = first + tl.arange(0, 256)
        starts = tl.load(query_starts + index, mask=index < requests, other=0)
        begun += ((index < requests) & (starts // TOKENS + index <= tile)).to(tl.int32)
    return tl.sum(begun) - 1


@triton.jit
def _attend(
    out: tl.tensor,  # [rows, dim] unnormalised
    peak: tl.tensor,  # [rows] largest score so far, in log2 units
    total: tl.tensor,  # [rows] sum of 2^(score - peak)
    q: tl.tensor,
    positions: tl.tensor,
    head_keys: tl.tensor,
    table: tl.tensor,
    block_stride: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    SCALE: tl.constexpr,
    KEY_TO_VALUE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Folds keys [start, end) into the online softmax. Unless CAUSAL, they are whole tiles that every row sees."""
    dims = tl.arange(0, q.shape[1])[None, :]
    for first in range(start, end, KEYS):
        keys = first + tl.arange(0, KEYS)
        if CAUSAL:
            blocks = tl.load(table + keys // BLOCK_SIZE, mask=keys < end, other=0)
            present = (keys < end)[:, None] & (dims < HEAD_DIM)
        else:
            blocks = tl.load(table + keys // BLOCK_SIZE)
            present = dims < HEAD_DIM
        at = head_keys + (blocks.to(tl.int64) * block_stride + keys % BLOCK_SIZE * HEAD_DIM)[:, None] + dims
        k = tl.load(at, mask=present, other=0.0).to(q.dtype)
        v = tl.load(at + KEY_TO_VALUE, mask=present, other=0.0).to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * SCALE
        if CAUSAL:
            scores = tl.where(keys[None, :] <= positions[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        out = tl.dot(weights.to(q.dtype), v, out * decay[:, None], input_precision="ieee")
        peak = new_peak
    return out, peak, total


@triton.jit(do_not_specialize=["requests"])
def _paged_attention(
    output: tl.tensor,  # [tokens, heads, head_dim]
    partials: tl.tensor,  # [tokens, heads, splits, head_dim] float32, if there are several splits
    log_totals: tl.tensor,  # [tokens, heads, splits]
    qkv: tl.tensor,
    kv: tl.tensor,
    query_starts: tl.tensor,
    kv_lens: tl.tensor,
    table_starts: tl.tensor,
    block_ids: tl.tensor,
    block_stride: tl.tensor,
    requests: tl.tensor,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    UPCAST: tl.constexpr,
) -> None:
    TOKENS: tl.constexpr = ROWS // GROUP
    tiles = tl.num_programs(0) // KV_HEADS
    tile = tiles - 1 - tl.program_id(0) // KV_HEADS  # a prompt's last tile sees the most keys, so it starts first
    kv_head = tl.program_id(0) % KV_HEADS
    split, splits = tl.program_id(1), tl.num_programs(1)
    if tiles == requests:
        request = tile
        skipped = tile * 0
    else:
        request = _find_request(query_starts, requests, tile, TOKENS)
        skipped = (tile - request - tl.load(query_starts + request) // TOKENS) * TOKENS
    first_token = tl.load(query_starts + request) + skipped
    remaining = tl.load(query_starts + request + 1) - first_token
    if remaining <= 0:
        return
    first_position = tl.load(kv_lens + request) - remaining
    tokens = tl.minimum(remaining, TOKENS)

    rows, dims = tl.arange(0, ROWS), tl.arange(0, PADDED_DIM)[None, :]
    token = (first_token + rows // GROUP).to(tl.int64)
    head = kv_head * GROUP + rows % GROUP
    live = rows < tokens * GROUP
    inside = live[:, None] & (dims < HEAD_DIM)
    q = tl.load(qkv + ((token * (GROUP + 2) * KV_HEADS + head) * HEAD_DIM)[:, None] + dims, mask=inside, other=0.0)
    if UPCAST:
        q = q.to(tl.float32)

    # Splits begin on tile boundaries. Only keys from `diagonal` on are hidden from some row.
    visible = first_position + tokens
    share = tl.cdiv(tl.maximum(tl.cdiv(visible, splits), _MIN_SPLIT_KEYS), KEYS) * KEYS
    start = split * share
    end = tl.minimum(start + share, visible)
    diagonal = tl.maximum(start, tl.minimum(end, first_position + 1) // KEYS * KEYS)

    out = tl.zeros([ROWS, PADDED_DIM], tl.float32)
    peak = tl.full([ROWS], -1e30, tl.float32)  # finite, so that a row that sees no key stays free of NaN
    total = tl.zeros([ROWS], tl.float32)
    positions = first_position + rows // GROUP
    head_keys = kv + kv_head * BLOCK_SIZE * HEAD_DIM
    table = block_ids + tl.load(table_starts + request)
    KEY_TO_VALUE: tl.constexpr = KV_HEADS * BLOCK_SIZE * HEAD_DIM
    out, peak, total = _attend(
        out, peak, total, q, positions, head_keys, table, block_stride, start, diagonal,
        SCALE, KEY_TO_VALUE, BLOCK_SIZE, HEAD_DIM, KEYS, False,
    )  # fmt: skip
    out, peak, total = _attend(
        out, peak, total, q, positions, head_keys, table, block_stride, diagonal, end,
        SCALE, KEY_TO_VALUE, BLOCK_SIZE, HEAD_DIM, KEYS, True,
    )  # fmt: skip

    saw_keys = total > 0
    total = tl.where(saw_keys, total, 1.0)
    out = out * (1.0 / total)[:, None]
    at = (token * GROUP * KV_HEADS + head) * splits + split
    if splits == 1:
        tl.store(output + at[:, None] * HEAD_DIM + dims, out, mask=inside)
    else:
        tl.store(partials + at[:, None] * HEAD_DIM + dims, out, mask=inside & saw_keys[:, None])
        tl.store(log_totals + at, tl.where(saw_keys, peak + tl.log2(total), float("-inf")), mask=live)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    output: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    splits: tl.tensor,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PADDED_SPLITS: tl.constexpr,
) -> None:
    head = tl.program_id(0).to(tl.int64)  # over tokens x heads
    split, dims = tl.arange(0, PADDED_SPLITS), tl.arange(0, PADDED_DIM)
    logs = tl.load(log_totals + head * splits + split, mask=split < splits, other=float("-inf"))
    used = (split < splits) & (logs > float("-inf"))
    weights = tl.exp2(logs - tl.max(logs))
    at = partials + (head * splits + split)[:, None] * HEAD_DIM + dims[None, :]
    parts = tl.load(at, mask=used[:, None] & (dims < HEAD_DIM)[None, :], other=0.0)
    merged = tl.sum(parts * weights[:, None], 0) / tl.sum(weights)
    tl.store(output + head * HEAD_DIM + dims, merged, mask=dims < HEAD_DIM)


def paged_attention(qkv: Tensor, kv: Tensor, batch: Batch, gpu: Gpu, launch: Launch | None = None) -> Tensor:
    """The grid depends on shapes alone, never on lengths, so a captured graph serves any contexts."""
    _, _, kv_heads, block_size, head_dim = kv.shape
    tokens, requests, heads = len(qkv), len(batch.kv_lens), query_heads(qkv, kv)
    group = heads // kv_heads
    launch = launch or launch_for(batch.max_query_len * group, group, head_dim, qkv.dtype, gpu)
    tile_tokens = launch.rows // group
    tiles = requests if batch.max_query_len <= tile_tokens else tokens // tile_tokens + requests
    splits = max(1, min(MAX_SPLITS, 2 * gpu.processors // (tiles * kv_heads)))
    padded_dim = max(16, triton.next_power_of_2(head_dim))

    output = qkv.new_empty(tokens, heads * head_dim)
    partial_rows = tokens * heads * splits if splits > 1 else 1
    partials = qkv.new_empty(partial_rows, head_dim, dtype=torch.float32)
    log_totals = qkv.new_empty(partial_rows, dtype=torch.float32)
    _paged_attention[tiles * kv_heads, splits](
        output,
        partials,
        log_totals,
        qkv,
        kv,
        batch.query_starts,
        batch.kv_lens,
        batch.table_starts,
        batch.block_ids,
        kv.stride(0),
        requests,
        SCALE=math.log2(math.e) / math.sqrt(head_dim),
        KV_HEADS=kv_heads,
        GROUP=group,
        BLOCK_SIZE=block_size,
        HEAD_DIM=head_dim,
        PADDED_DIM=padded_dim,
        ROWS=launch.rows,
        KEYS=launch.keys,
        UPCAST=triton.knobs.runtime.interpret and qkv.dtype == torch.bfloat16,  # the interpreter has no bfloat16 maths
        num_warps=launch.warps,
        num_stages=launch.stages,
        maxnreg=255,  # left to itself, ptxas may spill a few registers to fit one more program
    )
    if splits > 1:
        _merge_splits[(tokens * heads,)](output, partials, log_totals, splits, head_dim, padded_dim, MAX_SPLITS)
    return output
