"""What a scheduler asks of a model, and what comes back. Plain values, so they cross processes as they are."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class SamplingRule(NamedTuple):
    """How one sequence's tokens are drawn. With the position, it is all that a draw depends on."""

    noise_seed: int = 0  # 64 bits
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    prompt_len: int = 0
    banned: Sequence[int] = ()  # tokens that cannot be drawn before position `banned_until`
    banned_until: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    @property
    def penalised(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


class Chunk(NamedTuple):
    """One sequence's share of a forward: positions [start, start + len(tokens)).

    A negative token is one that the host has not read back: an index from the end of the device
    tensor `unread` that is passed beside the chunks.
    """

    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]
    sampled: int = 0  # this many last rows each draw the token after them
    rule: SamplingRule = SamplingRule()
    history: Sequence[int] = ()  # the tokens before `start`, if the rule is penalised
    scored: Sequence[int] = ()  # prompt tokens whose logprobs are wanted, from position `scored_from`
    scored_from: int = 0

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class TokenScore(NamedTuple):
    """A token's raw logprob and rank, and the likeliest tokens at its position."""

    logprob: float
    rank: int
    top_tokens: Sequence[int]
    top_logprobs: Sequence[float]


class Draws(NamedTuple):
    """A chunk's results."""

    tokens: Sequence[int] = ()
    scores: Sequence[TokenScore] = ()
    prompt_scores: Sequence[TokenScore] = ()


def chunk_from_message(fields: list[Any]) -> Chunk:
    """Named tuples arrive from another process as lists."""
    chunk = Chunk(*fields)
    return chunk._replace(rule=SamplingRule(*chunk.rule))


def draws_from_message(fields: list[Any]) -> Draws:
    tokens, *scores = fields
    return Draws(tokens, *([TokenScore(*score) for score in part] for part in scores))
