"""The gated delta rule in its chunked form (Yang et al., 2024), for the middle of a long prefill.

A chunk is one cell of positions. With G the running sum of a chunk's log decays, D[t, s] = exp(G[t] - G[s]), and S the
state at its start:

    T = (I + strictly_lower(beta K K^T * D))^-1        U = T (beta V)        W = T (beta exp(G) K)
    V' = U - W S        O = exp(G) Q S + lower(Q K^T * D) V'        S = exp(G[-1]) S + (D[-1] K)^T V'

The first line needs no state, so `_prepare_chunks` computes it for all chunks at once. `_scan_chunks` then takes a step
for each chunk, not for each position. `_norm_chunks` applies the gated norm, which needs a whole head.

Mamba-2's chunked form is the same with V' = V, each key times its step, and the skip on the diagonal of the scores.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.interface import Batch, Cells, DeltaRule
from runtime.kernels.triton.delta_cells import CELL, EARLIER_TAPS, decay_and_strength, middle_of, paged, span_of
from runtime.kernels.triton.gpu import IS_INTERPRETED, Gpu, await_inputs

_REQUESTS_AT_ONCE = tl.constexpr(256)
_LOG2_CELL = tl.constexpr(CELL.value.bit_length() - 1)
# A program of the scan takes one warp's tile of a head, so the state never leaves its registers.
_VALUES_A_PROGRAM = 16
# A chunk's scratch has a [CELL, PADDED_DIM] tile for each of these. The scan leaves O in the place of U.
_U, _W, _DECAYED_Q, _DECAYED_K, _TILES = map(tl.constexpr, range(5))


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A dot whose operands are in the model's dtype, as attention's are."""
    OPERAND: tl.constexpr = tl.float32 if IS_INTERPRETED else DTYPE
    return tl.dot(a.to(OPERAND), b.to(OPERAND), input_precision="ieee")


@triton.jit
def _own_chunk(query_starts: tl.tensor, kv_lens: tl.tensor, requests: tl.tensor) -> tuple[tl.tensor, ...]:
    """Program i has the chunk that begins in rows [CELL i, CELL (i + 1)): its first row and position, if it exists."""
    last_row = (tl.program_id(0) + 1) * CELL - 1  # Every such chunk contains this row.
    request = tl.zeros([], tl.int32)
    for first in range(0, requests, _REQUESTS_AT_ONCE):
        others = first + tl.arange(0, _REQUESTS_AT_ONCE)
        end_rows = tl.load(query_starts + others + 1, mask=others < requests, other=2**31 - 1)
        request += tl.sum((end_rows <= last_row).to(tl.int32))
    first_row, start, end = span_of(query_starts, kv_lens, tl.minimum(request, requests - 1))
    middle_start, middle_end = middle_of(start, end)
    position = (start + last_row - first_row) // CELL * CELL
    exists = (position >= middle_start) & (position < middle_end)
    return (first_row + position - start).to(tl.int64), position, exists


@triton.jit
def _convolved(
    rows: tl.tensor,  # [CELL, 1] where each row of qkvz starts
    positions: tl.tensor,
    conv: tl.tensor,
    first_channel: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    BIASED: tl.constexpr,
) -> tl.tensor:
    """One head of q, k or v after the convolution and its SiLU: float32 [CELL, PADDED_DIM]."""
    dims = tl.arange(0, PADDED_DIM)[None, :]
    channels = first_channel + dims
    mixed = tl.zeros([CELL, PADDED_DIM], tl.float32)
    for tap in tl.static_range(EARLIER_TAPS + 1):
        back = EARLIER_TAPS - tap
        inputs = tl.load(rows - back * ROW_STRIDE + channels, mask=(positions >= back) & (dims < DIM), other=0.0)
        mixed += inputs.to(tl.float32) * tl.load(conv + tap * CHANNELS + channels, mask=dims < DIM, other=0.0)
    if BIASED:
        mixed += tl.load(conv + (EARLIER_TAPS + 1) * CHANNELS + channels, mask=dims < DIM, other=0.0)
    return mixed * tl.sigmoid(mixed)


@triton.jit
def _unit_rows(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1) + 1e-6)[:, None]


