"""What engines hand to an executor, and what they collect from it. Plain values: nothing here needs torch."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from runtime.executor.processes.records import message
from runtime.executor.processes.supervisor import Lost
from runtime.model.chunk import Chunk, Drafting, Drafts, EarlyDrafts, Masks, RoundResult, RoundRow, SampledTokens
from runtime.paged_kv.groups import Segment


@message
class CopyKV(NamedTuple):
    """Copies KV between a cache and its host store. By itself it runs beside compute, and `CopiedKV` answers it."""

    ticket: int
    to_host: bool
    segments: Sequence[Segment]


@message
class CopiedKV(NamedTuple):
    ticket: int
    started: float  # on the monotonic clock
    seconds: float
    dma_restarts: int = 0  # since the last answer


@message
class Run(NamedTuple):
    """A batch, which goes through every stage. Each stage does the fields in order, and answers with `Ran`."""

    ticket: int
    swaps: Sequence[CopyKV] = ()
    chunks: Sequence[Chunk] = ()
    follows: bool = False  # on one stage: the chunks' negative tokens stand for the draws of the run before
    open_rows: Sequence[Chunk] = ()  # of one token each, not known yet. With any, the run waits for its `Settle`
    masked: bool = False  # after the forward, the last stage waits for a `MasksFor`. That comes before the next run


@message
class Settle(NamedTuple):
    """Completes the last run: which of its open rows are wanted after all, each with its position and token."""

    rows: Sequence[int]
    positions: Sequence[int]
    tokens: Sequence[int]

    def chunks(self, open_rows: Sequence[Chunk]) -> list[Chunk]:
        return [Chunk([token], position, *open_rows[row][2:]) for row, position, token in zip(*self, strict=True)]


@message
class Draft(NamedTuple):
    """For the first rank, which has the drafter. `Drafted` answers it."""

    ticket: int
    drafting: Drafting


@message
class Drafted(NamedTuple):
    ticket: int
    started: float  # as in `Ran`
    seconds: float
    busy_seconds: float
    drafts: Sequence[Drafts]  # by chunk


class Round(NamedTuple):
    """Drafts and verifies, on an executor that is `Loaded` for it. `Verified` answers it."""

    rows: Sequence[RoundRow]
    depth: int


class Verified(NamedTuple):
    started: float  # as in `Ran`
    seconds: float
    busy_seconds: float
    results: Sequence[RoundResult]  # by row


@message
class MasksFor(NamedTuple):
    ticket: int  # of a run
    masks: Masks


@message
class Ran(NamedTuple):
    ticket: int
    stage: int
    started: float  # on the monotonic clock
    seconds: float  # of the forward and its sampling
    busy_seconds: float  # less any time in which the device is known to have waited
    dma_restarts: int = 0
    swaps: Sequence[CopiedKV] = ()
    draws: SampledTokens = SampledTokens()  # from the last stage
    early_drafts: EarlyDrafts = EarlyDrafts()  # from a first stage with an adapter
    tapped: bytes = b""  # [rows, hidden_size], from the stage that holds the tapped layer


@message
class ProfileRun(NamedTuple):
    """Times a forward of made-up rows on each stage, which overwrites the first blocks. `Ran` answers it."""

    ticket: int
    rows: int
    draft: bool = False  # of the draft model
    context: int = 0  # positions before each row, which is then a request of its own


@message
class LoadInPlace(NamedTuple):
    """These tensors have new values in the model's update file. `LoadedInPlace` answers it."""

    changed: Sequence[str]


@message
class LoadedInPlace(NamedTuple):
    pass


@message
class Loaded(NamedTuple):
    """The executor is ready: at first, and again after each `Lost`."""

    kv_tokens: int  # that its cache could keep in every layer
    description: str
    dma_placement: str | None
    most_in_a_round: Sequence[int] = ()  # sequences, by depth


Command = Run | Draft | Round | Settle | MasksFor | CopyKV | ProfileRun
Event = Ran | Drafted | Verified | CopiedKV | Loaded | Lost


class Executor(Protocol):
    """One model on stages × shards. Every rank gets every command that concerns it, and does them in order."""

    stages: int
    loaded: Loaded
    asynchronous: bool  # `submit` returns while the device still computes

    def submit(self, command: Command) -> None: ...

    def collect(self, wait: bool = True) -> list[Event]:
        """What has happened since the last call. With `wait`, it has at least one event."""

    def draft(self, command: Draft) -> Drafted | None:
        """Submits it and waits. None if the ranks were lost: commands are then dropped until that is collected."""

    def load_in_place(self, command: LoadInPlace) -> None:
        """Submits it and waits. Ranks that are lost meanwhile are replaced by ones that load the new values."""

    def close(self) -> None: ...
