"""What engines hand to an executor, and what they collect from it. Plain values: nothing here needs torch."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from runtime.errors import NO_TOKEN
from runtime.executor.processes.records import message
from runtime.executor.processes.supervisor import Lost
from runtime.model.chunk import Chunk, Drafting, EarlyDrafts, Masks, Proposal, RoundResult, RoundRow, SampledTokens
from runtime.paged_kv.groups import Segment


class Span(NamedTuple):
    """Something that one shard did for a command, for the trace."""

    name: str  # forward, all-reduce, send or copy
    started: float
    seconds: float
    shard: int = 0


@message
class CopyKV(NamedTuple):
    """Copies KV between a cache and its host store. Outside a `Run`, it runs beside compute and gets `CopiedKV`."""

    ticket: int
    to_host: bool
    segments: Sequence[Segment]


@message
class CopiedKV(NamedTuple):
    ticket: int
    started: float  # on the monotonic clock
    seconds: float
    dma_restarts: int = 0  # how often the DMA process was replaced since the last answer
    spans: Sequence[Span] = ()  # the same copy on the other shards


class Candidate(NamedTuple):
    """The drafts for one outcome of a round."""

    position: int  # the position of the token that the target adds
    tokens: Sequence[int]  # a guess of that token, and then the drafts


class Follower(NamedTuple):
    """A sequence that goes on from the run before, whose verdict the rank will know before the engine does."""

    row: int  # its chunk's index in that run
    blocks: Sequence[int]
    until: int  # the end of the positions that it may compute
    candidates: Sequence[Candidate]

    def chunk_after(self, last: Chunk, sampled: Sequence[int]) -> Chunk | None:
        """The token that the target added to its `last` chunk, and any drafts for that outcome.

        Returns None if the sequence has failed, or may compute no further position.
        """
        drafts = last.tokens[len(last.tokens) - last.sampled + 1 :]
        accepted = next((index for index, draft in enumerate(drafts) if draft != sampled[index]), len(drafts))
        position = last.end - len(drafts) + accepted
        if (token := sampled[accepted]) == NO_TOKEN or position >= self.until:
            return None
        hits = (tokens for at, tokens in self.candidates if at == position and tokens[0] == token)
        tokens = list(next(hits, [token])[: self.until - position])
        return Chunk(tokens, position, self.blocks, len(tokens), last.rule)


@message
class Run(NamedTuple):
    """A batch, which goes through every stage. Each stage does the fields in order, and answers with `Ran`."""

    ticket: int
    swaps: Sequence[CopyKV] = ()
    chunks: Sequence[Chunk] = ()
    follows: bool = False  # On one stage, the chunks' negative tokens stand for the samples of the run before.
    placeholders: Sequence[Chunk] = ()  # One-token chunks whose token is unknown. The run waits for its `Settle`.
    masked: bool = False  # The last stage samples once it has a `MasksFor`, which comes before the next run.
    followers: Sequence[Follower] = ()  # On one stage, their chunks come after `chunks`.

    def after(self, last_chunks: Sequence[Chunk], tokens: Sequence[int]) -> "Run":
        """The run with its followers' chunks, given the chunks of the run before and all that those sampled."""
        sampled = SampledTokens(tokens).by_chunk(last_chunks)
        chunks = (each.chunk_after(last_chunks[each.row], sampled[each.row].tokens) for each in self.followers)
        return self._replace(chunks=[*self.chunks, *filter(None, chunks)], followers=())


@message
class Settle(NamedTuple):
    """Completes the last run: which of its placeholders are wanted after all, each with its position and token."""

    rows: Sequence[int]
    positions: Sequence[int]
    tokens: Sequence[int]

    def chunks(self, placeholders: Sequence[Chunk]) -> list[Chunk]:
        return [Chunk([token], position, *placeholders[row][2:]) for row, position, token in zip(*self, strict=True)]


@message
class Draft(NamedTuple):
    """Runs the drafter, which is on the first rank. `Drafted` answers it."""

    ticket: int
    drafting: Drafting


@message
class ReadFeatures(NamedTuple):
    """Asks a pipeline's last stage for features that it has finished, at once. `Features` answers it."""

    slots: Sequence[int]


@message
class Features(NamedTuple):
    data: bytes  # [slots, hidden_size]


@message
class Drafted(NamedTuple):
    ticket: int
    started: float  # The three times mean what they do in `Ran`.
    seconds: float
    busy_seconds: float
    drafts: Sequence[Proposal]  # by chunk, and then by guess


class Round(NamedTuple):
    """Drafts and verifies in one graph, within the sizes that `Loaded` gave. `Verified` answers it."""

    rows: Sequence[RoundRow]
    depth: int


class Verified(NamedTuple):
    started: float  # The three times mean what they do in `Ran`.
    seconds: float
    busy_seconds: float
    results: Sequence[RoundResult]  # by row


@message
class MasksFor(NamedTuple):
    ticket: int  # the ticket of the run that waits for these masks
    masks: Masks


@message
class Ran(NamedTuple):
    ticket: int
    stage: int
    started: float  # on the monotonic clock
    seconds: float  # the time of the forward and its sampling
    busy_seconds: float  # that time, less any in which the device is known to have waited
    dma_restarts: int = 0
    swaps: Sequence[CopiedKV] = ()
    sampled: SampledTokens = SampledTokens()  # from the last stage
    early_drafts: EarlyDrafts = EarlyDrafts()  # from a first stage with an adapter
    tapped: bytes = b""  # [rows, hidden_size], from the stage that holds the tapped layer
    spans: Sequence[Span] = ()  # the first shard's transfers to other ranks, and all that the other shards did


@message
class ProfileRun(NamedTuple):
    """Times a forward of made-up rows on each stage, which overwrites the first blocks. `Ran` answers it."""

    ticket: int
    rows: int
    draft: bool = False  # whether to time the drafter, and not the target
    context: int = 0  # Above 0, each row is a request of its own, with this many positions before it.


@message
class LoadInPlace(NamedTuple):
    """Reloads the tensors that have new values in the model's update file. `LoadedInPlace` answers it."""

    changed: Sequence[str]


@message
class LoadedInPlace(NamedTuple):
    """A rank has reloaded its changed tensors."""


@message
class Loaded(NamedTuple):
    """The executor is ready: at first, and again after each `Lost`."""

    kv_tokens: int  # the tokens that the cache could keep in every layer
    description: str
    dma_placement: str | None
    most_in_a_round: Sequence[int] = ()  # the most sequences of a `Round`, by its depth


Command = Run | Draft | Round | Settle | MasksFor | CopyKV | ProfileRun
Event = Ran | Drafted | Features | Verified | CopiedKV | Loaded | LoadedInPlace | Lost


class Executor(Protocol):
    """One model on stages × shards. Every rank gets every command that concerns it, and does them in order."""

    stages: int
    loaded: Loaded
    asynchronous: bool  # whether `submit` returns while the device still computes

    def submit(self, command: Command) -> None: ...

    def collect(self, wait: bool = True) -> list[Event]:
        """The events since the last call. With `wait`, there is at least one."""

    def draft(self, command: Draft) -> Drafted | None:
        """Runs the drafter and waits. None if the ranks were lost; commands are dropped until `Lost` is collected."""

    def load_in_place(self, command: LoadInPlace) -> None:
        """Reloads tensors and waits. Ranks that are lost meanwhile are replaced by ones that load the new values."""

    def close(self) -> None: ...