@triton.jit
def _inverse_of_identity_plus(lower: tl.tensor) -> tl.tensor:
    """Inverts I + `lower`, a strictly lower triangle. Each pass joins two diagonal blocks' inverses into one."""
    t, s = tl.arange(0, CELL)[:, None], tl.arange(0, CELL)[None, :]
    inverse = tl.where(t == s, 1.0, tl.where((t ^ s) == 1, -lower, 0.0))
    for level in tl.static_range(1, _LOG2_CELL):
        between_blocks = tl.where(((t ^ s) >> level) == 1, lower, 0.0)
        inverse -= _dot(_dot(inverse, between_blocks, tl.float32), inverse, tl.float32)
    return inverse


@triton.jit(do_not_specialize=["requests"])
def _prepare_chunks(
    tiles: tl.tensor,  # [chunks, VALUE_HEADS, _TILES, CELL, PADDED_DIM]
    scores: tl.tensor,  # [chunks, VALUE_HEADS, CELL, CELL]: lower(Q K^T * D)
    decays: tl.tensor,  # float32 [chunks, VALUE_HEADS]: exp(G[-1])
    qkvz: tl.tensor,
    ba: tl.tensor,
    conv: tl.tensor,
    decay_rates: tl.tensor,
    step_biases: tl.tensor,
    skips: tl.tensor,
    least_step: tl.tensor,
    most_step: tl.tensor,
    query_starts: tl.tensor,
    kv_lens: tl.tensor,
    requests: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    MAMBA: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one value head of one chunk, and stores all that the scan needs of it."""
    await_inputs(PDL)
    first_row, position, exists = _own_chunk(query_starts, kv_lens, requests)
    if not exists:
        return
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + VALUE_HEADS * VALUE_DIM
    ROW_STRIDE: tl.constexpr = CHANNELS + VALUE_HEADS * VALUE_DIM
    DTYPE: tl.constexpr = tiles.dtype.element_ty
    head = tl.program_id(1)
    key_channel = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM
    steps = tl.arange(0, CELL)
    rows, positions = qkvz + (first_row + steps[:, None]) * ROW_STRIDE, position + steps[:, None]
    value_channel = 2 * KEYS + head * VALUE_DIM
    k = _convolved(rows, positions, conv, KEYS + key_channel, KEY_DIM, PADDED_DIM, CHANNELS, ROW_STRIDE, MAMBA)
    v = _convolved(rows, positions, conv, value_channel, VALUE_DIM, PADDED_DIM, CHANNELS, ROW_STRIDE, MAMBA)
    GATES: tl.constexpr = 1 if MAMBA else 2
    b_at = ba + (first_row + steps) * GATES * VALUE_HEADS + head
    b = tl.load(b_at).to(tl.float32)
    a = tl.load(b_at + (GATES - 1) * VALUE_HEADS).to(tl.float32) + tl.load(step_biases + head)
    g, beta = decay_and_strength(b, a, tl.load(decay_rates + head), least_step, most_step, MAMBA)
    k = k * beta[:, None] if MAMBA else _unit_rows(k)

    # A masked NaN would still spoil the earlier positions of a matmul. So it becomes 0, and returns through the decays.
    zero_or_nan = tl.sum(k * 0.0 + v * 0.0, 1) + beta * 0.0 + g * 0.0
    is_finite = zero_or_nan == 0
    k, v = tl.where(is_finite[:, None], k, 0.0), tl.where(is_finite[:, None], v, 0.0)
    beta, g = tl.where(is_finite, beta, 0.0), tl.where(is_finite, g, 0.0)
    since_start, whole_chunk = tl.cumsum(g), tl.sum(g)  # G and G[-1]
    is_causal = steps[:, None] >= steps[None, :]
    decay_between = tl.exp(tl.where(is_causal, since_start[:, None] - since_start[None, :], float("-inf")))

    chunk_head = tl.program_id(0).to(tl.int64) * VALUE_HEADS + head
    TILE: tl.constexpr = CELL * PADDED_DIM
    at = tiles + chunk_head * _TILES * TILE + steps[:, None] * PADDED_DIM + tl.arange(0, PADDED_DIM)[None, :]
    if MAMBA:
        tl.store(at + _U * TILE, v)
    else:
        is_earlier = steps[:, None] > steps[None, :]
        lower = tl.where(is_earlier, beta[:, None] * _dot(k, tl.trans(k), DTYPE) * decay_between, 0.0)
        solved = _inverse_of_identity_plus(lower) * beta[None, :]  # T beta
        tl.store(at + _U * TILE, _dot(solved, v, DTYPE))
        tl.store(at + _W * TILE, _dot(solved * tl.exp(since_start)[None, :], k, DTYPE))
    tl.store(at + _DECAYED_K * TILE, k * tl.exp(whole_chunk - since_start)[:, None])
    q = _convolved(rows, positions, conv, key_channel, KEY_DIM, PADDED_DIM, CHANNELS, ROW_STRIDE, MAMBA)
    if not MAMBA:
        q = _unit_rows(q) * KEY_DIM**-0.5
    tl.store(at + _DECAYED_Q * TILE, q * tl.exp(since_start + tl.cumsum(zero_or_nan))[:, None])
    own_scores = _dot(q, tl.trans(k), DTYPE) * decay_between
    if MAMBA:
        own_scores += tl.where(steps[:, None] == steps[None, :], tl.load(skips + head), 0.0)
    tl.store(scores + (chunk_head * CELL + steps[:, None]) * CELL + steps[None, :], own_scores)
    tl.store(decays + chunk_head, tl.exp(whole_chunk + tl.sum(zero_or_nan)))


@triton.jit(do_not_specialize=["first_head"])
def _scan_chunks(
    tiles: tl.tensor,
    scores: tl.tensor,
    decays: tl.tensor,
    states: tl.tensor,
    query_starts: tl.tensor,
    kv_lens: tl.tensor,
    table_starts: tl.tensor,
    block_ids: tl.tensor,
    first_head: tl.tensor,  # this layer's first value head, among those of all the layers that share the cells
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    MAMBA: tl.constexpr,
    BLOCK_V: tl.constexpr,
    HEAD_STATE: tl.constexpr,
    CELL_BLOCKS: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    STATE_BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes BLOCK_V values of one head. Tiles are transposed, so the state is each dot's left operand."""
    await_inputs(PDL)
    request, head = tl.program_id(0), tl.program_id(1)
    first_row, start, end = span_of(query_starts, kv_lens, request)
    middle_start, middle_end = middle_of(start, end)
    if middle_start == middle_end:
        return
    DTYPE: tl.constexpr = tiles.dtype.element_ty
    TILE: tl.constexpr = CELL * PADDED_DIM
    values = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)[:, None]
    keys = tl.arange(0, PADDED_DIM)
    steps = tl.arange(0, CELL)
    cells = block_ids + tl.load(table_starts + request) - 2 * CELL_BLOCKS
    state_at = (first_head + head) * HEAD_STATE + keys[None, :] * VALUE_DIM + values
    inside = (keys[None, :] < KEY_DIM) & (values < VALUE_DIM)
    stored = paged(states, cells + middle_start // CELL % 2 * CELL_BLOCKS, state_at, inside, STATE_STRIDE, STATE_BLOCK)
    state = tl.load(stored, mask=inside & (middle_start > 0), other=0.0)

    first_chunk = (first_row + middle_start - start) // CELL
    for chunk in range(first_chunk, first_chunk + (middle_end - middle_start) // CELL):
        chunk_head = tl.cast(chunk, tl.int64) * VALUE_HEADS + head
        own_tiles = tiles + chunk_head * _TILES * TILE
        by_key = own_tiles + steps[None, :] * PADDED_DIM + keys[:, None]
        by_value = own_tiles + _U * TILE + steps[None, :] * PADDED_DIM + values
        corrections = tl.load(by_value).to(tl.float32)  # U, which becomes V'
        if not MAMBA:
            corrections -= _dot(state, tl.load(by_key + _W * TILE), DTYPE)
        own_scores = tl.load(scores + (chunk_head * CELL + steps[None, :]) * CELL + steps[:, None])
        outputs = _dot(state, tl.load(by_key + _DECAYED_Q * TILE), DTYPE) + _dot(corrections, own_scores, DTYPE)
        decayed_keys = tl.load(own_tiles + _DECAYED_K * TILE + steps[:, None] * PADDED_DIM + keys[None, :])
        state = state * tl.load(decays + chunk_head) + _dot(corrections, decayed_keys, DTYPE)
        tl.store(by_value, outputs)

    tl.debug_barrier()  # Every warp must have read the first state, whose blocks the last state may take over.
    stored = paged(states, cells + middle_end // CELL % 2 * CELL_BLOCKS, state_at, inside, STATE_STRIDE, STATE_BLOCK)
    tl.store(stored, state, mask=inside)


@triton.jit(do_not_specialize=["requests"])
def _norm_chunks(
    out: tl.tensor,
    tiles: tl.tensor,
    qkvz: tl.tensor,
    gains: tl.tensor,
    eps: tl.tensor,
    query_starts: tl.tensor,
    kv_lens: tl.tensor,
    requests: tl.tensor,
    ROW_STRIDE: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    MAMBA: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one value head of one chunk: it norms O, except in Mamba-2, and gates it by silu(z)."""
    await_inputs(PDL)
    first_row, _, exists = _own_chunk(query_starts, kv_lens, requests)
    if not exists:
        return
    head = tl.program_id(1)
    steps, dims = tl.arange(0, CELL)[:, None], tl.arange(0, PADDED_DIM)[None, :]
    chunk_head = tl.program_id(0).to(tl.int64) * VALUE_HEADS + head
    inside = dims < VALUE_DIM
    at = tiles + ((chunk_head * _TILES + _U) * CELL + steps) * PADDED_DIM + dims
    y = tl.load(at, mask=inside, other=0.0).to(tl.float32)
    if not MAMBA:
        y *= tl.rsqrt(tl.sum(y * y, 1) / VALUE_DIM + eps)[:, None] * tl.load(gains + dims, mask=inside)
    rows = first_row + steps
    z = tl.load(qkvz + (rows + 1) * ROW_STRIDE - (VALUE_HEADS - head) * VALUE_DIM + dims, mask=inside).to(tl.float32)
    tl.store(out + (rows * VALUE_HEADS + head) * VALUE_DIM + dims, y * z * tl.sigmoid(z), mask=inside)


def run_middles(out: Tensor, qkvz: Tensor, ba: Tensor, rule: DeltaRule, cells: Cells, batch: Batch, gpu: Gpu) -> None:
    """Writes each middle's rows of `out`, and takes its matrix from the cell at its start to that at its end."""
    shape = rule.shape
    heads = shape.value_heads
    chunks = len(qkvz) // CELL.value
    padded_dim = max(16, triton.next_power_of_2(max(shape.key_dim, shape.value_dim)))
    tiles = qkvz.new_empty(chunks, heads, _TILES.value, CELL.value, padded_dim)
    scores = qkvz.new_empty(chunks, heads, CELL.value, CELL.value)
    decays = qkvz.new_empty(chunks, heads, dtype=torch.float32)
    states = cells.blocks.view(torch.float32)
    spans = batch.query_starts, batch.kv_lens
    requests = len(batch.kv_lens)
    sizes = {"VALUE_HEADS": heads, "VALUE_DIM": shape.value_dim, "PADDED_DIM": padded_dim, "MAMBA": shape.is_mamba}
    sizes |= gpu.pdl_arguments
    _prepare_chunks[chunks, heads](
        *(tiles, scores, decays, qkvz, ba, rule.conv, rule.decay_rates, rule.step_biases, rule.gains),
        *(*rule.step_limits, *spans, requests),
        KEY_HEADS=shape.key_heads,
        KEY_DIM=shape.key_dim,
        num_warps=8,
        maxnreg=255,
        **sizes,
    )
    _scan_chunks[requests, heads, triton.cdiv(shape.value_dim, _VALUES_A_PROGRAM)](
        *(tiles, scores, decays, states, *spans, batch.table_starts, batch.block_ids, cells.layer * heads),
        KEY_DIM=shape.key_dim,
        BLOCK_V=_VALUES_A_PROGRAM,
        HEAD_STATE=shape.head_state,
        CELL_BLOCKS=cells.state_blocks + cells.log_blocks,
        STATE_STRIDE=states.stride(0),
        STATE_BLOCK=states.shape[1],
        num_warps=1 if qkvz.itemsize == 2 else 8,  # Dots of float32 do not run on tensor cores.
        num_stages=3,
        maxnreg=255,
        **sizes,
    )
    _norm_chunks[chunks, heads](out, tiles, qkvz, rule.gains, rule.eps, *spans, requests, qkvz.shape[1], **sizes)
