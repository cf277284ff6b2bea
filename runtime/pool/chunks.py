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
        table = item.table
        end = len(sequence.tokens)
        if is_drafting and (most_drafts := request.drafts_until - sequence.committed) < item.depth:
            if most_drafts <= 0:
                state.send_to(TARGET, request)
                continue
            item.depth = most_drafts
        elif not is_drafting and (end > table.covered or sequence.constraint):
            _fit_drafts(item, speculator, state.max_depth)
            end = len(sequence.tokens)

        # Restored KV may cover positions whose logits are needed: the last one, or a prompt's unscored ones.
        start = table.computed if table.computed < sequence.committed else sequence.committed - 1
        if sequence.committed == sequence.prompt_len and sequence.unscored_from:
            start = min(start, sequence.unscored_from - 1)
        if (ungranted := end - start - item.rows) > 0:  # This is KV that a failure lost, or the rest of a prompt.
            if ungranted > spare_rows:
                end = _stop_short(item, min(start + item.rows + spare_rows, sequence.committed))
            spare_rows = max(0, spare_rows - ungranted)
        if table.other_groups:
            end = _fit_groups(item, start, end)

        item.start = start
        item.end = end
        if is_drafting:
            item.chunk = draft_chunk(sequence, start, end, item.depth, table, draft_vocab_size)
        else:
            item.chunk = sequence.chunk(start, end, table)
            if start < request.reached[TARGET]:
                state.stats.recomputed_tokens += min(request.reached[TARGET], end) - start
        rows += end - start
        keys += end
    batch.rows = rows
    batch.keys = keys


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
