"""The gated delta rule and Mamba-2. A program takes one value head of one request through its positions in turn.

The head's state matrix stays in registers, and no two programs write the same memory, so one launch serves any mix of
requests. Of a long prefill this kernel takes only the two ends, and `delta_chunks.py` takes the middle.
"""

from functools import partial

import triton
import triton.language as tl
from torch import Tensor, float32

from runtime.kernels.cases import DELTA_QUERIES, DeltaCase
from runtime.kernels.interface import Batch, Cells, DeltaRule, Variant
from runtime.kernels.triton.delta_cells import CELL, EARLIER_TAPS, decay_and_strength, middle_of, paged, span_of
from runtime.kernels.triton.delta_chunks import run_middles
from runtime.kernels.triton.gpu import Gpu, await_inputs

_ELEMENTS_A_WARP = 2048  # the elements of the state matrix that one warp holds
# One launch takes one of these portions of a request's positions.
_ALL, _BEFORE_MIDDLE, _AFTER_MIDDLE = map(tl.constexpr, range(3))


@triton.jit
def _scaled_to_length(x: tl.tensor, length: tl.constexpr) -> tl.tensor:
    return x * (tl.rsqrt(tl.sum(x * x) + 1e-6) * length)


@triton.jit(do_not_specialize=["first_head", "portion"])
def _delta_rule(
    out: tl.tensor,
    qkvz: tl.tensor,  # [rows, ROW_STRIDE]: every head's q, then every k, v and z
    ba: tl.tensor,  # [rows, GATES * VALUE_HEADS]
    conv: tl.tensor,
    decay_rates: tl.tensor,
    step_biases: tl.tensor,
    gains: tl.tensor,
    states: tl.tensor,
    logs: tl.tensor,
    query_starts: tl.tensor,
    kv_lens: tl.tensor,
    table_starts: tl.tensor,
    block_ids: tl.tensor,
    first_head: tl.tensor,  # this layer's first value head, among those of all the layers that share the cells
    eps: tl.tensor,
    least_step: tl.tensor,
    most_step: tl.tensor,
    portion: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    MAMBA: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    RECORD: tl.constexpr,
    STATE_BLOCKS: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    STATE_BLOCK: tl.constexpr,
    LOG_BLOCKS: tl.constexpr,
    LOG_STRIDE: tl.constexpr,
    LOG_BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    request, head = tl.program_id(0), tl.program_id(1)
    first_row, start, end = span_of(query_starts, kv_lens, request)
    middle_start, middle_end = middle_of(start, end)
    if portion == _BEFORE_MIDDLE:
        end = middle_start
    if portion == _AFTER_MIDDLE:
        first_row += middle_end - start
        start = middle_end
    if start == end:
        return
    CELL_BLOCKS: tl.constexpr = STATE_BLOCKS + LOG_BLOCKS
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + VALUE_HEADS * VALUE_DIM
    ROW_STRIDE: tl.constexpr = CHANNELS + VALUE_HEADS * VALUE_DIM
    GATES: tl.constexpr = 1 if MAMBA else 2
    MATRIX: tl.constexpr = KEY_DIM * VALUE_DIM
    cells = block_ids + tl.load(table_starts + request) - 2 * CELL_BLOCKS  # The cells' ids precede the block table.
    cell_head = first_head + head
    state_at = cell_head * (MATRIX + 3 * RECORD)

    # A record is a tile of [dims, 4]: q, k, v and nothing. `tl.split` takes it apart within each thread.
    dims = tl.arange(0, PADDED_DIM)
    part = tl.arange(0, 4)[None, :]
    is_key, is_value = dims < KEY_DIM, dims < VALUE_DIM
    inside = tl.where(part < 2, is_key[:, None], is_value[:, None] & (part == 2))
    in_record = part * KEY_DIM + dims[:, None]
    own_start = tl.where(part < 2, head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM, head * VALUE_DIM)
    channel = part * KEYS + own_start + dims[:, None]
    in_matrix = dims[:, None] * VALUE_DIM + dims[None, :]
    matrix_inside = is_key[:, None] & is_value[None, :]
    rate = tl.load(decay_rates + head)
    step_bias = tl.load(step_biases + head)

    first_cell = start // CELL
    cell = cells + first_cell % 2 * CELL_BLOCKS
    at = state_at + MATRIX + in_record
    if portion == _AFTER_MIDDLE:  # The middle stored its matrix, but not the records that the convolution still needs.
        for slot in range(EARLIER_TAPS):
            earlier = tl.load(qkvz + (first_row - EARLIER_TAPS + slot).to(tl.int64) * ROW_STRIDE + channel, mask=inside)
            tl.store(paged(states, cell, at + slot * RECORD, inside, STATE_STRIDE, STATE_BLOCK), earlier, mask=inside)
        tl.debug_barrier()

    # The first cell's state is zero, and is never stored.
    is_stored = first_cell > 0
    addresses = paged(states, cell, state_at + in_matrix, matrix_inside, STATE_STRIDE, STATE_BLOCK)
    matrix = tl.load(addresses, mask=matrix_inside & is_stored, other=0.0)
    stored = inside & is_stored
    oldest = tl.load(paged(states, cell, at, inside, STATE_STRIDE, STATE_BLOCK), mask=stored, other=0.0)
    older = tl.load(paged(states, cell, at + RECORD, inside, STATE_STRIDE, STATE_BLOCK), mask=stored, other=0.0)
    old = tl.load(paged(states, cell, at + 2 * RECORD, inside, STATE_STRIDE, STATE_BLOCK), mask=stored, other=0.0)

    # Hoisting (LICM) is off, since addresses that were hoisted out of the loop would take the matrix's registers.
    for step in tl.range(end - first_cell * CELL, disable_licm=True):
        position = first_cell * CELL + step
        is_new = position >= start  # Earlier positions are replayed from the log, and give no output.
        row = (first_row + position - start).to(tl.int64)
        log = cells + position // CELL % 2 * CELL_BLOCKS + STATE_BLOCKS
        entry = position % CELL * (LOG_BLOCKS * LOG_BLOCK) // CELL + cell_head * RECORD
        logged = paged(logs, log, entry + in_record, inside, LOG_STRIDE, LOG_BLOCK)
        logged_b = paged(logs, log, entry + 2 * KEY_DIM + VALUE_DIM, True, LOG_STRIDE, LOG_BLOCK)
        logged_a = paged(logs, log, entry + 2 * KEY_DIM + VALUE_DIM + 1, True, LOG_STRIDE, LOG_BLOCK)
        own_row = qkvz + row * ROW_STRIDE
        b_at = ba + row * GATES * VALUE_HEADS + head
        if is_new:
            record = tl.load(own_row + channel, mask=inside, other=0.0)
            b, a = tl.load(b_at), tl.load(b_at + (GATES - 1) * VALUE_HEADS)
        else:
            record = tl.load(logged, mask=inside, other=0.0)
            b = tl.load(logged_b)
            a = tl.load(logged_a)
        if is_new & (position // CELL + 1 >= end // CELL):  # Only the last two cells are logged.
            tl.store(logged, record, mask=inside)
            tl.store(logged_b, b)
            tl.store(logged_a, a)

        newest, weights = record.to(tl.float32), conv + channel
        mixed = oldest * tl.load(weights, mask=inside, other=0.0)
        mixed += older * tl.load(weights + CHANNELS, mask=inside, other=0.0)
        mixed += old * tl.load(weights + 2 * CHANNELS, mask=inside, other=0.0)
        mixed += newest * tl.load(weights + 3 * CHANNELS, mask=inside, other=0.0)
        if MAMBA:
            mixed += tl.load(weights + 4 * CHANNELS, mask=inside, other=0.0)
        oldest, older, old = older, old, newest
        q_and_v, k_and_nothing = tl.split(tl.reshape(mixed * tl.sigmoid(mixed), (PADDED_DIM, 2, 2)))
        q, v = tl.split(q_and_v)
        k, _ = tl.split(k_and_nothing)
        log_decay, strength = decay_and_strength(
            b.to(tl.float32), a.to(tl.float32) + step_bias, rate, least_step, most_step, MAMBA
        )
        matrix *= tl.exp(log_decay)
        if not MAMBA:
            k = _scaled_to_length(k, 1.0)
            v -= tl.sum(k[:, None] * matrix, 0)
        matrix += k[:, None] * (strength * v)[None, :]

        if is_new:
            if MAMBA:
                output = tl.sum(q[:, None] * matrix, 0) + tl.load(gains + head) * v
            else:
                output = tl.sum(_scaled_to_length(q, KEY_DIM**-0.5)[:, None] * matrix, 0)
                output *= tl.rsqrt(tl.sum(output * output) / VALUE_DIM + eps) * tl.load(gains + dims, mask=is_value)
            z = tl.load(own_row + CHANNELS + head * VALUE_DIM + dims, mask=is_value).to(tl.float32)
            tl.store(out + (row * VALUE_HEADS + head) * VALUE_DIM + dims, output * z * tl.sigmoid(z), mask=is_value)
        if (position + 1) % CELL == 0:
            tl.debug_barrier()  # Every warp must have read the first cell, whose blocks the third takes over.
            next_cell = (position + 1) // CELL
            if next_cell + 1 >= end // CELL:
                cell = cells + next_cell % 2 * CELL_BLOCKS
                whole = paged(states, cell, state_at + in_matrix, matrix_inside, STATE_STRIDE, STATE_BLOCK)
                tl.store(whole, matrix, mask=matrix_inside)
                tl.store(paged(states, cell, at, inside, STATE_STRIDE, STATE_BLOCK), oldest, mask=inside)
                tl.store(paged(states, cell, at + RECORD, inside, STATE_STRIDE, STATE_BLOCK), older, mask=inside)
                tl.store(paged(states, cell, at + 2 * RECORD, inside, STATE_STRIDE, STATE_BLOCK), old, mask=inside)


def delta_rule(
    qkvz: Tensor, ba: Tensor, rule: DeltaRule, cells: Cells, batch: Batch, gpu: Gpu, in_chunks: bool
) -> Tensor:
    shape = rule.shape
    states = cells.blocks.view(float32)
    logs = cells.blocks.view(qkvz.dtype)
    out = qkvz.new_empty(len(qkvz), shape.value_heads * shape.value_dim)
    padded_dim = triton.next_power_of_2(max(shape.key_dim, shape.value_dim))
    run_portion = partial(
        _delta_rule[len(batch.kv_lens), shape.value_heads],
        *(out, qkvz, ba, rule.conv, rule.decay_rates, rule.step_biases, rule.gains, states, logs),
        *(batch.query_starts, batch.kv_lens, batch.table_starts, batch.block_ids),
        cells.layer * shape.value_heads,
        rule.eps,
        *rule.step_limits,
        KEY_HEADS=shape.key_heads,
        VALUE_HEADS=shape.value_heads,
        KEY_DIM=shape.key_dim,
        VALUE_DIM=shape.value_dim,
        MAMBA=shape.is_mamba,
        PADDED_DIM=padded_dim,
        RECORD=shape.record,
        STATE_BLOCKS=cells.state_blocks,
        STATE_STRIDE=states.stride(0),
        STATE_BLOCK=states.shape[1],
        LOG_BLOCKS=cells.log_blocks,
        LOG_STRIDE=logs.stride(0),
        LOG_BLOCK=logs.shape[1],
        num_warps=max(1, min(16, padded_dim**2 // _ELEMENTS_A_WARP)),
        **gpu.pdl_arguments,
    )
    if in_chunks:
        run_portion(_BEFORE_MIDDLE.value)
        run_middles(out, qkvz, ba, rule, cells, batch, gpu)
        run_portion(_AFTER_MIDDLE.value)
    else:
        run_portion(_ALL.value)
    return out


def variants(case: DeltaCase, gpu: Gpu, batch_invariant: bool) -> list[Variant]:
    """The chunked form rounds differently from decoding, so `batch_invariant` does without it."""
    recurrent = Variant("recurrent", partial(delta_rule, gpu=gpu, in_chunks=False))
    if batch_invariant or case.queries < DELTA_QUERIES[-1]:
        return [recurrent]
    return [Variant("chunked", partial(delta_rule, gpu=gpu, in_chunks=True)), recurrent]
