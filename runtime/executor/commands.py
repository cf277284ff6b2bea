"""What engines hand to an executor, and what they collect from it. Plain values: nothing here needs torch."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from runtime.executor.processes.records import message
from runtime.executor.processes.supervisor import Lost
from runtime.model.chunk import Chunk, Drafting, Draws, EarlyDraft
from runtime.paged_kv.extents import Segment


@message
class Move(NamedTuple):
    """Copies KV between a cache and its host store. By itself it runs beside compute, and `Moved` answers it."""

    ticket: int
    to_host: bool
    segments: Sequence[Segment]


@message
class Moved(NamedTuple):
    ticket: int
    started: float  # on the monotonic clock
    seconds: float
    dma_restarts: int = 0  # since the last answer


@message
class Run(NamedTuple):
    """A stage's next work, in the order of these fields. `Ran` answers it."""

    ticket: int
    swaps: Sequence[Move] = ()
    drafting: Drafting | None = None  # the chunks' negative tokens stand for these drafts
    chunks: Sequence[Chunk] = ()
    follows: bool = False  # or else for the draws of the run before
    incoming_rows: int = 0  # of hidden states, from the stage before
    kept_rows: Sequence[int] | None = None  # which of them are still wanted; None for all


@message
class Ran(NamedTuple):
    ticket: int
    started: float
    drafting_seconds: float
    seconds: float  # of the forward and its sampling
    dma_restarts: int = 0
    swaps: Sequence[Moved] = ()
    unread: Sequence[int] = ()  # what the negative tokens stood for
    draws: Sequence[Draws] = ()  # by chunk, from the last stage
    early_drafts: Sequence[EarlyDraft | None] = ()  # by chunk, from a first stage with an adapter
    tapped: bytes = b""  # [rows, hidden_size], from the stage that holds the tapped layer


@message
class Rehearse(NamedTuple):
    """Times a forward of made-up rows, which overwrites the first blocks. `Ran` answers it."""

    ticket: int
    rows: int
    draft: bool = False  # of the draft model


@message
class Loaded(NamedTuple):
    """The executor is ready: at first, and again after each `Lost`."""

    blocks: int
    description: str
    dma_placement: str | None


Command = Run | Move | Rehearse
Event = Ran | Moved | Loaded | Lost


class Executor(Protocol):
    """One model on stages × shards. Each stage does its commands in order, and every shard of it does the same."""

    stages: int
    loaded: Loaded
    asynchronous: bool  # `submit` returns while the device still computes

    def submit(self, command: Command, stage: int = 0) -> None: ...

    def collect(self, wait: bool = True) -> list[Event]:
        """What has happened since the last call. With `wait`, it has at least one event."""

    def close(self) -> None: ...
