"""The positions that each request of a batch computes. They are known only once every predecessor has ended."""

from runtime.pool.state import DRAFT, TARGET, Item, PoolBatch, PoolState
from runtime.speculation.proposers import draft_chunk
from runtime.speculation.speculator import Speculator


def make_chunks(state: PoolState, batch: PoolBatch, speculator: Speculator) -> None:
    """Gives each item its chunk. A request with no room left for a draft leaves the batch."""
    is_drafting = batch.worker.side == DRAFT
    draft_vocab_size = state.specs[DRAFT].vocab_size
    spare_rows = max(0, state.max_tokens - batch.rows)
    rows = keys = 0
    batch.worker.cache.free_behind_windows(item.table for item in batch.items.values())
    for request, item in list(batch.items.items()):
        sequence = request.sequence
        if not is_drafting:
            if len(sequence.tokens) > item.table.covered or sequence.constraint:
                _fit_drafts(item, speculator, state.max_depth)
        elif (most_drafts := request.drafts_until - sequence.committed) <= 0:
            state.send_to(TARGET, request)
            continue
        elif item.depth > most_drafts:
            item.depth = most_drafts

        spare_rows -= _choose_positions(item, spare_rows)
        start = item.start
        end = item.end
        if is_drafting:
            item.chunk = draft_chunk(sequence, start, end, item.depth, item.table, draft_vocab_size)
        else:
            item.chunk = sequence.chunk(start, end, item.table)
            if start < request.reached[TARGET]:
                state.stats.recomputed_tokens += min(request.reached[TARGET], end) - start
        rows += end - start
        keys += end
    batch.rows = rows
    batch.keys = keys


def _choose_positions(item: Item, spare_rows: int) -> int:
    """Sets the item's start and end. Returns how many of the batch's spare rows that takes."""
    sequence = item.request.sequence
    table = item.table
    # A draft's host KV may include the last committed token, whose logits are needed all the same.
    last_cached = (sequence.unscored_from or sequence.committed) - 1
    start = table.computed if table.computed < last_cached else last_cached
    end = len(sequence.tokens)
    ungranted = end - start - item.rows  # KV that a failure lost, or the rest of a prompt
    if ungranted > spare_rows:
        end = _stop_short(item, min(start + item.rows + spare_rows, sequence.committed))
    if table.other_groups:
        end = _fit_groups(item, start, end)
    item.start = start
    item.end = end
    return min(ungranted, spare_rows) if ungranted > 0 else 0


def _fit_groups(item: Item, start: int, end: int) -> int:
    """Where the chunk ends, given that a state may have to be saved, and that a window may lack blocks."""
    cache = item.batch.worker.cache
    if end - start > 1 and (cut := cache.chunk_end(item.table, end)) < min(end, item.request.sequence.committed):
        return _stop_short(item, cut)
    if item.depth:
        item.depth = cache.reserve_most(item.table, end + item.depth - 1) + 1 - end
    return end


def _stop_short(item: Item, end: int) -> int:
    """Ends the chunk before the sequence's last token, so that it neither makes nor verifies drafts."""
    item.request.sequence.drop_tail()
    item.depth = 0
    return end


def _fit_drafts(item: Item, speculator: Speculator, max_depth: int) -> None:
    """Finds blocks for a tail that is longer than was planned, and gives a sequence with none its forced tokens."""
    sequence = item.request.sequence
    cache = item.batch.worker.cache
    if sequence.tail:
        held = cache.reserve_most(item.table, len(sequence.tokens))
        sequence.keep_drafts(max(0, held - sequence.committed))
        return
    forced = sequence.forced_from(sequence.committed)[:max_depth]  # Host space is reserved for such a round.
    if forced and cache.reserve(item.table, sequence.committed + len(forced)):
        speculator.join(sequence, forced=forced)
