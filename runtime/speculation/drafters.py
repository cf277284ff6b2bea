"""A drafter's cache, as the engine keeps it: what it has read of each sequence, and what it must read next."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from runtime.executor.commands import Drafted
from runtime.model.chunk import Chunk, Drafting, Drafts
from runtime.paged_kv.manager import BlockTable, KVCacheManager
from runtime.sequences.sequence import Sequence

Ask = Callable[[Drafting], Drafted | None]  # waits for the executor. None if its ranks were lost


class Traits(NamedTuple):
    """Of a drafter, as its `ModelConfig` has them."""

    context: int
    vocab_size: int
    lead: int = 0
    usual_reading: int = 2


def draft_chunk(
    sequence: Sequence, start: int, end: int, depth: int, table: BlockTable, vocab_size: int, lead: int = 0
) -> Chunk:
    """The first chunk of `depth` drafts: the target's noise, no logprobs, and no token beyond the vocabulary.

    Its positions are those of the sequence without its first `lead` tokens.
    """
    rule, tokens = sequence.rule, sequence.tokens[lead + start : lead + end]
    sampled, history = int(lead + end == len(sequence.tokens)), []
    if sampled and sequence.reads_token_ids:
        history = sequence.tokens[lead + table.tokens_uploaded : lead + start]
        table.tokens_uploaded = end
    if history or max(tokens) >= vocab_size:
        tokens, history = ([min(token, vocab_size - 1) for token in part] for part in (tokens, history))
    if rule.logprobs is not None or rule.prompt_logprobs is not None:
        rule = rule._replace(logprobs=None, prompt_logprobs=None)
    rule = rule.without_first(lead) if lead else rule
    others = table.for_chunk(start, end, max(0, depth - 1)) if table.other_groups else ()
    return Chunk(tokens, start, table.blocks, sampled, rule, history, (), 0, others)


class ModelDrafter:
    """A smaller model with its own cache. It reads a sequence only once asked to draft for it."""

    def __init__(self, ask: Ask, cache: KVCacheManager, max_tokens: int, traits: Traits) -> None:
        self._ask, self.cache, self._max_tokens = ask, cache, max_tokens
        self.context, self._vocab_size, self.lead, self.usual_reading = traits

    def backlog(self, sequence: Sequence) -> int:
        """How many tokens it must read, beyond a round's usual, before it can draft for `sequence`."""
        table = sequence.tables.get(self.cache)
        return max(0, sequence.committed - self.lead - self.usual_reading - (table.computed if table else 0))

    def draft(self, depths: dict[Sequence, int]) -> tuple[dict[Sequence, Drafts], Drafting, float]:
        """Up to that many drafts after each sequence's tail; the work that this took, and its seconds."""
        budget, chunks, granted = self._max_tokens, {}, []
        for sequence in sorted(depths, key=self.backlog):
            # The last draft is never an input. Past its own context, the drafter leaves the target to go on alone.
            length = len(sequence.tokens) - self.lead
            depth = min(depths[sequence], self.context + 1 - length)
            if depth <= 0 or not budget or not self._reserve(sequence, length + depth - 1):
                continue
            table = sequence.tables[self.cache]
            start = length - 1 if sequence.tail else table.computed
            end = min(length, start + budget)
            end = end if sequence.tail else self.cache.chunk_end(table, end)
            budget -= end - start
            # A window may have blocks for only some of the drafts.
            granted.append(self.cache.reserve_most(table, length + depth - 1) + 1 - length if end == length else 0)
            chunks[sequence] = draft_chunk(sequence, start, end, granted[-1], table, self._vocab_size, self.lead)
            self.has_read(sequence, end + max(0, granted[-1] - 1))
        self.chunks_sent(chunks)
        drafting = self._drafting(chunks, granted)
        if not chunks or not (drafted := self._ask(drafting)):
            return {}, drafting, 0.0
        return dict(zip(chunks, drafted.drafts, strict=True)), drafting, drafted.seconds

    def chunks_sent(self, sequences: Iterable[Sequence]) -> None:
        """Frees what the drafter's cache needed only for these sequences' last chunks."""
        if not self.cache.groups.keep_all:
            tables = [sequence.tables[self.cache] for sequence in sequences]
            self.cache.chunks_sent(tables)
            self.cache.free_behind_windows(tables)

    def _drafting(self, chunks: dict[Sequence, Chunk], depths: list[int]) -> Drafting:
        return Drafting(list(chunks.values()), depths)

    def has_read(self, sequence: Sequence, positions: int) -> None:
        table = sequence.tables[self.cache]
        table.computed = positions
        self.cache.publish(table, self._block_names(sequence.hashes(self.cache.block_size)))

    def _block_names(self, hashes: list[bytes]) -> list[bytes]:
        return hashes

    def _reserve(self, sequence: Sequence, tokens: int) -> bool:
        cache = self.cache
        if cache in sequence.tables:
            return cache.reserve(sequence.tables[cache], tokens, chunk=1)
        cached = cache.cached_prefix(self._block_names(sequence.reusable_hashes(cache.block_size)))
        if fits := cache.cost(cached, tokens) <= cache.num_free:
            sequence.open_table(cache, cached, tokens)
        return fits


class FeatureDrafter(ModelDrafter):
    """It reads features beside the tokens, which lie in the target's cache."""

    def __init__(
        self, ask: Ask, cache: KVCacheManager, max_tokens: int, traits: Traits, target_cache: KVCacheManager
    ) -> None:
        super().__init__(ask, cache, max_tokens, traits)
        self._target_cache = target_cache

    def _drafting(self, chunks: dict[Sequence, Chunk], depths: list[int]) -> Drafting:
        return Drafting(list(chunks.values()), depths, [each.tables[self._target_cache].blocks for each in chunks])

    def has_read(self, sequence: Sequence, positions: int) -> None:
        """What it read with guessed features is read again, even if the tokens were right."""
        super().has_read(sequence, min(positions, sequence.committed - self.lead))

    def _block_names(self, hashes: list[bytes]) -> list[bytes]:
        """Each of its blocks ends on a token of the target's next one."""
        return hashes[1:]
