"""What the planner knows: requests, workers, and the batches in their banks. Policies read these."""

import itertools
from collections import abc, defaultdict
from dataclasses import dataclass, field
from enum import Enum, auto

from runtime.costs import CostModel
from runtime.engine.protocol import EngineStats
from runtime.executor.commands import Follower
from runtime.model.chunk import Chunk, Guesses, Proposal
from runtime.paged_kv.extents import Extent, Extents
from runtime.paged_kv.manager import BlockTable, KVCacheManager
from runtime.sequences.sequence import Sequence
from runtime.speculation.proposers import DrafterShape

DRAFT, TARGET = 0, 1
SIDE_NAMES = ("draft", "target")
BANKS = 2  # Each worker has room for this many batches.
NO_CHUNK = Chunk((), 0, ())
_NO_GUESSES = Guesses()


class Bank(Enum):
    """The state of a batch's bank (equation E.2). A bank with no batch is free."""

    FILLING = auto()
    READY = auto()
    COMPUTING = auto()
    EXPORTING = auto()


@dataclass
class SideSpec:
    """One model's side of the pool."""

    costs: CostModel
    token_bytes: int
    context: int
    host: Extents
    max_batch: int
    service_interval: float  # A request should get its next batch within these seconds: the paper's g.
    slack: float  # A request may wait these further seconds for a fuller batch: the paper's Δ.
    vocab_size: int = 2**31
    lead: int = 0  # as in `DrafterShape`
    keeps_prefixes: bool = False  # whether the host store offers a request's KV to later ones

    def __post_init__(self) -> None:
        # Only the draft side uses this shape.
        self.drafter = DrafterShape(self.context, self.vocab_size, self.lead, self.costs.draft_block)

    @property
    def overwrites(self) -> bool:
        """Whether copies overwrite what was there, as those of a state or a window do. They must then take turns."""
        return not self.host.groups.keep_all

    def offered_hashes(self, sequence: Sequence) -> abc.Sequence[bytes]:
        """The hashes under which the host store keeps the sequence's KV for others."""
        return sequence.hashes(self.host.groups.block_size) if self.keeps_prefixes else ()

    def hit_on_host(self, sequence: Sequence) -> abc.Sequence[bytes]:
        """The sequence's prefix in the host store, if restoring that is quicker than computing it."""
        size = self.host.groups.block_size
        hit = self.host.cached_prefix(sequence.reusable_hashes(size)) if self.keeps_prefixes else ()
        positions = len(hit) * size
        return hit if hit and self.costs.restoring_pays(positions, self.host.copied_tokens(0, positions)) else ()


@dataclass(eq=False, slots=True)
class PoolRequest:
    """A sequence that has been admitted to a pool, and where its work and its KV stand on each side."""

    sequence: Sequence
    arrival: int  # its number in the order of admission
    extents: tuple[Extent, Extent]  # by side
    limits: tuple[int, int]  # by side: the most positions of KV that it can come to have
    drafts_until: int  # the end of the positions that the draft model can draft
    has_room_until: int = 0  # Up to this many committed tokens, the extents have room for another round.
    side: int = TARGET  # the side that will compute it next
    ready_at: float = 0.0  # when the side before ended, or is predicted to (equation 4)
    inputs_at: float = 0.0  # when its last batch or copy ended on its device, which the driver hears of later
    running: "Item | None" = None  # its part in a computing batch, which is the predecessor that it waits for
    planned: "Item | None" = None  # its part in a standby batch
    ended: bool = False
    # While the pool drafts ahead, a request stays with one worker on each side, which is its home.
    homes: list["Worker | None"] = field(default_factory=lambda: [None, None])
    guessed: dict[tuple[int, int], Proposal] | None = None  # drafts that await a verdict, by its position and token
    last_worker: list["Worker | None"] = field(default_factory=lambda: [None, None])  # by side
    exported_at: list[float] = field(default_factory=lambda: [0.0, 0.0])  # by side: a write-back's predicted end
    exports: list[int] = field(default_factory=lambda: [0, 0])  # by side: the write-backs in flight
    reached: list[int] = field(default_factory=lambda: [0, 0])  # by side: the most positions sent to the host


