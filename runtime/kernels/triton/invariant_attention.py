"""Paged attention in which a query's result has the same bits in any batch, tile or split.

Keys are dealt out by position, SPAN at a time, to STRIPES stripes. Each stripe has an online softmax of its own, and
the stripes' results are merged one after another. A tile that is not split does all of that itself. One that is split
shares its stripes among its work items, and a second kernel merges them in the same way.

A step or a stripe whose keys a query cannot see leaves that query's sums exactly as they were. Multiplications and
additions are never fused, since the compiler could fuse them differently in each kernel.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.interface import Attention, AttentionRule, Batch
from runtime.kernels.triton.gpu import Gpu, await_inputs
from runtime.kernels.triton.paged_attention import (
    NO_PEAK,
    Launch,
    constants_of,
    empty_softmax,
    load_keys,
    load_queries,
    normalised,
    shares_for,
    visible_scores,
)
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

SPAN = 512
STRIPES = 16
_BITS_OF_ONE = tl.constexpr(0x3F800000)


@triton.jit
def _exact_sums(weights: tl.tensor) -> tl.tensor:
    """Sums rows of numbers from 0 to 1 as multiples of 2^-23, which gives the same bits in any order."""
    multiples = (weights + 1.0).to(tl.int32, bitcast=True) - _BITS_OF_ONE
    return tl.sum(multiples, 1).to(tl.float32) * 2.0**-23


@triton.jit
def _keys_before(position: tl.tensor, stripe: tl.tensor, SPAN: tl.constexpr, STRIPES: tl.constexpr) -> tl.tensor:
    """How many of a stripe's keys lie before a position."""
    in_last_turn = tl.minimum(tl.maximum(position % (SPAN * STRIPES) - stripe * SPAN, 0), SPAN)
    return position // (SPAN * STRIPES) * SPAN + in_last_turn


