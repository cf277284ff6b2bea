"""Ragged paged attention: one kernel for any mix of prefill, decode and verification.

A program takes one split-KV work item (see `split_kv.py`) for all the heads that share a KV head, so each key is read
once for the whole group. A second kernel merges the results of the tiles whose keys were split.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.interface import Attention, AttentionRule, Batch, query_heads
from runtime.kernels.quantised import head_dim_of
from runtime.kernels.triton.cached import load_heads
from runtime.kernels.triton.gpu import IS_INTERPRETED, Gpu, await_inputs
from runtime.kernels.triton.split_kv import (
    END_KEY,
    FIELDS,
    FIRST_KEY,
    FIRST_POSITION,
    FIRST_TOKEN,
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

    def __str__(self) -> str:
        return f"{self.rows}×{self.keys} w{self.warps} s{self.stages}"


NO_PEAK = tl.constexpr(-1e30)  # This is finite, so that a row that sees no key stays free of NaN.
_ITEMS_PER_SM = 2  # The batch's keys are shared out among this many work items for each SM.
_LEAST_SHARE = 128  # the fewest keys that are worth a split
_MOST_SPLITS = tl.constexpr(32)
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def load_queries(
    qkv: tl.tensor,
    first_token: tl.tensor,
    tokens: tl.tensor,
    kv_head: tl.tensor,
    QKV_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's queries, their places in the output, and which of those exist: each [ROWS, PADDED_DIM]."""
    rows = tl.arange(0, ROWS)[:, None]
    dims = tl.arange(0, PADDED_DIM)[None, :]
    token = (first_token + rows // GROUP).to(tl.int64)
    head = kv_head * GROUP + rows % GROUP
    inside = (rows < tokens * GROUP) & (dims < HEAD_DIM)
    q = tl.load(qkv + token * QKV_STRIDE + head * HEAD_DIM + dims, mask=inside, other=0.0)
    if IS_INTERPRETED and q.dtype == tl.bfloat16:
        q = q.to(tl.float32)
    return q, (token * GROUP * KV_HEADS + head) * HEAD_DIM + dims, inside


@triton.jit
def empty_softmax(
    sinks: tl.tensor, is_first: tl.tensor, kv_head: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rows' peaks and totals before any key. A head's sink, if there are any, counts with its first keys."""
    peak = tl.full([ROWS], NO_PEAK, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    if sinks is not None:
        peak = tl.where(is_first, tl.load(sinks + kv_head * GROUP + tl.arange(0, ROWS) % GROUP) * _LOG2_E, peak)
        total = tl.where(is_first, 1.0, total)
    return peak, total


@triton.jit
def load_keys(
    q: tl.tensor,
    head_keys: tl.tensor,
    table: tl.tensor,
    block_stride: tl.tensor,
    keys: tl.tensor,
    end: tl.tensor,  # None if all the keys exist
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The keys and the values at some positions, with the queries' width and dtype."""
    if end is None:
        blocks = tl.load(table + keys // BLOCK_SIZE)
        present = tl.full([1, 1], True, tl.int1)
    else:
        blocks = tl.load(table + keys // BLOCK_SIZE, mask=keys < end, other=0)
        present = (keys < end)[:, None]
    at = head_keys + (blocks.to(tl.int64) * block_stride + keys % BLOCK_SIZE * HEAD_WIDTH)[:, None]
    k = load_heads(at, present, HEAD_DIM, q.shape[1]).to(q.dtype)
    v = load_heads(at + KV_HEADS * BLOCK_SIZE * HEAD_WIDTH, present, HEAD_DIM, q.shape[1]).to(q.dtype)
    return k, v


@triton.jit
def visible_scores(
    scores: tl.tensor, keys: tl.tensor, positions: tl.tensor, end: tl.tensor, WINDOW: tl.constexpr, CAUSAL: tl.constexpr
) -> tl.tensor:
    visible = keys[None, :] <= positions[:, None] if CAUSAL else keys[None, :] < end
    if WINDOW:
        visible = visible & (keys[None, :] > positions[:, None] - WINDOW)
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def normalised(out: tl.tensor, peak: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The online softmax's result, and each row's log-sum-exp in base 2."""
    saw_no_key = total == 0  # This is false for a NaN, which must reach the logits.
    total = tl.where(saw_no_key, 1.0, total)
    return out * (1.0 / total)[:, None], tl.where(saw_no_key, float("-inf"), peak + tl.log2(total))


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
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    CAUSAL: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Folds keys [start, end) into the online softmax. Unless MASKED, they are whole tiles that every row sees."""
    for first in range(start, end, KEYS):
        keys = tl.multiple_of(first, KEYS) + tl.arange(0, KEYS)
        k, v = load_keys(
            q, head_keys, table, block_stride, keys, end if MASKED else None, KV_HEADS, BLOCK_SIZE, HEAD_DIM, HEAD_WIDTH
        )
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if MASKED:
            scores = visible_scores(scores, keys, positions, end, WINDOW, CAUSAL)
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
    sinks: tl.tensor,
    block_ids: tl.tensor,
    block_stride: tl.tensor,
    QKV_STRIDE: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    CAUSAL: tl.constexpr,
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

    q, places, inside = load_queries(
        qkv, first_token, tokens, kv_head, QKV_STRIDE, KV_HEADS, GROUP, HEAD_DIM, PADDED_DIM, ROWS
    )
    rows = tl.arange(0, ROWS)
    out = tl.zeros([ROWS, PADDED_DIM], tl.float32)
    peak, total = empty_softmax(sinks, tl.load(item + SPLIT) == 0, kv_head, GROUP, ROWS)
    positions = first_position + rows // GROUP
    head_keys = kv + kv_head * BLOCK_SIZE * HEAD_WIDTH
    # Only keys from `diagonal` on are hidden from some row. A narrow tile has time to mask them all, and a window must.
    diagonal = start
    if ROWS >= 64 and not WINDOW:
        diagonal = tl.maximum(start, tl.minimum(end, first_position + 1) // KEYS * KEYS)
        out, peak, total = _attend(
            out, peak, total, q, positions, head_keys, table, block_stride, start, diagonal,
            SCALE, KV_HEADS, BLOCK_SIZE, HEAD_DIM, HEAD_WIDTH, KEYS, WINDOW, CAUSAL, False,
        )  # fmt: skip
    out, peak, total = _attend(
        out, peak, total, q, positions, head_keys, table, block_stride, diagonal, end,
        SCALE, KV_HEADS, BLOCK_SIZE, HEAD_DIM, HEAD_WIDTH, KEYS, WINDOW, CAUSAL, True,
    )  # fmt: skip

    out, log_total = normalised(out, peak, total)
    if splits == 1:
        tl.store(output + places, out, mask=inside)
    else:
        at = tl.program_id(0) * ROWS + rows
        tl.store(partials + at[:, None] * HEAD_DIM + tl.arange(0, PADDED_DIM)[None, :], out, mask=inside)
        tl.store(log_totals + at, log_total)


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
    split = tl.arange(0, _MOST_SPLITS)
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


def constants_of(like_qkv: Tensor, like_kv: Tensor, shares_kv: bool, gpu: Gpu, launch: Launch) -> dict[str, Any]:
    """The arguments that an attention kernel shares with its merge."""
    kv_heads = like_kv.shape[2]
    head_dim = head_dim_of(like_kv)
    return {
        "KV_HEADS": kv_heads,
        "GROUP": query_heads(like_qkv, like_kv, shares_kv) // kv_heads,
        "HEAD_DIM": head_dim,
        "PADDED_DIM": max(16, triton.next_power_of_2(head_dim)),
        "ROWS": launch.rows,
        **gpu.pdl_arguments,
    }


def shares_for(kv_heads: int, gpu: Gpu) -> int:
    """The number of work items that fills the GPU."""
    return max(2, _ITEMS_PER_SM * gpu.sms // kv_heads)


def paged_attention(
    batch: Batch, like_qkv: Tensor, like_kv: Tensor, rule: AttentionRule, gpu: Gpu, launch: Launch
) -> Attention:
    """Plans the batch's work items, and returns the function that each layer calls to attend."""
    _, _, kv_heads, block_size, head_width = like_kv.shape
    scale, window, causal, _, shares_kv = rule
    constants = constants_of(like_qkv, like_kv, shares_kv, gpu, launch)
    group, head_dim = constants["GROUP"], constants["HEAD_DIM"]
    tile = launch.rows // group
    shares = shares_for(kv_heads, gpu)
    items = plan_work_items(
        batch, tile, launch.keys, window, causal, shares, _LEAST_SHARE, _MOST_SPLITS.value, striped=False
    )
    log_totals = like_kv.new_empty(items.most_split, kv_heads, launch.rows, dtype=torch.float32)
    partials = log_totals.new_empty(*log_totals.shape, head_dim)
    row_groups = min(16, triton.cdiv(min(launch.rows, batch.max_query_len * group), 4))

    def attend(qkv: Tensor, kv: Tensor, sinks: Tensor | None) -> Tensor:
        output = qkv.new_empty(len(qkv), kv_heads * group * head_dim)
        shared = output, partials, log_totals, items.rows
        _paged_attention[(len(items.rows) * kv_heads,)](
            *shared,
            qkv,
            kv,
            sinks,
            batch.block_ids,
            kv.stride(0),
            QKV_STRIDE=qkv.shape[1],
            SCALE=math.log2(math.e) * scale,
            BLOCK_SIZE=block_size,
            HEAD_WIDTH=head_width,
            KEYS=launch.keys,
            WINDOW=window,
            CAUSAL=causal,
            num_warps=launch.warps,
            num_stages=launch.stages,
            maxnreg=255,  # Left to itself, ptxas may spill a few registers to fit one more program.
            **constants,
        )
        _merge_splits[items.most_split * kv_heads, row_groups](*shared, num_warps=2, **constants)
        return output

    return attend