@dataclass(eq=False, slots=True)
class Item:
    """One request's part in a batch. Its positions and chunk are set when the batch is dispatched."""

    request: PoolRequest
    batch: "PoolBatch"
    table: BlockTable
    rows: int  # The batch's token budget has granted the request this many rows.
    depth: int  # the drafts to make; 0 on a target
    start: int = 0  # The first forward computes positions [start, end).
    end: int = 0
    chunk: Chunk = NO_CHUNK
    drafts_ahead: bool = False  # on a target: whether its outcome is to be drafted ahead for
    guesses: Guesses = _NO_GUESSES  # on a draft worker: the outcomes to draft ahead for


@dataclass(eq=False)
class PoolBatch:
    id: int
    worker: "Worker"
    items: dict[PoolRequest, Item] = field(default_factory=dict)
    bank: Bank = Bank.FILLING
    rows: int = 0
    keys: int = 0  # the sum of its requests' context lengths, once it is dispatched
    missing: int = 0  # tokens of KV to restore
    inputs_at: float = 0.0  # the predicted end of the last predecessor
    sources_at: float = 0.0  # the predicted end of the last write-back that it needs
    bound: float = float("inf")  # the least of its requests' service bounds (equation 7)
    restores: int = 0  # copies in flight
    waiting: int = 0  # requests whose predecessor has not ended
    awaiting_restore: dict[PoolRequest, None] = field(default_factory=dict)  # No copy is issued for these yet.
    unblocked_at: float | None = None  # since when only its KV has held it back
    ends_at: float = 0.0  # its predicted end, once it is dispatched
    predicted_seconds: float = 0.0
    sent_at: float = 0.0
    forwards: int = 1
    # A follower's chunk is unknown until the batch before has its verdict.
    followers: dict[PoolRequest, Follower] = field(default_factory=dict)
    branches: int = 0  # the guesses of all its requests
    branch_keys: int = 0  # the sum of those branches' context lengths
    spare_blocks: list[int] = field(default_factory=list)  # The branches have borrowed these blocks.


Range = tuple[Item, int, int]  # A range is an item, and the start and end of the positions to copy.


@dataclass(eq=False)
class Transfer:
    """A copy of some of a batch's KV, between its worker and the host store."""

    id: int
    batch: PoolBatch
    to_host: bool
    ranges: list[Range]
    tokens: int  # the copy's size, in tokens of KV
    snapshots: list[tuple[Item, Extent]] = field(default_factory=list)  # A write-back also fills these.


@dataclass(eq=False)
class Worker:
    side: int
    index: int
    cache: KVCacheManager
    up: bool = True
    shares_device_with: "Worker | None" = None  # The two never compute at once.
    batches: list[PoolBatch] = field(default_factory=list)  # at most two, oldest first
    transfers: dict[int, Transfer] = field(default_factory=dict)  # in flight, by id
    # This counts the batches and the copies that hold each request's blocks.
    pins: dict[PoolRequest, int] = field(default_factory=lambda: defaultdict(int))
    filled_at_change: int = -1  # `PoolState.changes` when the policy last filled its standby batch
    idle: dict[PoolRequest, None] = field(default_factory=dict)  # resident and unpinned, least recently used first

    @property
    def name(self) -> str:
        return f"{SIDE_NAMES[self.side]} {self.index}"

    @property
    def standby(self) -> PoolBatch | None:
        """The batch that will run next, and that can still take requests."""
        return self.batches[-1] if self.batches and self.batches[-1].bank in (Bank.FILLING, Bank.READY) else None

    @property
    def computing(self) -> list[PoolBatch]:
        return [batch for batch in self.batches if batch.bank is Bank.COMPUTING]

    def release(self, request: PoolRequest) -> None:
        """Frees the request's blocks on this worker. They stay in its prefix cache."""
        self.idle.pop(request, None)
        table = request.sequence.tables.pop(self.cache)
        if self.cache.prefix_caching and self.cache.groups.keep_all:
            self.cache.publish(table, request.sequence.hashes(self.cache.block_size))
        self.cache.release(table)

    def goes_before(self, batch: PoolBatch) -> bool:
        """Whether this worker is using the device that it shares with `batch`, or has an older batch ready for it."""
        if self.computing:
            return True
        own = self.standby
        return own is not None and own.id < batch.id and own.bank is Bank.READY and not own.waiting

    def free_at(self, now: float) -> float:
        return max([now] + [batch.ends_at for batch in self.batches if batch.bank is Bank.COMPUTING])