@triton.jit
def _merge(
    merged: tl.tensor, peak: tl.tensor, total: tl.tensor, values: tl.tensor, log_total: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Folds one stripe's result, [rows, dim], into those of the stripes before it."""
    new_peak = tl.maximum(peak, log_total)
    decay = tl.exp2(peak - new_peak)
    weight = tl.exp2(log_total - new_peak)
    return merged * decay[:, None] + values * weight[:, None], new_peak, total * decay + weight


@triton.jit
def _partial_rows(
    item: tl.tensor,
    turn: tl.tensor,
    kv_head: tl.tensor,
    KV_HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    STRIPES: tl.constexpr,
) -> tl.tensor:
    """The first row of `partials` for a split item's stripe number `turn`. Such an item has at most half of them."""
    return ((item * (STRIPES // 2) + turn) * KV_HEADS + kv_head) * ROWS


@triton.jit
def _invariant_attention(
    output: tl.tensor,  # [tokens, heads, head_dim]
    partials: tl.tensor,  # [split items, STRIPES / 2, kv_heads, ROWS, head_dim] float32
    log_totals: tl.tensor,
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
    SPAN: tl.constexpr,
    STRIPES: tl.constexpr,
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
    split = tl.load(item + SPLIT)
    splits = tl.load(item + SPLITS)
    if tokens == 0:
        return

    q, places, inside = load_queries(
        qkv, first_token, tokens, kv_head, QKV_STRIDE, KV_HEADS, GROUP, HEAD_DIM, PADDED_DIM, ROWS
    )
    rows = tl.arange(0, ROWS)
    positions = first_position + rows // GROUP
    head_keys = kv + kv_head * BLOCK_SIZE * HEAD_WIDTH
    merged = tl.zeros([ROWS, PADDED_DIM], tl.float32)
    merged_peak = tl.full([ROWS], NO_PEAK, tl.float32)
    merged_total = tl.zeros([ROWS], tl.float32)
    for stripe in tl.range(split, tl.minimum(tl.cdiv(end, SPAN), STRIPES), splits, disable_licm=True):
        out = tl.zeros([ROWS, PADDED_DIM], tl.float32)
        peak, total = empty_softmax(sinks, stripe == 0, kv_head, GROUP, ROWS)
        start_in_stripe = _keys_before(start, stripe, SPAN, STRIPES)
        end_in_stripe = _keys_before(end, stripe, SPAN, STRIPES)
        for in_stripe in range(start_in_stripe, end_in_stripe, KEYS):
            first = (in_stripe // SPAN * STRIPES + stripe) * SPAN + in_stripe % SPAN
            keys = tl.multiple_of(first, KEYS) + tl.arange(0, KEYS)
            k, v = load_keys(q, head_keys, table, block_stride, keys, end, KV_HEADS, BLOCK_SIZE, HEAD_DIM, HEAD_WIDTH)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            scores = visible_scores(scores, keys, positions, end, WINDOW, CAUSAL) * SCALE
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights = tl.exp2(scores - new_peak[:, None])
            decay = tl.exp2(peak - new_peak)
            total = total * decay + _exact_sums(weights)
            out = tl.dot(weights.to(q.dtype), v, out * decay[:, None], input_precision="ieee")
            peak = new_peak
        values, log_total = normalised(out, peak, total)
        if splits == 1:
            merged, merged_peak, merged_total = _merge(merged, merged_peak, merged_total, values, log_total)
        else:
            at = _partial_rows(tl.program_id(0) // KV_HEADS, stripe // splits, kv_head, KV_HEADS, ROWS, STRIPES) + rows
            tl.store(partials + at[:, None] * HEAD_DIM + tl.arange(0, PADDED_DIM)[None, :], values, mask=inside)
            tl.store(log_totals + at, log_total)
    if splits == 1:
        tl.store(output + places, normalised(merged, merged_peak, merged_total)[0], mask=inside)


@triton.jit
def _merge_stripes(
    output: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    items: tl.tensor,
    SPAN: tl.constexpr,
    STRIPES: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Merges the stripes of a tile that was split. The programs of its splits divide the rows among themselves."""
    await_inputs(PDL)
    item = items + tl.program_id(0) // KV_HEADS * FIELDS
    kv_head = tl.program_id(0) % KV_HEADS
    first_token = tl.load(item + FIRST_TOKEN)
    tokens = tl.load(item + TOKENS)
    stripes = tl.cdiv(tl.load(item + END_KEY), SPAN)
    own_split = tl.load(item + SPLIT)
    splits = tl.load(item + SPLITS)
    if splits <= 1:
        return
    first_item = tl.program_id(0) // KV_HEADS - own_split
    dims = tl.arange(0, PADDED_DIM)[None, :]
    for row in range(own_split + splits * tl.program_id(1), tokens * GROUP, splits * tl.num_programs(1)):
        merged = tl.zeros([1, PADDED_DIM], tl.float32)
        peak = tl.full([1], NO_PEAK, tl.float32)
        total = tl.zeros([1], tl.float32)
        for stripe in tl.static_range(STRIPES):
            at = _partial_rows(first_item + stripe % splits, stripe // splits, kv_head, KV_HEADS, ROWS, STRIPES) + row
            log_total = tl.load(log_totals + at + tl.arange(0, 1), mask=stripe < stripes, other=float("-inf"))
            values = tl.load(partials + at * HEAD_DIM + dims, mask=(stripe < stripes) & (dims < HEAD_DIM), other=0.0)
            merged, peak, total = _merge(merged, peak, total, values, log_total)
        head = ((first_token + row // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + row % GROUP
        tl.store(output + head * HEAD_DIM + dims, normalised(merged, peak, total)[0], mask=dims < HEAD_DIM)


def invariant_attention(
    batch: Batch, like_qkv: Tensor, like_kv: Tensor, rule: AttentionRule, gpu: Gpu, launch: Launch
) -> Attention:
    """Plans the batch's work items, and returns the function that each layer calls to attend."""
    _, _, kv_heads, block_size, head_width = like_kv.shape
    scale, window, causal, _, shares_kv = rule
    constants = constants_of(like_qkv, like_kv, shares_kv, gpu, launch)
    constants |= {"SPAN": SPAN, "STRIPES": STRIPES, "enable_fp_fusion": False}
    group, head_dim = constants["GROUP"], constants["HEAD_DIM"]
    tile = launch.rows // group
    shares = shares_for(kv_heads, gpu)
    items = plan_work_items(batch, tile, launch.keys, window, causal, shares, SPAN, STRIPES, striped=True)
    row_groups = min(16, triton.cdiv(min(launch.rows, batch.max_query_len * group), 2))

    def attend(qkv: Tensor, kv: Tensor, sinks: Tensor | None) -> Tensor:
        output = qkv.new_empty(len(qkv), kv_heads * group * head_dim)
        log_totals = qkv.new_empty(items.most_split, STRIPES // 2, kv_heads, launch.rows, dtype=torch.float32)
        partials = log_totals.new_empty(*log_totals.shape, head_dim)  # This is large, so no layer keeps it.
        shared = output, partials, log_totals, items.rows
        _invariant_attention[(len(items.rows) * kv_heads,)](
            *(*shared, qkv, kv, sinks, batch.block_ids, kv.stride(0)),
            QKV_STRIDE=qkv.shape[1],
            SCALE=math.log2(math.e) * scale,
            BLOCK_SIZE=block_size,
            HEAD_WIDTH=head_width,
            KEYS=launch.keys,
            WINDOW=window,
            CAUSAL=causal,
            num_warps=launch.warps,
            num_stages=launch.stages,
            maxnreg=255,
            **constants,
        )
        _merge_stripes[items.most_split * kv_heads, row_groups](*shared, num_warps=2, **constants)
        return output

    return attend
