"""Ragged paged attention: one kernel for any mix of prefill, decode and verification.

A program takes one split-KV work item (see `split_kv.py`) for all the heads that share a KV head, so each key is read
once for the whole group. A second kernel merges the results of the tiles whose keys were split.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.interface import Attention, Batch, query_heads
from runtime.kernels.quantised import head_dim_of
from runtime.kernels.triton.cached import load_heads
from runtime.kernels.triton.gpu import IS_INTERPRETED, Gpu, await_inputs
from runtime.kernels.triton.split_kv import (
    END_KEY,
    FIELDS,
    FIRST_KEY,
    FIRST_POSITION,
    FIRST_TOKEN,
    MOST_SPLITS,
    SPLIT,
    SPLITS,
    TABLE_START,
    TOKENS,
    plan_work_items,
)


class Launch(NamedTuple):
    rows: int  # query tokens x group heads in a tile
    keys: int
    warps: int
    stages: int


_ITEMS_PER_SM = 2  # The batch's keys are shared out among this many work items for each SM.

# The smallest shape that holds a request's queries is used, or else the last. A table spares users the autotuner's
# start-up time. Triton divides the stages between the block table's loads and the key loads that depend on them, so it
# takes five stages for one tile to load while another is used. These shapes fit sm_89's 99 KB of shared memory and
# sm_80's registers.
_HALF_PRECISION = (Launch(16, 64, 4, 5), Launch(32, 64, 4, 5), Launch(64, 32, 4, 5), Launch(128, 32, 8, 5))
_ON_HOPPER = (*_HALF_PRECISION[:2], Launch(64, 64, 4, 5), Launch(128, 64, 8, 5))
_WIDE_HEADS = (Launch(16, 32, 4, 5), Launch(32, 32, 8, 5))  # for heads of up to 256
_LARGE_ELEMENTS = (Launch(16, 16, 8, 2),)  # for float32, or heads that are wider still


def launch_for(rows: int, group: int, like_kv: Tensor, dtype: torch.dtype, gpu: Gpu) -> Launch:
    """Chooses a launch shape. `dtype` is the queries', which keys and values also have once in shared memory."""
    head_dim = head_dim_of(like_kv)
    table: tuple[Launch, ...] = _ON_HOPPER if gpu.generation == 9 else _HALF_PRECISION
    if dtype == torch.float32 or head_dim > 256:
        table = _LARGE_ELEMENTS
    elif head_dim > 128:
        table = _WIDE_HEADS
    elif gpu.has_tensor_memory:
        table = table[:2]
    elif like_kv.dtype == torch.int8 or gpu.generation == 12:
        # With int8 KV, the widest tile's two warp groups would race (triton#11047). On sm_120 that tile spills.
        table = table[:-1]
    launch = next((launch for launch in table if launch.rows >= rows), table[-1])
    launch = launch._replace(rows=max(launch.rows, triton.next_power_of_2(group)))
    return launch._replace(warps=2) if gpu.has_tensor_memory and launch.rows >= 64 else launch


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
    HEAD_WIDTH: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Folds keys [start, end) into the online softmax. Unless CAUSAL, they are whole tiles that every row sees."""
    for first in range(start, end, KEYS):
        keys = tl.multiple_of(first, KEYS) + tl.arange(0, KEYS)
        if CAUSAL:
            blocks = tl.load(table + keys // BLOCK_SIZE, mask=keys < end, other=0)
        else:
            blocks = tl.load(table + keys // BLOCK_SIZE)
        present = (keys < end)[:, None] if CAUSAL else tl.full([1, 1], True, tl.int1)
        at = head_keys + (blocks.to(tl.int64) * block_stride + keys % BLOCK_SIZE * HEAD_WIDTH)[:, None]
        k = load_heads(at, present, HEAD_DIM, q.shape[1]).to(q.dtype)
        v = load_heads(at + KEY_TO_VALUE, present, HEAD_DIM, q.shape[1]).to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if CAUSAL:
            visible = keys[None, :] <= positions[:, None]
            if WINDOW:
                visible &= keys[None, :] > positions[:, None] - WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(scores * SCALE - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        out = tl.dot(weights.to(q.dtype), v, out * decay[:, None], input_precision="ieee")
        peak = new_peak
    return out, peak, total


@triton.jit
def _paged_attention(
    output: tl.tensor,  # [tokens, heads, head_dim]
    partials: tl.tensor,  # [split items, kv_heads, ROWS, head_dim] float32
    log_totals: tl.tensor,  # [split items, kv_heads, ROWS]
    items: tl.tensor,
    qkv: tl.tensor,
    kv: tl.tensor,
    block_ids: tl.tensor,
    block_stride: tl.tensor,
    SCALE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    item = items + tl.program_id(0) // KV_HEADS * FIELDS
    kv_head = tl.program_id(0) % KV_HEADS
    first_token = tl.load(item + FIRST_TOKEN)
    tokens = tl.load(item + TOKENS)
    first_position = tl.load(item + FIRST_POSITION)
    table = block_ids + tl.load(item + TABLE_START)
    start = tl.load(item + FIRST_KEY)
    end = tl.load(item + END_KEY)
    splits = tl.load(item + SPLITS)
    if tokens == 0:
        return

    rows = tl.arange(0, ROWS)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    token = (first_token + rows // GROUP).to(tl.int64)
    head = kv_head * GROUP + rows % GROUP
    live = rows < tokens * GROUP
    inside = live[:, None] & (dims < HEAD_DIM)
    q = tl.load(qkv + ((token * (GROUP + 2) * KV_HEADS + head) * HEAD_DIM)[:, None] + dims, mask=inside, other=0.0)
    if IS_INTERPRETED and q.dtype == tl.bfloat16:
        q = q.to(tl.float32)

    out = tl.zeros([ROWS, PADDED_DIM], tl.float32)
    peak = tl.full([ROWS], -1e30, tl.float32)  # finite, so that a row that sees no key stays free of NaN
    total = tl.zeros([ROWS], tl.float32)
    positions = first_position + rows // GROUP
    head_keys = kv + kv_head * BLOCK_SIZE * HEAD_WIDTH
    KEY_TO_VALUE: tl.constexpr = KV_HEADS * BLOCK_SIZE * HEAD_WIDTH
    # Only keys from `diagonal` on are hidden from some row. A narrow tile has time to mask them all, and a window must.
    diagonal = start
    if ROWS >= 64 and not WINDOW:
        diagonal = tl.maximum(start, tl.minimum(end, first_position + 1) // KEYS * KEYS)
        out, peak, total = _attend(
            out, peak, total, q, positions, head_keys, table, block_stride, start, diagonal,
            SCALE, KEY_TO_VALUE, BLOCK_SIZE, HEAD_DIM, HEAD_WIDTH, KEYS, WINDOW, False,
        )  # fmt: skip
    out, peak, total = _attend(
        out, peak, total, q, positions, head_keys, table, block_stride, diagonal, end,
        SCALE, KEY_TO_VALUE, BLOCK_SIZE, HEAD_DIM, HEAD_WIDTH, KEYS, WINDOW, True,
    )  # fmt: skip

    saw_no_key = total == 0  # false for NaN, which must reach the logits
    total = tl.where(saw_no_key, 1.0, total)
    out = out * (1.0 / total)[:, None]
    if splits == 1:
        tl.store(output + ((token * GROUP * KV_HEADS + head) * HEAD_DIM)[:, None] + dims, out, mask=inside)
    else:
        at = tl.program_id(0) * ROWS + rows
        tl.store(partials + at[:, None] * HEAD_DIM + dims, out, mask=inside)
        tl.store(log_totals + at, tl.where(saw_no_key, float("-inf"), peak + tl.log2(total)), mask=live)


@triton.jit
def _merge_splits(
    output: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    items: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Merges a tile's splits by their log-sum-exp. The programs of those splits divide the rows among themselves."""
    await_inputs(PDL)
    item = items + tl.program_id(0) // KV_HEADS * FIELDS
    kv_head = tl.program_id(0) % KV_HEADS
    first_token = tl.load(item + FIRST_TOKEN)
    tokens = tl.load(item + TOKENS)
    own_split = tl.load(item + SPLIT)
    splits = tl.load(item + SPLITS)
    if splits <= 1:
        return
    split = tl.arange(0, MOST_SPLITS)
    dims = tl.arange(0, PADDED_DIM)
    first_rows = (tl.program_id(0) + (split - own_split) * KV_HEADS) * ROWS
    inside = (split < splits)[:, None] & (dims < HEAD_DIM)[None, :]
    for row in range(own_split + splits * tl.program_id(1), tokens * GROUP, splits * tl.num_programs(1)):
        logs = tl.load(log_totals + first_rows + row, mask=split < splits, other=float("-inf"))
        values = tl.load(partials + (first_rows + row)[:, None] * HEAD_DIM + dims[None, :], mask=inside, other=0.0)
        weights = tl.exp2(logs - tl.max(logs))
        merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
        head = ((first_token + row // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + row % GROUP
        tl.store(output + head * HEAD_DIM + dims, merged, mask=dims < HEAD_DIM)


def paged_attention(
    batch: Batch, like_qkv: Tensor, like_kv: Tensor, scale: float, window: int, gpu: Gpu, launch: Launch | None = None
) -> Attention:
    """Plans the batch's work items, and returns the function that each layer calls to attend."""
    heads = query_heads(like_qkv, like_kv)
    _, _, kv_heads, block_size, head_width = like_kv.shape
    head_dim = head_dim_of(like_kv)
    group = heads // kv_heads
    launch = launch or launch_for(batch.max_query_len * group, group, like_kv, like_qkv.dtype, gpu)
    shares = max(2, _ITEMS_PER_SM * gpu.sms // kv_heads)
    items = plan_work_items(batch, launch.rows // group, launch.keys, window, shares)
    log_totals = like_kv.new_empty(items.most_split, kv_heads, launch.rows, dtype=torch.float32)
    partials = log_totals.new_empty(*log_totals.shape, head_dim)
    row_groups = min(16, triton.cdiv(min(launch.rows, batch.max_query_len * group), 4))
    shape = {
        "KV_HEADS": kv_heads,
        "GROUP": group,
        "HEAD_DIM": head_dim,
        "PADDED_DIM": max(16, triton.next_power_of_2(head_dim)),
        "ROWS": launch.rows,
        **gpu.pdl_arguments,
    }

    def attend(qkv: Tensor, kv: Tensor) -> Tensor:
        output = qkv.new_empty(len(qkv), heads * head_dim)
        shared = output, partials, log_totals, items.rows
        _paged_attention[(len(items.rows) * kv_heads,)](
            *shared,
            qkv,
            kv,
            batch.block_ids,
            kv.stride(0),
            SCALE=math.log2(math.e) * scale,
            BLOCK_SIZE=block_size,
            HEAD_WIDTH=head_width,
            KEYS=launch.keys,
            WINDOW=window,
            num_warps=launch.warps,
            num_stages=launch.stages,
            maxnreg=255,  # Left to itself, ptxas may spill a few registers to fit one more program.
            **shape,
        )
        _merge_splits[items.most_split * kv_heads, row_groups](*shared, num_warps=2, **shape)
        return output

    return attend