@dataclass
class PoolState:
    """Where every request stands in a pool. The planner's parts share this, and nothing else."""

    specs: abc.Sequence[SideSpec]  # by side
    workers: abc.Sequence[abc.Sequence[Worker]]  # by side
    max_tokens: int  # the token budget of one forward
    max_depth: int
    residency: bool  # whether a request's KV stays on a worker between its batches
    least_chance: float | None = None  # Under `auto`, a draft with a lower chance does not pay for its row.
    num_guesses: int = 0  # the outcomes of each round to draft ahead for; 0 while the two sides take turns
    acceptance: float = 0.6  # A draft has lately been accepted with this chance.
    # These requests have gone on to be drafted ahead for while a target verifies them. Each has its item there.
    verifying: dict[PoolRequest, Item] = field(default_factory=dict)
    probes: int = 0  # requests that may still be drafted for while the depth is 0
    changes: int = 0  # This count rises whenever the eligible requests, or the times at which they are ready, change.
    tickets: abc.Iterator[int] = field(default_factory=itertools.count)  # the ids of batches and transfers
    evictions: int = 0
    stats: EngineStats = field(default_factory=EngineStats)

    def __post_init__(self) -> None:
        self.max_tokens = max(self.max_tokens, self.max_depth + 2)
        self.depth = self.max_depth
        # Each side has the requests that its next batches may take, in the order that they became eligible.
        self.eligible: tuple[dict[PoolRequest, None], ...] = ({}, {})

    def unpin(self, worker: Worker, requests: abc.Iterable[PoolRequest]) -> None:
        """A batch or a copy lets go of the requests' blocks. With residency, KV stays until its space is needed."""
        pins = worker.pins
        for request in requests:
            pins[request] -= 1
            if pins[request]:
                continue
            del pins[request]
            if self.residency and not request.ended:
                worker.idle[request] = None
                if worker.cache.groups.have_windows:
                    worker.cache.free_behind_windows([request.sequence.tables[worker.cache]])
            else:
                worker.release(request)

    def retire(self, batch: PoolBatch) -> None:
        """Frees the batch's bank."""
        batch.worker.batches.remove(batch)
        self.unpin(batch.worker, batch.items)

    def stop_running(self, request: PoolRequest, now: float) -> None:
        """Lets the request's next batch go ahead."""
        request.running = None
        request.ready_at = now
        if request.planned:
            request.planned.batch.waiting -= 1

    def withdraw(self, request: PoolRequest) -> None:
        """Takes the request out of its standby batch, or out of those that are eligible."""
        self.eligible[request.side].pop(request, None)
        self.changes += 1
        item, request.planned = request.planned, None
        if item is None:
            return
        batch = item.batch
        del batch.items[request]
        batch.rows -= item.rows
        if request.running:
            batch.waiting -= 1
        batch.awaiting_restore.pop(request, None)
        self.unpin(batch.worker, (request,))
        if not batch.items:
            batch.worker.batches.remove(batch)

    def send_to(self, side: int, request: PoolRequest) -> None:
        self.withdraw(request)
        request.side = side
        self.eligible[side][request] = None

    def put_first(self, request: PoolRequest) -> None:
        """Makes an eligible request look to a policy like the one that has waited longest."""
        request.ready_at = 0.0
        eligible = self.eligible[request.side]
        in_order = {request: None, **eligible}
        eligible.clear()
        eligible.update(in_order)


def share_devices(pools: list[list[Worker]]) -> None:
    """Puts draft i and target i on one device."""
    for drafting, verifying in zip(*pools, strict=True):
        drafting.shares_device_with = verifying
        verifying.shares_device_with = drafting
