"""A batch's KV on its way: restored from the host store before it runs, and written back afterwards.

Only committed KV is written back. Every write to a host position therefore carries the same values,
and copies from different workers need no order among themselves. A recurrent state and a window are the exceptions:
they are overwritten at both ends, so their request waits for each copy.
"""

from runtime.paged_kv.groups import Segment, tokens_in
from runtime.pool.state import DRAFT, TARGET, Item, PoolBatch, PoolState, Range, Transfer
from runtime.sequences.sequence import TURN_OPENING


def restore(state: PoolState, batch: PoolBatch) -> Transfer | None:
    """Begins to copy what the batch's requests lack, as far as the host store has that by now."""
    worker = batch.worker
    side = worker.side
    overwrites = state.specs[side].overwrites
    ranges: list[Range] = []
    for request in list(batch.awaiting_restore):
        item = batch.items[request]
        extent = request.extents[side]
        computed = item.table.computed
        awaits_write_back = request.exports[side] and computed < request.reached[side]
        must_wait = extent.copies if overwrites else awaits_write_back
        if must_wait:
            continue  # What the request lacks, or would overwrite, is still on its way to the host.
        del batch.awaiting_restore[request]
        if extent.valid > computed and worker.cache.prepare_restore(item.table, extent.valid):
            ranges.append((item, computed, extent.valid))
            worker.pins[request] += 1
            _count_restore(state, item, computed)
    if not ranges:
        return None
    transfer = _begin(state, batch, ranges, to_host=False)
    batch.restores += 1
    state.stats.h2d_bytes += transfer.tokens * state.specs[side].token_bytes
    return transfer


def _count_restore(state: PoolState, item: Item, computed: int) -> None:
    """A request that has never run restores a cached prefix. Any other migrates, if it ran elsewhere."""
    request = item.request
    worker = item.batch.worker
    sequence = request.sequence
    if last_worker := request.last_worker[worker.side]:
        state.stats.migrations += last_worker is not worker
    elif worker.side == TARGET and sequence.committed == sequence.prompt_len and sequence.cached_tokens == computed:
        sequence.cached_tokens = request.extents[TARGET].valid
        state.stats.host_cached_tokens += sequence.cached_tokens - computed


def write_back(state: PoolState, batch: PoolBatch, now: float) -> Transfer | None:
    """Begins to copy the batch's new KV, if there is any. The batch holds those blocks until that ends."""
    if not (ranges := _unsaved_ranges(state, batch)):
        return None
    side = batch.worker.side
    transfer = _begin(state, batch, ranges, to_host=True)
    if state.specs[side].keeps_prefixes and state.specs[side].overwrites:
        _add_snapshots(state, transfer)
    state.stats.d2h_bytes += transfer.tokens * state.specs[side].token_bytes
    exported_at = now + state.specs[side].costs.copy(transfer.tokens)
    for item, _, _ in ranges:
        item.request.exports[side] += 1
        item.request.exported_at[side] = exported_at
    return transfer


def _add_snapshots(state: PoolState, transfer: Transfer) -> None:
    """Also saves the windows and the state from just before each prompt's end, where a next turn may part from it."""
    host = state.specs[transfer.batch.worker.side].host
    for item, start, end in transfer.ranges:
        position = item.request.sequence.prompt_len - TURN_OPENING
        position -= position % host.groups.block_size
        is_due = start < position <= end and item.table.can_resume_at(position)
        if is_due and (snapshot := host.snapshot(position)):
            snapshot.copies += 1
            host.release(snapshot, item.request.sequence.hashes(host.groups.block_size))
            transfer.snapshots.append((item, snapshot))
            transfer.tokens += tokens_in(host.segments(snapshot, item.table, 0, position))


def segments_of(state: PoolState, transfer: Transfer) -> list[Segment]:
    """The transfer's segments. Every shard of the worker copies the same ones, of its own heads."""
    side = transfer.batch.worker.side
    host = state.specs[side].host
    segments = []
    for item, start, end in transfer.ranges:
        segments += host.segments(item.request.extents[side], item.table, start, end)
    for item, snapshot in transfer.snapshots:
        segments += host.segments(snapshot, item.table, 0, snapshot.covered)
    return segments


def _begin(state: PoolState, batch: PoolBatch, ranges: list[Range], to_host: bool) -> Transfer:
    side = batch.worker.side
    host = state.specs[side].host
    has_one_group = len(host.groups) == 1
    tokens = 0
    for item, start, end in ranges:
        item.request.extents[side].copies += 1
        tokens += end - start if has_one_group else host.copied_tokens(start, end)
    transfer = Transfer(next(state.tickets), batch, to_host, ranges, tokens)
    batch.worker.transfers[transfer.id] = transfer
    return transfer


def _unsaved_ranges(state: PoolState, batch: PoolBatch) -> list[Range]:
    side = batch.worker.side
    overwrites = state.specs[side].overwrites
    # A lone draft worker's KV has nowhere to migrate. It saves whole blocks, and would compute the rest again.
    is_alone = side == DRAFT and state.residency and len(state.workers[DRAFT]) == 1
    saved_together = batch.worker.cache.block_size if is_alone and not overwrites else 1
    ranges: list[Range] = []
    for request, item in batch.items.items():
        extent = request.extents[side]
        if extent.released:
            continue
        committed = request.sequence.committed
        table = item.table
        end = table.computed if table.computed < committed else committed
        end -= end % saved_together
        if overwrites and end == committed:  # The next chunk begins with the last token.
            end -= 1
        if end > request.reached[side]:
            request.reached[side] = end
        if end > extent.covered:  # The rest may have to be computed again.
            end = extent.covered
        if end > extent.valid and (not overwrites or table.can_resume_at(end)):
            ranges.append((item, extent.valid, end))
    return ranges


def finish(state: PoolState, transfer: Transfer, arrived: bool) -> None:
    """Ends a transfer. Its KV has not `arrived` if its worker died meanwhile."""
    del transfer.batch.worker.transfers[transfer.id]
    if transfer.to_host:
        _finish_write_back(state, transfer, arrived)
    else:
        _finish_restore(state, transfer, arrived)


def _finish_restore(state: PoolState, transfer: Transfer, arrived: bool) -> None:
    worker = transfer.batch.worker
    host = state.specs[worker.side].host
    for item, _, end in transfer.ranges:
        if arrived and end > item.table.computed:
            item.table.restored(end)
        state.unpin(worker, (item.request,))
        host.copy_retired(item.request.extents[worker.side])
    transfer.batch.restores -= 1


def _finish_write_back(state: PoolState, transfer: Transfer, arrived: bool) -> None:
    side = transfer.batch.worker.side
    host = state.specs[side].host
    for item, _, end in transfer.ranges:
        extent = item.request.extents[side]
        item.request.exports[side] -= 1
        if arrived and end > extent.valid:
            extent.valid = end
            if item.start < item.request.sequence.prompt_len:  # Generated KV can wait until the request has ended.
                host.publish(extent, state.specs[side].offered_hashes(item.request.sequence))
        elif not arrived and state.specs[side].overwrites:  # The extent may be half overwritten.
            extent.valid = 0
        host.copy_retired(extent)
    for _, snapshot in transfer.snapshots:
        snapshot.valid = snapshot.covered if arrived else 0
        host.copy_retired(snapshot)
    state.retire(transfer.batch)
