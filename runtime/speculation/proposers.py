"""The host's half of a drafter: what it has read of each sequence, and the work that makes its next drafts.

Prompt lookup and a grammar answer at once and depend on each draft, so `Speculator.join` consults them itself.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from runtime.executor.commands import Drafted
from runtime.model.chunk import Chunk, Drafting, Proposal
from runtime.paged_kv.block_pool import slots_of
from runtime.paged_kv.manager import BlockTable, KVCacheManager
from runtime.sequences.sequence import Sequence


class Proposer(Protocol):
    """A proposer never waits. Its engine runs the work that `submit` returns, and brings the answer to `collect`."""

    def submit(self, depths: dict[Sequence, int]) -> Drafting:
        """The work for up to that many drafts after each sequence's tail. It has no chunks if none can be made."""

    def collect(self, drafted: Drafted | None) -> dict[Sequence, Proposal]:
        """The proposals that are ready. There is no answer if the work was empty, or its device was lost."""

    def backlog(self, sequence: Sequence) -> int:
        """How many tokens the drafter must read, beyond a round's usual, before it can draft for `sequence`."""

    def is_usual(self, work: Drafting) -> bool:
        """Whether the work has no backlog in it, so that its time shows what a round's drafting costs."""

    def forget_prefixes(self) -> None:
        """Drops whatever was cached of earlier sequences, since the weights have changed or the device was lost."""


# The values of `draft_model` that name no model, each with the way to make its proposer. Prompt lookup needs none.
HOST_PROPOSERS: dict[str, Callable[[], Proposer | None]] = {"ngram": lambda: None}


class DrafterShape(NamedTuple):
    """All that a scheduler must know of a drafter that is a model."""

    context: int
    vocab_size: int = 2**31
    lead: int = 0  # A head does not read this many of a sequence's first tokens. Other drafters read them all.
    block: int = 0  # the rows of the one forward that makes a round's drafts; 0 if each draft takes a forward

    @property
    def drafts_until(self) -> int:
        """The end of the sequence's positions that it can draft. The last draft is never an input."""
        return self.context + self.lead + 1 - self.block

    def further_positions(self, depth: int) -> int:
        """The positions that its cache needs beyond a sequence's tokens, to make that many drafts."""
        return (self.block or depth - 1) - self.lead

    def kept_after(self, end: int, depth: int) -> int:
        """The positions whose KV stays after a chunk up to `end`. A head lacked the true features of any later ones."""
        return end if self.lead or not depth else end + depth - 1


def draft_chunk(
    sequence: Sequence, start: int, end: int, depth: int, table: BlockTable, drafter: DrafterShape, rows: int = 1
) -> Chunk:
    """The first chunk of `depth` drafts: the target's noise, no logprobs, and no token beyond the vocabulary.

    The chunk's positions are those of the sequence without the drafter's lead. At depth 0 it is only read.
    Otherwise its last `rows` are sampled.
    """
    _, vocab_size, lead, _ = drafter
    rule = sequence.rule
    tokens = sequence.tokens[lead + start : lead + end]
    sampled = rows if depth else 0
    history = []
    if sampled and sequence.reads_token_ids:
        history = sequence.tokens[lead + table.tokens_uploaded : lead + start]
        table.tokens_uploaded = end
        history = [min(token, vocab_size - 1) for token in history]
    if max(tokens) >= vocab_size:
        tokens = [min(token, vocab_size - 1) for token in tokens]
    if rule.logprobs is not None or rule.prompt_logprobs is not None:
        rule = rule._replace(logprobs=None, prompt_logprobs=None)
    rule = rule.without_first(lead) if lead else rule
    others = table.for_chunk(start, end, max(0, depth - 1)) if table.other_groups else ()
    return Chunk(tokens, start, table.blocks, sampled, rule, history, (), 0, others)


@dataclass
class ModelProposer:
    """A smaller model with its own cache. It reads a sequence only once it is asked to draft for it."""

    cache: KVCacheManager
    max_tokens: int  # the token budget of one forward
    shape: DrafterShape
    usual_reading: int  # the most tokens that it has yet to read after a round
    _submitted: list[Sequence] = field(default_factory=list, init=False)

    def backlog(self, sequence: Sequence) -> int:
        table = sequence.tables.get(self.cache)
        return max(0, sequence.committed - self.shape.lead - self.usual_reading - (table.computed if table else 0))

    def is_usual(self, work: Drafting) -> bool:
        return all(len(chunk.tokens) <= self.usual_reading for chunk in work.chunks)

    def forget_prefixes(self) -> None:
        self.cache.forget_prefixes()

    def submit(self, depths: dict[Sequence, int]) -> Drafting:
        shape = self.shape
        budget = self.max_tokens
        chunks = {}
        granted = []
        for sequence in sorted(depths, key=self.backlog):
            # Past its own context, the drafter leaves the target to go on alone.
            depth = min(depths[sequence], shape.drafts_until - len(sequence.tokens))
            positions = len(sequence.tokens) + shape.further_positions(depth)
            if depth <= 0 or not budget or not self._reserve(sequence, positions):
                continue
            table = sequence.tables[self.cache]
            length = len(sequence.tokens) - shape.lead
            start = length - 1 if sequence.tail else table.computed
            end = min(length, start + budget)
            if not sequence.tail:
                end = self.cache.chunk_end(table, end)
            budget -= end - start
            if end == length:  # A window may have blocks for only some of the drafts.
                depth -= positions - self.cache.reserve_most(table, positions)
            else:  # The drafter only reads, since it has not caught up yet.
                depth = 0
            granted.append(depth)
            chunks[sequence] = draft_chunk(sequence, start, end, depth, table, shape)
            self.has_read(sequence, shape.kept_after(end, depth))
        self._submitted = list(chunks)
        self.chunks_sent(chunks)
        return Drafting(list(chunks.values()), granted)

    def collect(self, drafted: Drafted | None) -> dict[Sequence, Proposal]:
        answers = zip(self._submitted, drafted.drafts, strict=True) if drafted else ()
        return {sequence: proposal for sequence, proposal in answers if proposal.tokens}

    def chunks_sent(self, sequences: Iterable[Sequence]) -> None:
        """Frees what the drafter's cache needed only for these sequences' last chunks."""
        if not self.cache.groups.keep_all:
            tables = [sequence.tables[self.cache] for sequence in sequences]
            self.cache.chunks_sent(tables)
            self.cache.free_behind_windows(tables)

    def has_read(self, sequence: Sequence, positions: int) -> None:
        """Notes that the drafter's cache has KV for that many of the sequence's positions."""
        table = sequence.tables[self.cache]
        table.computed = positions
        self.cache.publish(table, sequence.hashes(self.cache.block_size))

    def _reserve(self, sequence: Sequence, tokens: int) -> bool:
        cache = self.cache
        if cache in sequence.tables:
            return cache.reserve(sequence.tables[cache], tokens, chunk=1)
        cached = cache.cached_prefix(sequence.reusable_hashes(cache.block_size))
        if fits := cache.cost(cached, tokens) <= cache.num_free:
            sequence.open_table(cache, cached, tokens)
        return fits


@dataclass
class HeadProposer(ModelProposer):
    """A head, which also reads the features that lie in the target's cache."""

    target_cache: KVCacheManager

    def submit(self, depths: dict[Sequence, int]) -> Drafting:
        work = super().submit(depths)
        slots = []
        for sequence, chunk in zip(self._submitted, work.chunks, strict=True):
            slots += slots_of(sequence.tables[self.target_cache].blocks, self.cache.block_size, chunk.start, chunk.end)
        return work._replace(feature_slots=slots)
