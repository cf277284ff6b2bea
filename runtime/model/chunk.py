"""What a scheduler asks of a model, and what comes back. Plain values, so they cross processes as they are."""

from collections.abc import Sequence
from itertools import accumulate, islice
from typing import NamedTuple

from runtime.model.sampling.rule import SamplingRule
from runtime.paged_kv.groups import GroupBlocks

LENGTH_THRESHOLDS = (4, 8, 16, 32, 64)  # a length predictor says whether an answer ends within each


class Chunk(NamedTuple):
    """One sequence's share of a forward: positions [start, start + len(tokens)).

    A negative token is one that the host has not read back: an index from the end of the device
    tensor `unread` that is passed beside the chunks.
    """

    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]  # its table in the first cache group, which has every position
    sampled: int = 0  # this many last rows each draw the token after them
    rule: SamplingRule = SamplingRule()
    history: Sequence[int] = ()  # for penalties: the tokens just before `start` that this cache has not been told
    scored: Sequence[int] = ()  # prompt tokens whose logprobs are wanted, from position `scored_from`
    scored_from: int = 0
    other_groups: Sequence[GroupBlocks] = ()  # its tables in any further groups

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Masks(NamedTuple):
    """The tokens that each of a forward's draws may be. A mask has a bit for each token, in whole 32-bit words."""

    chosen: Sequence[int]  # for each draw: its mask, or -1 for none
    distinct: Sequence[bytes]


def mask_bytes(vocab_size: int) -> int:
    return -(-vocab_size // 32) * 4


class TokenScore(NamedTuple):
    """A token's raw logprob and rank, and the likeliest tokens at its position."""

    logprob: float
    rank: int
    top_tokens: Sequence[int]
    top_logprobs: Sequence[float]


class SampledTokens(NamedTuple):
    """A chunk's results; or a whole batch's, end to end."""

    tokens: Sequence[int] = ()
    scores: Sequence[TokenScore] = ()
    prompt_scores: Sequence[TokenScore] = ()

    def by_chunk(self, chunks: Sequence[Chunk]) -> list["SampledTokens"]:
        tokens, scores, prompt_scores = self
        token_ends = accumulate(chunk.sampled for chunk in chunks)
        draws = [
            SampledTokens(tokens[end - chunk.sampled : end]) for chunk, end in zip(chunks, token_ends, strict=True)
        ]
        if not (scores or prompt_scores):
            return draws
        drawn, scored = iter(scores), iter(prompt_scores)
        for index, chunk in enumerate(chunks):
            own = list(islice(drawn, chunk.sampled)) if chunk.rule.logprobs is not None else []
            draws[index] = SampledTokens(draws[index].tokens, own, list(islice(scored, len(chunk.scored))))
        return draws


class Drafting(NamedTuple):
    """Asks a drafter for `depths[i]` tokens after `chunks[i]`, which samples one row unless that is 0."""

    chunks: Sequence[Chunk]
    depths: Sequence[int]
    target_blocks: Sequence[Sequence[int]] = ()  # for a head: each chunk's table in the target's cache


class Drafts(NamedTuple):
    """A drafter's tokens for one chunk, each with the probability that it gave it."""

    tokens: Sequence[int] = ()
    probabilities: Sequence[float] = ()


class RoundRow(NamedTuple):
    """One sequence's share of a whole round. The device adds what an earlier, unread round has gained."""

    length: int  # its committed tokens, as far as the host knows
    recent: Sequence[int]  # the last of them: the drafter's usual reading
    earlier_row: int  # its place in the unread round, or -1
    blocks: Sequence[int]
    draft_blocks: Sequence[int]
    rule: SamplingRule
    other_groups: Sequence[GroupBlocks] = ()
    draft_other_groups: Sequence[GroupBlocks] = ()
    hints: Sequence[int] = ()  # what prompt lookup expects after `recent`
    overrules_below: float = 0.0  # while the hints come true, they replace drafts of a lower probability


class RoundResult(NamedTuple):
    own_drafts: Drafts  # the drafter's
    drafts: Sequence[int]  # that were verified: its own, or hints
    draws: Sequence[int]  # the target's: one more


class EarlyDrafts(NamedTuple):
    """A first stage's guesses at what the last will draw: one for each chunk that samples."""

    tokens: Sequence[int] = ()
    logprobs: Sequence[float] = ()
    length_scores: Sequence[Sequence[float]] = ()  # for each of LENGTH_THRESHOLDS; none without a predictor
