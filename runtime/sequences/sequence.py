"""One sample being generated: committed tokens, a tentative tail, the stop rules and verification."""

import math
import operator
from collections import abc
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from itertools import accumulate

from runtime.errors import DEAD_END, NO_TOKEN
from runtime.model.chunk import Chunk, SampledTokens, TokenScore
from runtime.model.sampling.rule import SamplingRule
from runtime.paged_kv.block_pool import chain_hash
from runtime.paged_kv.manager import BlockTable, KVCacheManager
from runtime.sequences.constraints import Constraint, Output
from runtime.speculation.guesses import Guess
from runtime.speculation.lookup import PromptLookup

MOST_FORCED = 32  # tokens in one round
_TURN_OPENING = 8  # a prompt's last tokens, which a chat template may write otherwise once the turn is past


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
    def __init__(
        self,
        prompt: list[int],
        max_len: int,
        rule: SamplingRule = SamplingRule(),  # noqa: B008 (immutable)
        eos_tokens: Collection[int] = (),
        stop_tokens: Collection[int] = (),
    ) -> None:
        self.tokens = list(prompt)  # those past `committed` are the tail
        self.committed = self.prompt_len = len(prompt)
        self.max_len = max_len
        self.rule = rule
        self.reads_token_ids = rule.reads_token_ids
        self.preamble = 0  # its first tokens that other requests are likely to have too, such as a system prompt's
        self.caller: Hashable = None  # seats are shared fairly among callers
        self.salt = b""  # the hash of its cache_salt. Only sequences with the same salt share cached blocks
        self.eos_tokens, self.stop_tokens = eos_tokens, stop_tokens
        self._endings = frozenset((*eos_tokens, *stop_tokens)) if stop_tokens else eos_tokens
        self.scores: list[TokenScore] = []
        self.prompt_scores: list[TokenScore] = []  # from position 1
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self.constraint: Constraint | None = None
        self.guesses: list[Guess] = []  # that the tail came of. They may go on beyond it
        self.tables: dict[KVCacheManager, BlockTable] = {}  # every cache that holds it
        self.epoch = 0  # results of work issued under an earlier one are stale
        self.cached_tokens: int | None = None  # the prefix-cache hit at its first admission
        self.speculation = Speculation()
        self.ends_within = 0, 0.0  # a length predictor's bound on the remaining tokens, and its precision
        self.last_verdict = False, False  # whether the last committed token was drafted, and rightly
        self.lookup: PromptLookup | None = None  # made when it is first asked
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
        """The names of the blocks that committed tokens fill. Every prefix cache, and the router, goes by these."""
        for start in range(len(self._hashes) * block_size, self.committed - block_size + 1, block_size):
            previous = self._hashes[-1] if self._hashes else self.salt
            self._hashes.append(chain_hash(previous, self.tokens[start : start + block_size]))
        return self._hashes

    def reusable_hashes(self, block_size: int) -> list[bytes]:
        """Those that a cache may supply: every row that gives logits has to be computed."""
        return self.hashes(block_size)[: ((self.unscored_from or self.committed) - 1) // block_size]

    def open_table(self, cache: KVCacheManager, cached: abc.Sequence[bytes], tokens: int) -> BlockTable:
        """See `KVCacheManager.open`."""
        table = self.tables[cache] = cache.open(cached, tokens)
        cache.expect_branches(
            table, self.reusable_hashes(cache.block_size), (self.preamble, self.prompt_len - _TURN_OPENING)
        )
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

    def verify(self, chunk: Chunk, draws: SampledTokens) -> bool:
        """Commits the target's draws for as long as the tail agrees with them. Plain decoding has no tail.

        Returns False if it rejected a draft.
        """
        if draws.prompt_scores and not self._score_prompt(draws.prompt_scores, chunk.scored_from):
            return True
        tokens, counts, first = self.tokens, self.speculation, self.committed
        assert not draws.tokens or chunk.start + len(chunk.tokens) - chunk.sampled + 1 == first
        drafted_until, position = len(tokens), first
        drafted = agreed = False
        for token in draws.tokens:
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
        counts.rounds += first < drafted_until
        counts.verified_drafts += gained if drafted else gained - 1
        counts.accepted_tokens += gained if agreed else gained - 1
        if draws.scores:
            self.scores += draws.scores[:gained]
        return agreed or not drafted

    def _score_prompt(self, scores: abc.Sequence[TokenScore], scored_from: int) -> bool:
        """False if one is not a number."""
        for score in scores[len(self.prompt_scores) + 1 - scored_from :]:
            if math.isnan(score.logprob):
                self._fail(position=len(self.prompt_scores) + 1)
                return False
            self.prompt_scores.append(score)
        return True

    def look_up(self, count: int) -> tuple[int, list[int]]:
        """Finds where its last few tokens stood before. Returns how many matched, and `count` that followed there."""
        self.lookup = self.lookup or PromptLookup()
        return self.lookup.find(self.tokens, self.committed, count)

    def _output(self, end: int) -> Output:
        return Output(self.tokens, self.prompt_len, self.committed, end)

    def masks(self, chunk: Chunk) -> list[bytes]:
        """One for each of the chunk's draws. Its tokens must be known by now."""
        assert self.constraint is not None
        positions = range(chunk.end - chunk.sampled + 1, chunk.end + 1)
        return [self.constraint.mask(self._output(position)) for position in positions]

    def forced_from(self, position: int) -> list[int]:
        """The tokens that its grammar forces there, as far as they can be drafts."""
        most = min(MOST_FORCED, self.max_len - 1 - position)
        return self.constraint.forced(self._output(position))[:most] if self.constraint and most > 0 else []

    def propose(self, drafts: abc.Sequence[int]) -> None:
        self.tokens += drafts
        self.speculation.draft_tokens += len(drafts)

    def add_guess(self, guess: Guess) -> None:
        self.guesses.append(guess)
        self.tokens.append(guess.token)
        self.speculation.draft_tokens += 1

    def chances(self) -> list[float]:
        """That each guess will be accepted."""
        return list(accumulate((guess.chance for guess in self.guesses), operator.mul))

    def keep_drafts(self, count: int) -> None:
        """Takes back the others, before any is verified."""
        if count < self.tail:
            self.speculation.draft_tokens -= self.tail - count
            del self.tokens[self.committed + count :]
            self.forget_kv_from(len(self.tokens))

    def drop_tail(self) -> None:
        del self.tokens[self.committed :]
        self.guesses = []
        self.forget_kv_from(self.committed)

    def forget_kv_from(self, position: int) -> None:
        """Rolls back. The KV stays where it is, and is overwritten in time."""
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
        """Ends it from outside after `keep` generated tokens. Any others came in the latest accepted run."""
        counts = self.speculation
        dropped = self.committed - self.prompt_len - keep
        if dropped:
            drafted, agreed = self.last_verdict
            counts.verified_drafts -= dropped - 1 + drafted
            counts.accepted_tokens -= dropped - 1 + agreed
        self.committed = self.prompt_len + keep
        self.drop_tail()
        del self.scores[keep:]
        self.finish_reason, self.stop_reason = reason, stop_reason
