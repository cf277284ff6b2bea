"""The positions that each request of a batch computes. They are known only once every predecessor has ended."""

from runtime.executor.commands import Run
from runtime.model.chunk import Chunk, Drafting
from runtime.paged_kv.block_pool import slots_of
from runtime.pool.ahead import guess_counts, reserve_branches
from runtime.pool.state import DRAFT, TARGET, Item, PoolBatch, PoolState
from runtime.speculation.proposers import DrafterShape, draft_chunk
from runtime.speculation.speculator import Speculator


def make_chunks(state: PoolState, batch: PoolBatch, speculator: Speculator) -> None:
    """Gives each item its chunk. A request with no room left for a draft leaves the batch."""
    is_drafting = batch.worker.side == DRAFT
    drafter = state.specs[DRAFT].drafter
    lead = drafter.lead if is_drafting else 0
    spare_rows = max(0, state.max_tokens - batch.rows)
    counts = guess_counts(state, batch) if is_drafting and state.verifying else {}
    rows = keys = 0
    batch.worker.cache.free_behind_windows(item.table for item in batch.items.values())
    for request, item in list(batch.items.items()):
        sequence = request.sequence
        table = item.table
        end = len(sequence.tokens)
        is_ahead = request in state.verifying
        if is_drafting:
            most_drafts = request.drafts_until - sequence.committed - is_ahead
            # A tail that no target is verifying was left by a failure.
            has_old_tail = end > (request.limits[DRAFT] if is_ahead else sequence.committed)
            end -= lead
            # A head's features come through the targets' host store, which lacks them if it is full or a copy was lost.
            if most_drafts <= 0 or has_old_tail or (lead and request.extents[TARGET].valid < end):
                state.send_to(TARGET, request)
                continue
            if most_drafts < item.depth:
                item.depth = most_drafts
        elif is_ahead:  # The worker will complete its chunk.
            rows += item.rows
            keys += end
            continue
        elif end > table.covered or sequence.constraint:
            _fit_drafts(item, speculator, state.max_depth)
            end = len(sequence.tokens)

        # Restored KV may cover positions whose logits are needed: the last one, or a prompt's unscored ones.
        last = sequence.committed - 1 - lead
        start = table.computed if table.computed < last else last
        if sequence.committed == sequence.prompt_len and sequence.unscored_from:
            start = min(start, sequence.unscored_from - 1)
        if (ungranted := end - start - item.rows) > 0:  # This is KV that a failure lost, or the rest of a prompt.
            if ungranted > spare_rows:
                end = _stop_short(item, min(start + item.rows + spare_rows, last + 1))
            spare_rows = max(0, spare_rows - ungranted)
        if table.other_groups:
            end = _fit_groups(item, start, end, is_ahead)

        item.start = start
        item.end = end
        if is_ahead:
            if item.depth:
                item.guesses = reserve_branches(batch, item, counts[request])
            if not item.guesses.counts:
                item.depth = 0
            item.chunk = _guessing_chunk(item, drafter)
        elif is_drafting:
            item.chunk = draft_chunk(sequence, start, end, item.depth, table, drafter)
        else:
            item.chunk = sequence.chunk(start, end, table)
            if start < request.reached[TARGET]:
                state.stats.recomputed_tokens += min(request.reached[TARGET], end) - start
        rows += end - start
        keys += end
    batch.rows = rows
    batch.keys = keys


def _guessing_chunk(item: Item, drafter: DrafterShape) -> Chunk:
    """A verifying request's draft chunk. With no guesses it leaves out the tail, of which nothing would come."""
    sequence = item.request.sequence
    if not item.depth:
        item.end = min(item.end, sequence.committed)
    return draft_chunk(sequence, item.start, item.end, item.depth, item.table, drafter, rows=1 + sequence.tail)


def _fit_groups(item: Item, start: int, end: int, is_ahead: bool) -> int:
    """Where the chunk ends, given that a state may have to be saved, and that a window may lack blocks."""
    cache = item.batch.worker.cache
    committed = item.request.sequence.committed
    if end - start > 1:
        cut = cache.chunk_end(item.table, end)
        if cut < min(end, committed):
            return _stop_short(item, cut)
    if is_ahead and cache.reserve_most(item.table, end) < end:
        return _stop_short(item, min(item.table.covered, committed))
    if item.depth and not is_ahead:
        held = cache.reserve_most(item.table, end + item.depth - 1)  # The last draft is never an input.
        item.depth = held - end + 1
    return end


def _stop_short(item: Item, end: int) -> int:
    """Ends the chunk before the sequence's last token, so that it neither makes nor verifies drafts."""
    if item.batch.worker.side == TARGET:  # A tail that a draft worker meets is being verified.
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


def run_of(batch: PoolBatch) -> Run:
    chunks = [item.chunk for request, item in batch.items.items() if request not in batch.followers]
    constrained = [request for request in batch.items if request.sequence.constraint]
    return Run(batch.id, chunks=chunks, masked=bool(constrained), followers=list(batch.followers.values()))


def drafting_of(state: PoolState, batch: PoolBatch) -> Drafting:
    items = batch.items.values()
    guesses = [item.guesses for item in items] if batch.branches else []
    block_size = batch.worker.cache.block_size
    feature_slots = []
    if state.specs[DRAFT].lead:  # A head reads its features from the targets' host store.
        for item in items:
            feature_slots += slots_of(item.request.extents[TARGET].groups[0], block_size, item.start, item.end)
    chunks = [item.chunk for item in items]
    return Drafting(chunks, [item.depth for item in items], feature_slots, guesses, batch.spare_blocks)
