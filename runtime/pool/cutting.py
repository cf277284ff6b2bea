"""The positions that each request of a batch computes. They are known only once every predecessor has ended."""

from runtime.pool.board import Board
from runtime.pool.state import DRAFT, TARGET, Item, PoolBatch
from runtime.speculation.drafters import draft_chunk


def cut_chunks(board: Board, batch: PoolBatch) -> None:
    """Gives each item its chunk. A request with no room left for a draft leaves the batch."""
    is_drafting = batch.worker.side == DRAFT
    draft_vocab_size = board.specs[DRAFT].vocab_size
    spare_rows = max(0, board.max_tokens - batch.rows)
    rows = keys = 0
    batch.worker.cache.free_behind_windows(item.table for item in batch.items.values())
    for request, item in list(batch.items.items()):
        sequence = request.sequence
        if not is_drafting:
            _fit_drafts(item, board.max_depth)
        elif (most_drafts := request.drafts_until - sequence.committed) <= 0:
            board.send_to(TARGET, request)
            continue
        elif item.depth > most_drafts:
            item.depth = most_drafts

        spare_rows -= _choose_positions(item, spare_rows)
        start, end = item.start, item.end
        if is_drafting:
            item.chunk = draft_chunk(sequence, start, end, item.depth, item.table, draft_vocab_size)
        else:
            item.chunk = sequence.chunk(start, end, item.table)
            if start < request.reached[TARGET]:
                board.stats.recomputed_tokens += min(request.reached[TARGET], end) - start
        rows += end - start
        keys += end
    batch.rows, batch.keys = rows, keys


def _choose_positions(item: Item, spare_rows: int) -> int:
    """Sets its start and end. Returns how many of the batch's spare rows that takes."""
    sequence, table = item.request.sequence, item.table
    # A draft's host KV may include the last committed token, whose logits are needed all the same.
    last_cached = (sequence.unscored_from or sequence.committed) - 1
    start = table.computed if table.computed < last_cached else last_cached
    end = len(sequence.tokens)
    ungranted = end - start - item.rows  # KV that a failure lost, or the rest of a prompt
    if ungranted > spare_rows:
        end = _stop_short(item, min(start + item.rows + spare_rows, sequence.committed))
    if table.other_groups:
        end = _fit_groups(item, start, end)
    item.start, item.end = start, end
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
    """Such a chunk neither makes nor verifies drafts."""
    item.request.sequence.drop_tail()
    item.depth = 0
    return end


def _fit_drafts(item: Item, max_depth: int) -> None:
    """What prompt lookup copied may be longer than the round that the blocks were reserved for."""
    sequence, cache = item.request.sequence, item.batch.worker.cache
    if sequence.tail and len(sequence.tokens) > item.table.covered:
        held = cache.reserve_most(item.table, len(sequence.tokens))
        sequence.keep_drafts(max(0, held - sequence.committed))
    if sequence.constraint:
        _prefer_forced(item, max_depth)


def _prefer_forced(item: Item, max_depth: int) -> None:
    """Tokens that a grammar forces take the place of drafts that do not begin with them."""
    sequence, cache = item.request.sequence, item.batch.worker.cache
    forced = sequence.forced_from(sequence.committed)[:max_depth]  # host space is reserved for such a round
    end = sequence.committed + len(forced)
    if sequence.tokens[sequence.committed : end] != forced and cache.reserve(item.table, end):
        sequence.drop_tail()
        sequence.propose(forced)
