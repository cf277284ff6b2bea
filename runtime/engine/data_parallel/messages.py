"""What passes between the front and a replica. Each keeps its own copy of a sequence, under one number."""

from collections import abc
from typing import NamedTuple

from runtime.engine.protocol import EngineStats
from runtime.executor.processes.records import message
from runtime.model.chunk import TokenScore
from runtime.model.sampling.rule import SamplingRule
from runtime.sequences.constraints import Constraint, ConstraintSpec
from runtime.sequences.sequence import Sequence, Speculation


@message
class Ready(NamedTuple):
    capacity: int
    concurrency: int
    description: str


@message
class Take(NamedTuple):
    """A sequence, as far as it has come. All that its next token depends on is here."""

    number: int
    caller: int
    tokens: list[int]
    prompt_len: int
    max_len: int
    rule: SamplingRule
    eos_tokens: list[int]
    stop_tokens: list[int]
    prompt_scores: list[TokenScore]
    speculation: Speculation
    constraint: ConstraintSpec | None
    preamble: int
    salt: bytes

    @classmethod
    def of(cls, number: int, sequence: Sequence) -> "Take":
        return cls(
            number,
            hash(sequence.caller),
            sequence.tokens,
            sequence.prompt_len,
            sequence.max_len,
            sequence.rule,
            list(sequence.eos_tokens),
            list(sequence.stop_tokens),
            sequence.prompt_scores,
            sequence.speculation,
            sequence.constraint.spec if sequence.constraint else None,
            sequence.preamble,
            sequence.salt,
        )

    def sequence(self, constraint: Constraint | None) -> Sequence:
        sequence = Sequence(self.tokens, self.max_len, self.rule, self.eos_tokens, frozenset(self.stop_tokens))
        sequence.prompt_len, sequence.caller = self.prompt_len, self.caller
        sequence.prompt_scores, sequence.speculation = self.prompt_scores, self.speculation
        sequence.constraint, sequence.preamble = constraint, self.preamble
        sequence.salt = self.salt
        return sequence


@message
class Drop(NamedTuple):
    number: int


class Update(NamedTuple):
    """What a sequence has gained since the last one."""

    number: int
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
        sequence.speculation, sequence.last_verdict = self.speculation, self.last_verdict
        sequence.finish_reason, sequence.stop_reason = self.finish_reason, self.stop_reason
        if sequence.cached_tokens is None:
            sequence.cached_tokens = self.cached_tokens


class Mirror:
    """The replica's copy of a sequence, and how much of it the front has."""

    def __init__(self, take: Take, constraint: Constraint | None = None) -> None:
        self.number, self.sequence = take.number, take.sequence(constraint)
        self._sent_tokens = len(take.tokens)
        self._sent_prompt_scores = len(take.prompt_scores)

    def update(self) -> Update:
        sequence = self.sequence
        update = Update(
            self.number,
            sequence.tokens[self._sent_tokens : sequence.committed],
            sequence.scores,
            sequence.prompt_scores[self._sent_prompt_scores :],
            sequence.speculation,
            sequence.last_verdict,
            sequence.cached_tokens,
            sequence.finish_reason,
            sequence.stop_reason,
        )
        self._sent_tokens, self._sent_prompt_scores = sequence.committed, len(sequence.prompt_scores)
        sequence.scores = []
        return update


class Span(NamedTuple):
    """The arguments of `Trace.span`."""

    track: str
    name: str
    start: float
    seconds: float
    details: dict[str, int]


@message
class Progress(NamedTuple):
    """One step of the replica's engine."""

    updates: abc.Sequence[Update]
    stats: EngineStats
    spans: abc.Sequence[Span]
    kv_usage: float
