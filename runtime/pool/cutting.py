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
    if end - start > 1 and (cut := table.chunk_end(end)) < min(end, sequence.committed):
        end = _stop_short(item, cut)
    item.start, item.end = start, end
    return min(ungranted, spare_rows) if ungranted > 0 else 0


def _stop_short(item: Item, end: int) -> int:
    """Such a chunk neither makes nor verifies drafts."""
    item.request.sequence.drop_tail()
    item.depth = 0
    return end


def _fit_drafts(item: Item, max_depth: int) -> None:
    """What prompt lookup copied may be longer than the round that the blocks were reserved for."""
    sequence, pool = item.request.sequence, item.batch.worker.pool
    held = len(item.table.blocks) * pool.block_size
    if len(sequence.tokens) > held and not pool.reserve(item.table, len(sequence.tokens)):
        sequence.keep_drafts(held - sequence.committed)
    if sequence.constraint:
        _prefer_forced(item, max_depth)


def _prefer_forced(item: Item, max_depth: int) -> None:
    """Tokens that a grammar forces take the place of drafts that do not begin with them."""
    sequence, pool = item.request.sequence, item.batch.worker.pool
    forced = sequence.forced_from(sequence.committed)[:max_depth]  # host space is reserved for such a round
    end = sequence.committed + len(forced)
    if sequence.tokens[sequence.committed : end] != forced and pool.reserve(item.table, end):
        sequence.drop_tail()
        sequence.propose(forced)
