"""What the planner knows: requests, workers, and the batches in their banks. Policies read these."""

from dataclasses import dataclass, field
from enum import Enum, auto

from runtime.costs import CostCurve
from runtime.model.chunk import Chunk
from runtime.paged_kv.extents import Extent, Extents
from runtime.paged_kv.manager import BlockTable, KVCacheManager
from runtime.sequences.sequence import Sequence

DRAFT, TARGET = 0, 1
SIDE_NAMES = ("draft", "target")
_NO_CHUNK = Chunk((), 0, ())


class Bank(Enum):
    """Equation E.2. A bank with no batch is free."""

    FILLING = auto()
    READY = auto()
    COMPUTING = auto()
    EXPORTING = auto()


@dataclass
class SideSpec:
    """One model's side of the pool."""

    forward_cost: CostCurve  # a forward's seconds by rows
    copy_cost: CostCurve  # a copy's seconds by tokens, all of a batch together, since they share one link
    token_bytes: int
    context: int
    host: Extents
    max_batch: int
    service_interval: float  # g, in seconds
    slack: float  # Delta
    key_seconds: float = 0.0  # that each position of each request's context adds to a forward
    vocab_size: int = 2**31

    @property
    def overwrites(self) -> bool:
        """Whether copies overwrite what was there, as those of a state or a window do. They must then take turns."""
        return not self.host.groups.keep_all


@dataclass(eq=False, slots=True)
class PoolRequest:
    sequence: Sequence
    arrival: int  # its number in the order of admission
    extents: tuple[Extent, Extent]  # by side
    limits: tuple[int, int]  # by side: the most positions of KV that it can come to have
    drafts_until: int  # the end of the positions that a draft model can guess
    roomy_until: int = 0  # the committed tokens up to which its extents have room for another round
    side: int = TARGET  # the side that will compute it next
    ready_at: float = 0.0  # when the side before ended, or is predicted to (equation 4)
    running: "Item | None" = None  # its part in a computing batch, which is the predecessor that it waits for
    planned: "Item | None" = None  # its part in a standby batch
    ended: bool = False
    last_worker: list["Worker | None"] = field(default_factory=lambda: [None, None])
    exported_at: list[float] = field(default_factory=lambda: [0.0, 0.0])  # predicted, while a write-back is under way
    exports: list[int] = field(default_factory=lambda: [0, 0])
    reached: list[int] = field(default_factory=lambda: [0, 0])  # the most positions that the host was to have


@dataclass(eq=False, slots=True)
class Item:
    request: PoolRequest
    batch: "PoolBatch"
    table: BlockTable
    rows: int  # granted from the batch's token budget
    depth: int  # for a draft: the tokens to propose
    start: int = 0  # once dispatched: the positions that its first forward computes
    end: int = 0
    chunk: Chunk = _NO_CHUNK  # and that forward


@dataclass(eq=False)
class PoolBatch:
    id: int
    worker: "Worker"
    items: dict[PoolRequest, Item] = field(default_factory=dict)
    bank: Bank = Bank.FILLING
    rows: int = 0
    keys: int = 0  # once dispatched: its requests' contexts together
    missing: int = 0  # tokens of KV to restore
    inputs_at: float = 0.0  # predicted: the last predecessor's end
    sources_at: float = 0.0  # predicted: the last write-back's end
    bound: float = float("inf")  # the least of its requests' service bounds (equation 7)
    restores: int = 0  # in flight
    waiting: int = 0  # requests whose predecessor has not ended
    unsourced: dict[PoolRequest, None] = field(default_factory=dict)  # those whose restore has yet to be issued
    unblocked_at: float | None = None  # since when only its KV has held it back
    ends_at: float = 0.0  # predicted, once dispatched
    predicted_seconds: float = 0.0
    forwards: int = 1


@dataclass(eq=False)
class Transfer:
    """A copy of ranges of positions, each (item, start, end)."""

    batch: PoolBatch
    to_host: bool
    ranges: list[tuple[Item, int, int]]
    tokens: int  # as many as have its bytes


@dataclass(eq=False)
class Worker:
    side: int
    index: int
    cache: KVCacheManager
    up: bool = True
    shares_device_with: "Worker | None" = None  # the two never compute at once
    batches: list[PoolBatch] = field(default_factory=list)  # at most two, oldest first
    transfers: list[Transfer] = field(default_factory=list)
    pins: dict[PoolRequest, int] = field(default_factory=dict)  # how many batches and copies hold each request's blocks
    offered: int = -1  # the board's count of changes when the policy last filled its standby batch
    idle: dict[PoolRequest, None] = field(default_factory=dict)  # resident and unpinned, least recently used first

    @property
    def name(self) -> str:
        return f"{SIDE_NAMES[self.side]} {self.index}"

    @property
    def standby(self) -> PoolBatch | None:
        return self.batches[-1] if self.batches and self.batches[-1].bank in (Bank.FILLING, Bank.READY) else None

    @property
    def computing(self) -> list[PoolBatch]:
        return [batch for batch in self.batches if batch.bank is Bank.COMPUTING]

    def release(self, request: PoolRequest) -> None:
        """Frees its blocks here."""
        self.idle.pop(request, None)
        self.cache.release(request.sequence.tables.pop(self.cache))

    def goes_before(self, batch: PoolBatch) -> bool:
        """Whether it has the device that it shares, or an older batch that could run there now."""
        if self.computing:
            return True
        own = self.standby
        return own is not None and own.id < batch.id and own.bank is Bank.READY and not own.waiting

    def free_at(self, now: float) -> float:
        return max([now, *(batch.ends_at for batch in self.computing)])


def share_devices(pools: list[list[Worker]]) -> None:
    """Puts draft i and target i on one device."""
    for drafting, verifying in zip(*pools, strict=True):
        drafting.shares_device_with, verifying.shares_device_with = verifying, drafting
