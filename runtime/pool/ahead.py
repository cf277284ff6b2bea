"""Drafting ahead: a draft worker prepares a request's next round while a target still verifies this one.

A request still alternates between a target batch and a draft batch, but each may start before the other ends:

    target   [ verify r          ][ verify r + 1      ]
    draft     [ guess r + 1   ]    [ guess r + 2   ]

Once a target batch's tokens are known, its requests are *verifying*, and go to a draft worker to have the outcome
guessed. If the guesses come back in time, the next target batch is queued with them, and its requests *follow*: the
worker completes each one's chunk from its own verdict. Guesses are only drafts, so no output depends on them.
"""

from collections import abc

from runtime.executor.commands import Candidate, Follower
from runtime.model.chunk import Guesses, Proposal
from runtime.pool.state import TARGET, Item, PoolBatch, PoolRequest, PoolState, Worker
from runtime.speculation.guesses import MOST_BRANCHES, share_guesses


def assign_homes(workers: abc.Sequence[Worker], requests: abc.Collection[PoolRequest]) -> None:
    """Deals the requests evenly among one side's workers. A request then stays, since a restore would make it late."""
    side = workers[0].side
    loads: dict[Worker | None, int] = {worker: 0 for worker in workers if worker.up}
    if not loads:
        return
    for request in requests:
        if request.homes[side] in loads:
            loads[request.homes[side]] += 1
    for request in requests:
        home = request.homes[side]
        lightest = min(loads, key=loads.__getitem__)
        if home not in loads:
            last = request.last_worker[side]
            request.homes[side] = last if loads.get(last) == loads[lightest] else lightest
            loads[request.homes[side]] += 1
        elif loads[home] > loads[lightest] + 1:
            request.homes[side] = lightest
            loads[home] -= 1
            loads[lightest] += 1


def offered_to(state: PoolState, worker: Worker) -> dict[PoolRequest, None]:
    """The eligible requests that this worker may take. One that is verifying can only go on in the same blocks."""
    eligible = state.eligible[worker.side]
    if not (state.num_guesses or state.verifying):
        return eligible
    keeps_blocks = state.residency and not state.specs[TARGET].overwrites

    def may_take(request: PoolRequest) -> bool:
        item = state.verifying.get(request) if worker.side == TARGET else None
        is_at_home = request.homes[worker.side] is worker or not state.num_guesses
        return is_at_home and (item is None or (keeps_blocks and item.batch.worker is worker))

    return dict.fromkeys(filter(may_take, eligible))


def can_follow(batch: PoolBatch) -> bool:
    """Whether a standby batch with verifying requests can be queued now. If not, it runs once their verdict has come.

    It would leave behind any request of the running batch that has not joined it. And a constraint needs the driver,
    both for its masks and for the tokens that it forces.
    """
    worker = batch.worker
    (running,) = worker.computing
    staying = (request for request in running.items if request.homes[TARGET] is worker and not request.ended)
    return all(each in batch.items for each in staying) and not any(each.sequence.constraint for each in batch.items)


def begin_verifying(state: PoolState, batch: PoolBatch, now: float) -> None:
    """Frees a target batch's requests to have their outcomes guessed, once the tokens that it verifies are known."""
    for request, item in batch.items.items():
        if item.drafts_ahead and not request.ended:
            state.verifying[request] = item
            state.stop_running(request, now)
    state.changes += 1


def guess_counts(state: PoolState, batch: PoolBatch) -> dict[PoolRequest, list[int]]:
    """Shares a draft batch's guesses among the outcomes of its verifying requests."""
    guessing = [request for request in batch.items if request in state.verifying]
    wanted = max(1, state.num_guesses) * len(guessing)
    other_requests = len(batch.items) - len(guessing)
    spare_rows = min(MOST_BRANCHES, state.max_tokens) - other_requests
    total = max(0, min(wanted, spare_rows))
    chances = [request.sequence.chances() for request in guessing]
    return dict(zip(guessing, share_guesses(chances, state.acceptance, total), strict=True))


def reserve_branches(batch: PoolBatch, item: Item, counts: list[int]) -> Guesses:
    """The item's guesses, as far as there are positions and blocks for them. The batch borrows those blocks."""
    sequence = item.request.sequence
    cache = batch.worker.cache
    guesses = Guesses(counts, item.request.drafts_until)
    for row, position in enumerate(range(sequence.committed, len(sequence.tokens) + 1)):
        depth = guesses.depth_at(position, item.depth)
        branch_blocks = cache.groups.fork_blocks(position, position + depth) if depth > 0 else 0
        counts[row] = min(counts[row], cache.num_free // branch_blocks) if branch_blocks else 0
        batch.spare_blocks += cache.borrow(counts[row] * branch_blocks)
        batch.branches += counts[row]
        batch.branch_keys += counts[row] * position
    return guesses if any(counts) else Guesses()


def keep_branches(item: Item, branches: abc.Iterator[Proposal]) -> None:
    """Keeps the drafts of an item's branches by their outcomes, and as much of its KV as the verdict has left valid."""
    request = item.request
    chunk = item.chunk
    request.guessed = {}
    for position, count, _ in item.guesses.by_position(chunk, item.depth):
        for _ in range(count):
            tokens, probabilities = next(branches)  # A branch begins with the token that was guessed.
            request.guessed[position, tokens[0]] = Proposal(tokens[1:], probabilities[1:])
    if not request.ended:
        first_draft = chunk.end - chunk.sampled + 1
        drafts_read = chunk.tokens[first_draft - chunk.start :]
        item.table.computed = first_draft
        for read, own in zip(drafts_read, request.sequence.tokens[first_draft:], strict=False):
            if read != own:
                break
            item.table.computed += 1


def add_followers(state: PoolState, batch: PoolBatch) -> None:
    """Gives a target batch what its worker needs to complete its verifying requests' chunks. Those come last."""
    followers = [request for request in batch.items if request in state.verifying]
    if not followers:
        return
    running = state.verifying[followers[0]].batch
    in_its_run = [request for request, item in running.items.items() if item.chunk.tokens]
    rows = {request: row for row, request in enumerate(in_its_run)}
    for request in followers:
        batch.items[request] = item = batch.items.pop(request)
        until = min(item.table.covered, request.sequence.max_len - 1)
        outcomes = (request.guessed or {}).items()
        candidates = [Candidate(at, [token, *drafts.tokens[: item.rows - 1]]) for (at, token), drafts in outcomes]
        batch.followers[request] = Follower(rows[request], item.table.blocks, until, candidates)
