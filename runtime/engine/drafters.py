"""Drafters: each adds guesses to the tails of decoding sequences."""

from typing import Protocol

from runtime.engine.sequence import Sequence
from runtime.model.chunk import Chunk, Drafting
from runtime.paged_kv.block_pool import BlockPool, BlockTable


class Drafter(Protocol):
    def propose(self, allowed: dict[Sequence, int]) -> Drafting | None:
        """Adds up to the allowed number of drafts to each sequence. Negative ones come of the returned work."""

    def backlog(self, sequence: Sequence) -> int:
        """How many tokens it must read, beyond a round's usual, before it can draft for `sequence`."""

    def lose_all(self) -> None:
        """The executor has lost its KV."""


class NgramDrafter:
    """Prompt lookup."""

    def propose(self, allowed: dict[Sequence, int]) -> None:
        for sequence, count in allowed.items():
            sequence.propose(sequence.look_up(count)[1])

    def backlog(self, sequence: Sequence) -> int:
        return 0

    def lose_all(self) -> None:
        pass


def draft_chunk(sequence: Sequence, start: int, end: int, table: BlockTable, vocab_size: int) -> Chunk:
    """A chunk for a draft model: the target's noise, no logprobs, and no token beyond the draft's vocabulary."""
    chunk = sequence.chunk(start, end, table)
    tokens, _, blocks, sampled, rule, history, _, _ = chunk
    if rule.logprobs is None and rule.prompt_logprobs is None and not history and max(tokens) < vocab_size:
        return chunk
    tokens, history = ([min(token, vocab_size - 1) for token in part] for part in (tokens, history))
    return Chunk(tokens, start, blocks, sampled, rule._replace(logprobs=None, prompt_logprobs=None), history)


class ModelDrafter:
    """A smaller model with its own cache. It reads a sequence only once asked to draft for it."""

    def __init__(self, pool: BlockPool, max_tokens: int, context: int, vocab_size: int) -> None:
        self._pool, self._max_tokens, self._context, self._vocab_size = pool, max_tokens, context, vocab_size

    def lose_all(self) -> None:
        self._pool.forget_prefixes()

    def backlog(self, sequence: Sequence) -> int:
        table = sequence.tables.get(self._pool)
        return max(0, sequence.committed - 2 - (table.computed if table else 0))

    def propose(self, allowed: dict[Sequence, int]) -> Drafting | None:
        pool, budget = self._pool, self._max_tokens
        sequences, chunks, depths = [], [], []
        for sequence in sorted(allowed, key=self.backlog):
            # The last draft is never an input. Past its own context, the draft leaves the target to go on alone.
            depth = min(allowed[sequence], self._context + 1 - sequence.committed)
            if depth <= 0 or not budget or not self._reserve(sequence, sequence.committed + depth - 1):
                continue
            # After a fully accepted round two tokens are new, and this one forward takes both.
            table = sequence.tables[pool]
            end = min(sequence.committed, table.computed + budget)
            depth = depth if end == sequence.committed else 0
            chunks.append(draft_chunk(sequence, table.computed, end, table, self._vocab_size))
            sequences.append(sequence)
            depths.append(depth)
            budget -= end - table.computed
            table.computed = end + max(0, depth - 1)
            pool.publish(table, sequence.hashes(pool.block_size))
        if not chunks:
            return None
        drafting = Drafting(chunks, depths)
        for sequence, references in zip(sequences, drafting.references(), strict=True):
            sequence.propose(references)
        return drafting

    def _reserve(self, sequence: Sequence, tokens: int) -> bool:
        pool = self._pool
        if pool in sequence.tables:
            return pool.reserve(sequence.tables[pool], tokens)
        cached = pool.cached_prefix(sequence.reusable_hashes(pool.block_size))
        if fits := pool.cost(cached, tokens) <= pool.num_free:
            sequence.tables[pool] = pool.open(cached, tokens)
        return fits
