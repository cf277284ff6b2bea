"""Drafters: each adds guesses to the tails of decoding sequences."""

from array import array
from collections.abc import Sequence as Items
from typing import Protocol

import torch
from torch import Tensor

from runtime.engine.sequence import Sequence
from runtime.model.chunk import Chunk
from runtime.model.runner import Runner
from runtime.paged_kv.block_pool import BlockPool

NGRAM_LENGTHS = (4, 3, 2)


class Drafter(Protocol):
    def propose(self, allowed: dict[Sequence, int]) -> Tensor | None:
        """Adds up to the allowed number of drafts to each sequence. Negative ones index the returned tensor."""

    def backlog(self, sequence: Sequence) -> int:
        """How many tokens it must read, beyond a round's usual, before it can draft for `sequence`."""


def look_up(tokens: list[int], count: int) -> tuple[int, list[int]]:
    """Finds where the last few tokens stood before. Returns how many matched, and `count` that followed there."""
    text = array("i", tokens).tobytes()  # so that the search runs in C
    for length in NGRAM_LENGTHS:
        pattern, end = text[-4 * length :], len(text) - 4
        while (found := text.rfind(pattern, 0, end)) >= 0:
            if found % 4 == 0:
                following = tokens[found // 4 + length :][:count]
                return length, (following * count)[:count]  # a match near the end is a loop, so it goes round
            end = found + len(pattern) - 1
    return 0, []


class NgramDrafter:
    """Prompt lookup."""

    def propose(self, allowed: dict[Sequence, int]) -> None:
        for sequence, count in allowed.items():
            sequence.propose(look_up(sequence.tokens, count)[1])

    def backlog(self, sequence: Sequence) -> int:
        return 0


def draft_chunk(sequence: Sequence, start: int, end: int, blocks: list[int], vocab_size: int) -> Chunk:
    """A chunk for a draft model: the target's noise, no logprobs, and no token beyond the draft's vocabulary."""
    chunk = sequence.chunk(start, end, blocks)
    tokens, history = ([min(token, vocab_size - 1) for token in part] for part in (chunk.tokens, chunk.history))
    return Chunk(
        tokens, start, blocks, chunk.sampled, chunk.rule._replace(logprobs=None, prompt_logprobs=None), history
    )


def run_draft(runner: Runner, chunks: Items[Chunk], depths: Items[int]) -> tuple[Tensor, list[list[int]]]:
    """Drafts `depths[i]` tokens after `chunks[i]` with no read-back. Returns them, and where each chunk's are.

    A chunk samples one row if its depth is above 0, and none otherwise.
    """
    drafts: list[list[int]] = [[] for _ in chunks]
    active, unread = dict(enumerate(chunks)), None
    while True:
        tokens = runner.run(list(active.values()), unread).tokens
        # New tokens go in front, so that indices from the end stay valid.
        unread = tokens if unread is None else torch.cat([tokens, unread])
        following = {}
        for reference, index in enumerate((index for index in active if depths[index]), -len(unread)):
            drafts[index].append(reference)
            if len(drafts[index]) < depths[index]:
                chunk = active[index]
                history = [*chunk.history, *chunk.tokens] if chunk.rule.penalised else ()
                following[index] = Chunk([reference], chunk.end, chunk.blocks, 1, chunk.rule, history)
        if not (active := following):
            return unread, drafts


class ModelDrafter:
    """A smaller model with its own cache. It reads a sequence only once asked to draft for it."""

    def __init__(self, runner: Runner, pool: BlockPool, max_tokens: int) -> None:
        self.runner, self._pool, self._max_tokens = runner, pool, max_tokens

    def backlog(self, sequence: Sequence) -> int:
        table = sequence.tables.get(self._pool)
        return max(0, sequence.committed - 2 - (table.computed if table else 0))

    def propose(self, allowed: dict[Sequence, int]) -> Tensor | None:
        pool, config, budget = self._pool, self.runner.stage.config, self._max_tokens
        sequences, chunks, depths = [], [], []
        for sequence in sorted(allowed, key=self.backlog):
            # The last draft is never an input. Past its own context, the draft leaves the target to go on alone.
            depth = min(allowed[sequence], config.context + 1 - sequence.committed)
            if depth <= 0 or not budget or not self._reserve(sequence, sequence.committed + depth - 1):
                continue
            # After a fully accepted round two tokens are new, and this one forward takes both.
            table = sequence.tables[pool]
            end = min(sequence.committed, table.computed + budget)
            depth = depth if end == sequence.committed else 0
            chunks.append(draft_chunk(sequence, table.computed, end, table.blocks, config.vocab_size))
            sequences.append(sequence)
            depths.append(depth)
            budget -= end - table.computed
            table.computed = end + max(0, depth - 1)
            pool.publish(table, sequence.hashes(pool.block_size))
        if not chunks:
            return None
        unread, drafts = run_draft(self.runner, chunks, depths)
        for sequence, references in zip(sequences, drafts, strict=True):
            sequence.propose(references)
        return unread if any(depths) else None

    def _reserve(self, sequence: Sequence, tokens: int) -> bool:
        pool = self._pool
        if pool in sequence.tables:
            return pool.reserve(sequence.tables[pool], tokens)
        cached = pool.cached_prefix(sequence.reusable_hashes(pool.block_size))
        if fits := pool.cost(cached, tokens) <= pool.num_free:
            sequence.tables[pool] = pool.open(cached, tokens)
        return fits
