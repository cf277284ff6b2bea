"""One sample being generated: committed tokens, a tentative tail, the stop rules and verification."""

import math
import operator
from collections import abc
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from runtime.errors import DEAD_END, NO_TOKEN
from runtime.model.chunk import Chunk, SampledTokens, TokenScore
from runtime.model.sampling.rule import SamplingRule
from runtime.paged_kv.block_pool import chain_hash
from runtime.paged_kv.manager import BlockTable, KVCacheManager
from runtime.sequences.constraints import Constraint, Output
from runtime.sequences.ngrams import NgramIndex

LEAST_PRIORITY = -(2**62)  # No request can ask for a more urgent priority.
MOST_FORCED = 32  # A round has at most this many forced tokens.
TURN_OPENING = 8  # A chat template may write this many of a prompt's last tokens differently in the next turn's prompt.

# A draft's token; its chance of acceptance, given the drafts before it; and what the estimator needs to learn from it.
Estimate = tuple[int, float, Any]


@dataclass(slots=True)
class Speculation:
    """How a sequence's drafts fared."""

    rounds: int = 0
    draft_tokens: int = 0
    verified_drafts: int = 0  # drafts whose predecessors were all accepted
    accepted_tokens: int = 0

    def counts(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in self.__slots__}


class Sequence:
    """One of a request's samples, as every scheduler sees it. `max_len` counts the prompt and the output."""

    def __init__(
        self,
        prompt: list[int],
        max_len: int,
        rule: SamplingRule = SamplingRule(),  # noqa: B008 (immutable)
        eos_tokens: Collection[int] = (),
        stop_tokens: Collection[int] = (),
    ) -> None:
        self.tokens = list(prompt)  # The tokens past `committed` are the tail, which may still be taken back.
        self.committed = self.prompt_len = len(prompt)
        self.max_len = max_len
        self.rule = rule
        self.greedy = rule.greedy
        self.reads_token_ids = rule.reads_token_ids
        self.preamble = 0  # how many of its first tokens other requests are likely to share, as a system prompt's
        self.caller: Hashable = None  # An engine's slots are shared fairly among callers.
        self.priority = 0  # A lower priority is more urgent.
        self.scheduled_at = 0.0  # when it first had a slot, on the monotonic clock. No decision depends on this.
        self.salt = b""  # the hash of its cache_salt, which sequences must share to share cached blocks
        self.eos_tokens = eos_tokens
        self.stop_tokens = stop_tokens
        self._endings = frozenset((*eos_tokens, *stop_tokens)) if stop_tokens else eos_tokens
        self.scores: list[TokenScore] = []
        self.prompt_scores: list[TokenScore] = []  # These scores begin at position 1.
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self.constraint: Constraint | None = None
        self.estimates: dict[int, Estimate] = {}  # by position, also for drafts that were trimmed from the tail
        self.tables: dict[KVCacheManager, BlockTable] = {}  # its table in every cache that holds it
        self.epoch = 0  # The results of work that was issued under an earlier epoch are stale.
        self.is_resuming = False  # A sequence resumes from its preemption until it next commits a token.
        self.cached_tokens: int | None = None  # the prefix-cache hit at its first admission
        self.speculation = Speculation()
        self.ends_within = 0, 0.0  # a length predictor's bound on the remaining tokens, and that bound's precision
        self.last_verdict = False, False  # whether the last committed position had a draft, and whether it was right
        self.ngrams = NgramIndex()  # The index stays empty until prompt lookup first asks.
        self._hashes: list[bytes] = []

    @property
    def tail(self) -> int:
        return len(self.tokens) - self.committed

    @property
    def room(self) -> int:
        """How much the tail may grow. The last position is never an input, so it needs no draft and no KV."""
        return self.max_len - 1 - len(self.tokens)

    @property
    def unscored_from(self) -> int | None:
        """The first prompt position whose logprob is wanted and missing."""
        if self.rule.prompt_logprobs is None or len(self.prompt_scores) + 1 >= self.prompt_len:
            return None
        return len(self.prompt_scores) + 1

    def hashes(self, block_size: int) -> list[bytes]:
        """The hashes of the blocks that committed tokens fill. Every prefix cache, and the router, goes by these."""
        for start in range(len(self._hashes) * block_size, self.committed - block_size + 1, block_size):
            previous = self._hashes[-1] if self._hashes else self.salt
            self._hashes.append(chain_hash(previous, self.tokens[start : start + block_size]))
        return self._hashes

    def reusable_hashes(self, block_size: int) -> list[bytes]:
        """The hashes of the blocks that a cache may supply. Every row whose logits are wanted has to be computed."""
        first_with_logits = (self.unscored_from or self.committed) - 1
        return self.hashes(block_size)[: first_with_logits // block_size]

    def open_table(self, cache: KVCacheManager, cached: abc.Sequence[bytes], tokens: int) -> BlockTable:
        """Gives the sequence a table for `tokens` positions, which starts after the `cached` prefix."""
        table = self.tables[cache] = cache.open(cached, tokens)
        likely_branches = self.preamble, self.prompt_len - TURN_OPENING
        cache.expect_branches(table, self.reusable_hashes(cache.block_size), likely_branches)
        return table

    def chunk(self, start: int, end: int, table: BlockTable) -> Chunk:
        """The work for positions [start, end), which must then run. It samples from the last committed token on."""
        rule = self.rule
        first_sampled = start if start >= self.committed else self.committed - 1
        sampled = end - first_sampled if end > first_sampled else 0
        history: abc.Sequence[int] = ()
        if sampled and self.reads_token_ids:
            history = self.tokens[table.tokens_uploaded : start]
            table.tokens_uploaded = end
        others = table.for_chunk(start, end) if table.other_groups else ()
        if rule.prompt_logprobs is None:
            return Chunk(self.tokens[start:end], start, table.blocks, sampled, rule, history, (), 0, others)
        scored_from = max(self.unscored_from or self.prompt_len, start + 1)
        scored = self.tokens[scored_from : min(end + 1, self.prompt_len)]
        return Chunk(self.tokens[start:end], start, table.blocks, sampled, rule, history, scored, scored_from, others)

    def verify(self, chunk: Chunk, sampled: SampledTokens) -> bool:
        """Commits the target's tokens for as long as the tail agrees with them. Plain decoding has no tail.

        Returns False if it rejected a draft.
        """
        if sampled.prompt_scores and not self._score_prompt(sampled.prompt_scores, chunk.scored_from):
            return True
        tokens = self.tokens
        first = position = self.committed
        if sampled.tokens:
            assert chunk.start + len(chunk.tokens) - chunk.sampled + 1 == first
            self.is_resuming = False
        drafted_until = len(tokens)
        drafted = agreed = False
        for token in sampled.tokens:
            if token == NO_TOKEN:
                self._fail(position)
                break
            drafted = position < drafted_until
            agreed = drafted and tokens[position] == token
            if not agreed:
                if drafted:
                    self.committed = position
                    self.drop_tail()
                tokens.append(token)
            position += 1
            if token in self._endings or position == self.max_len:
                self._finish(token)
                break
            if not agreed:
                break
        if position == first:
            return True
        self.committed = position
        self.last_verdict = drafted, agreed
        # Each token gained was an accepted draft, except perhaps the last.
        gained = position - first
        self.speculation.rounds += first < drafted_until
        self.speculation.verified_drafts += gained if drafted else gained - 1
        self.speculation.accepted_tokens += gained if agreed else gained - 1
        if sampled.scores:
            self.scores += sampled.scores[:gained]
        return agreed or not drafted

    def _score_prompt(self, scores: abc.Sequence[TokenScore], scored_from: int) -> bool:
        """Keeps the prompt's new logprobs. If one is not a number, the sequence fails and this returns False."""
        already_kept = len(self.prompt_scores) + 1 - scored_from
        for score in scores[already_kept:]:
            if math.isnan(score.logprob):
                self._fail(position=len(self.prompt_scores) + 1)
                return False
            self.prompt_scores.append(score)
        return True

    def _output(self, end: int) -> Output:
        return Output(self.tokens, self.prompt_len, self.committed, end)

    def masks(self, chunk: Chunk) -> list[bytes]:
        """The mask for each token that the chunk samples. The chunk's own tokens must be known by now."""
        assert self.constraint is not None
        positions = range(chunk.end - chunk.sampled + 1, chunk.end + 1)
        return [self.constraint.mask(self._output(position)) for position in positions]

    def forced_from(self, position: int) -> list[int]:
        """The tokens that the grammar forces from `position` on, as many as can be drafts."""
        most = min(MOST_FORCED, self.max_len - 1 - position)
        return self.constraint.forced(self._output(position))[:most] if self.constraint and most > 0 else []

    def chances(self) -> list[float]:
        """The chance that each draft of the tail will be accepted. A forced token has no estimate, and is certain."""
        estimates = self.estimates
        conditional = [estimates[at][1] if at in estimates else 1.0 for at in range(self.committed, len(self.tokens))]
        return list(accumulate(conditional, operator.mul))

    def keep_drafts(self, count: int) -> None:
        """Trims the tail to `count` drafts, before the others have been sent for verification."""
        if count < self.tail:
            self.speculation.draft_tokens -= self.tail - count
            del self.tokens[self.committed + count :]
            self.forget_kv_from(len(self.tokens))

    def drop_tail(self) -> None:
        del self.tokens[self.committed :]
        self.estimates = {}
        self.forget_kv_from(self.committed)

    def forget_kv_from(self, position: int) -> None:
        """Rolls every cache back. The KV stays where it is, and is overwritten in time."""
        for table in self.tables.values():
            if table.computed > position:
                table.computed = position
            if table.tokens_uploaded > position:
                table.tokens_uploaded = position

    def _fail(self, position: int) -> None:
        self.finish_reason = "error"
        constraint = self.constraint if position >= self.prompt_len else None
        if constraint and (cause := constraint.dead_end(self._output(position))):
            self.stop_reason = f"{DEAD_END} beyond {position - self.prompt_len} tokens: {cause}"
            return
        self.stop_reason = (
            f"the logits for position {position} are NaN or infinite, or no token is allowed there; "
            "a weight may be damaged, or float16 may have overflowed (try bfloat16)"
        )

    def _finish(self, token: int) -> None:
        self.finish_reason = "stop" if token in self._endings else "length"
        if token in self.stop_tokens and token not in self.eos_tokens:
            self.stop_reason = token

    def end(self, keep: int, reason: str, stop_reason: str | None = None) -> None:
        """Ends the sequence from outside, after `keep` generated tokens. Any others came in its last round."""
        counts = self.speculation
        dropped = self.committed - self.prompt_len - keep
        if dropped:  # Each dropped token was an accepted draft, except perhaps the last.
            drafted, agreed = self.last_verdict
            counts.verified_drafts -= dropped - 1 + drafted
            counts.accepted_tokens -= dropped - 1 + agreed
        self.committed = self.prompt_len + keep
        self.drop_tail()
        del self.scores[keep:]
        self.finish_reason = reason
        self.stop_reason = stop_reason
