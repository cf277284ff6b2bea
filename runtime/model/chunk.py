"""What a scheduler asks of a model, and what comes back. Plain values, so they cross processes as they are."""

from collections.abc import Sequence
from itertools import accumulate, islice, pairwise
from typing import NamedTuple

from runtime.model.sampling.rule import SamplingRule
from runtime.paged_kv.groups import GroupBlocks

LENGTH_THRESHOLDS = (4, 8, 16, 32, 64)  # A length predictor says whether an answer ends within each of these.


class Chunk(NamedTuple):
    """One sequence's share of a forward: positions [start, start + len(tokens)).

    A negative token is one that the host has not read back: an index from the end of the device
    tensor `last_samples` that is passed beside the chunks.
    """

    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]  # the block table of the first cache group, which has every position
    sampled: int = 0  # Each of this many last rows samples the token after it.
    rule: SamplingRule = SamplingRule()
    history: Sequence[int] = ()  # for penalties: the tokens just before `start` that the device does not have yet
    scored: Sequence[int] = ()  # prompt tokens whose logprobs are wanted, from position `scored_from`
    scored_from: int = 0
    other_groups: Sequence[GroupBlocks] = ()  # the block tables of any further cache groups

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Masks(NamedTuple):
    """The tokens that each of a forward's samples may be. A mask has a bit for each token, in whole 32-bit words."""

    chosen: Sequence[int]  # for each sample: its index in `distinct`, or -1 for no mask
    distinct: Sequence[bytes]


def mask_bytes(vocab_size: int) -> int:
    """The size of one mask."""
    return -(-vocab_size // 32) * 4


class TokenScore(NamedTuple):
    """A token's raw logprob and rank, and the likeliest tokens at its position."""

    logprob: float
    rank: int
    top_tokens: Sequence[int]
    top_logprobs: Sequence[float]


class SampledTokens(NamedTuple):
    """The results of one chunk, or those of a whole batch, end to end."""

    tokens: Sequence[int] = ()
    scores: Sequence[TokenScore] = ()
    prompt_scores: Sequence[TokenScore] = ()

    def by_chunk(self, chunks: Sequence[Chunk]) -> list["SampledTokens"]:
        """Splits a batch's results into those of each of its chunks."""
        tokens, scores, prompt_scores = self
        ends = accumulate([chunk.sampled for chunk in chunks], initial=0)
        results = [SampledTokens(tokens[start:end]) for start, end in pairwise(ends)]
        if not (scores or prompt_scores):
            return results
        unread_scores = iter(scores)
        unread_prompt_scores = iter(prompt_scores)
        for index, chunk in enumerate(chunks):
            own_scores = list(islice(unread_scores, chunk.sampled)) if chunk.rule.logprobs is not None else []
            own_prompt_scores = list(islice(unread_prompt_scores, len(chunk.scored)))
            results[index] = SampledTokens(results[index].tokens, own_scores, own_prompt_scores)
        return results


class Guesses(NamedTuple):
    """Asks for drafts after each of the likeliest tokens that a target may add to a chunk that it is verifying."""

    counts: Sequence[int] = ()  # the tokens to guess for each of the chunk's sampled rows
    until: int = 0  # the end of the positions that may be drafted

    def depth_at(self, position: int, depth: int) -> int:
        """The drafts that follow a guess at `position`: `depth`, or as many as fit before `until`."""
        return min(depth, self.until - 1 - position)

    def by_position(self, chunk: Chunk, depth: int) -> list[tuple[int, int, int]]:
        """For each sampled row: the position of its guesses, their count, and the drafts that follow each."""
        positions = enumerate(self.counts, chunk.end - chunk.sampled + 1)
        return [(position, count, self.depth_at(position, depth)) for position, count in positions]


class Drafting(NamedTuple):
    """Asks a drafter for `depths[i]` tokens after `chunks[i]`, or after each of its guesses.

    The answer has a proposal for each chunk, and then one for each guess, which begins with the guessed token.
    """

    chunks: Sequence[Chunk]
    depths: Sequence[int]
    feature_slots: Sequence[int] = ()  # for a head: where the target keeps the features of the chunks' positions
    guesses: Sequence[Guesses] = ()  # for each chunk, if any has some
    spare_blocks: Sequence[int] = ()  # for the guesses' own KV
    features: bytes = b""  # what is in those slots, if a pipeline's last stage has had to send it

    @property
    def proposals(self) -> int:
        """The number of proposals in the answer."""
        return len(self.chunks) + sum([sum(guesses.counts) for guesses in self.guesses])


class Proposal(NamedTuple):
    """A proposer's drafts for one sequence, each with the probability that the proposer gave it."""

    tokens: Sequence[int] = ()
    probabilities: Sequence[float] = ()


class RoundRow(NamedTuple):
    """One sequence's share of a whole round. The device adds what an earlier, unread round has gained."""

    length: int  # the sequence's committed tokens, as far as the host knows
    recent: Sequence[int]  # the last committed tokens, as many as the drafter usually reads
    earlier_row: int  # the sequence's row in the unread round, or -1
    blocks: Sequence[int]
    draft_blocks: Sequence[int]
    rule: SamplingRule
    other_groups: Sequence[GroupBlocks] = ()
    draft_other_groups: Sequence[GroupBlocks] = ()
    hints: Sequence[int] = ()  # what prompt lookup expects after `recent`
    overrules_below: float = 0.0  # While the hints come true, they replace drafts of a lower probability.


class RoundResult(NamedTuple):
    """What a whole round gives for one sequence."""

    own_drafts: Proposal  # what the drafter made
    drafts: Sequence[int]  # what was verified: the drafter's tokens, or hints in their place
    sampled: Sequence[int]  # the target's tokens, one more than the drafts


class EarlyDrafts(NamedTuple):
    """An adapter's drafts of what the last stage will sample: one for each chunk that samples."""

    tokens: Sequence[int] = ()
    logprobs: Sequence[float] = ()
    length_scores: Sequence[Sequence[float]] = ()  # [chunks, LENGTH_THRESHOLDS]; empty without a length predictor
