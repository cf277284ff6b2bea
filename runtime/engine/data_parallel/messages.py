"""What passes between the frontend's process and a replica's. Each has its own copy of a sequence, under one id."""

from collections import abc
from typing import NamedTuple

from runtime.engine.protocol import EngineStats
from runtime.executor.processes.records import message
from runtime.model.chunk import TokenScore
from runtime.model.sampling.rule import SamplingRule
from runtime.sequences.constraints import ConstraintSpec
from runtime.sequences.sequence import Sequence, Speculation

Span = tuple[str, str, float, float, dict[str, int]]  # the arguments of `Trace.span`


@message
class Ready(NamedTuple):
    capacity: int
    kv_tokens: int
    concurrency: int
    description: str


@message
class AddSequence(NamedTuple):
    """A sequence as far as it has come, with all that its next token depends on."""

    id: int
    caller: int
    constraint: ConstraintSpec | None
    eos_tokens: list[int]
    stop_tokens: list[int]
    # The remaining fields are copied from and to the `Sequence` attributes of the same names.
    tokens: list[int]
    prompt_len: int
    max_len: int
    rule: SamplingRule
    prompt_scores: list[TokenScore]
    speculation: Speculation
    preamble: int
    salt: bytes
    priority: int

    @classmethod
    def of(cls, id: int, sequence: Sequence) -> "AddSequence":
        constraint = sequence.constraint.spec if sequence.constraint else None
        copied = [getattr(sequence, name) for name in _COPIED]
        return cls(id, hash(sequence.caller), constraint, [*sequence.eos_tokens], [*sequence.stop_tokens], *copied)


_COPIED = AddSequence._fields[AddSequence._fields.index("tokens") :]


@message
class RemoveSequence(NamedTuple):
    id: int


class SequenceUpdate(NamedTuple):
    """What a sequence has gained in a replica since its last update."""

    id: int
    tokens: list[int]
    scores: list[TokenScore]
    prompt_scores: list[TokenScore]
    speculation: Speculation
    last_verdict: tuple[bool, bool]
    cached_tokens: int | None
    finish_reason: str | None
    stop_reason: int | str | None

    def apply(self, sequence: Sequence) -> None:
        sequence.tokens += self.tokens
        sequence.committed += len(self.tokens)
        sequence.scores += self.scores
        sequence.prompt_scores += self.prompt_scores
        sequence.speculation = self.speculation
        sequence.last_verdict = self.last_verdict
        sequence.finish_reason = self.finish_reason
        sequence.stop_reason = self.stop_reason
        if sequence.cached_tokens is None:
            sequence.cached_tokens = self.cached_tokens


class ReplicaSequence(Sequence):
    """A replica's copy of a sequence, which knows how much of itself it has reported."""

    def __init__(self, added: AddSequence) -> None:
        super().__init__(added.tokens, added.max_len, added.rule, added.eos_tokens, frozenset(added.stop_tokens))
        for name in ("caller", *_COPIED):
            setattr(self, name, getattr(added, name))
        self.id = added.id
        self._sent_tokens = self.committed
        self._sent_prompt_scores = len(self.prompt_scores)

    def take_update(self) -> SequenceUpdate:
        update = SequenceUpdate(
            self.id,
            self.tokens[self._sent_tokens : self.committed],
            self.scores,
            self.prompt_scores[self._sent_prompt_scores :],
            self.speculation,
            self.last_verdict,
            self.cached_tokens,
            self.finish_reason,
            self.stop_reason,
        )
        self._sent_tokens = self.committed
        self._sent_prompt_scores = len(self.prompt_scores)
        self.scores = []
        return update


@message
class Progress(NamedTuple):
    """The results of one step of a replica's engine."""

    updates: abc.Sequence[SequenceUpdate]
    stats: EngineStats
    spans: abc.Sequence[Span]
    kv_usage: float
