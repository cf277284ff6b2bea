"""Drafting ahead on the drafter's device: a branch for each guessed outcome of a round that is still being verified.

A branch shares its sequence's blocks up to its guess, and has copies of its own from there. So it is one more sequence
to the kernels, and every forward serves all branches at once.
"""

from array import array
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from runtime.model.chunk import Chunk, Drafting, Guesses
from runtime.model.runner import Runner
from runtime.model.sampling.sampler import Ranking
from runtime.model.staging import upload
from runtime.paged_kv.groups import CacheGroup, GroupBlocks


class Branch(NamedTuple):
    before: Chunk  # This chunk has no tokens, and ends where the guess stands.
    depth: int  # the drafts that follow the guess
    row: int  # the row that gives the guess, among the first forward's sampled rows
    rank: int  # the guess's rank among that row's tokens


def branches_of(drafting: Drafting, groups: Sequence[CacheGroup]) -> tuple[list[Branch], list[int]]:
    """Every branch, in the order of the answer; and the copy that begins their blocks: sources, then destinations."""
    spare: Iterator[int] = iter(drafting.spare_blocks)
    branches = []
    sources: list[int] = []
    destinations: list[int] = []
    first_row = 0
    for chunk, most, guesses in zip(drafting.chunks, drafting.depths, drafting.guesses, strict=True):
        tables = [GroupBlocks(chunk.blocks), *chunk.other_groups]
        for row, (position, count, depth) in enumerate(guesses.by_position(chunk, most), first_row):
            for rank in range(count):
                own_tables = []
                for group, table in zip(groups, tables, strict=True):
                    own = list(islice(spare, group.fork_blocks(position, position + depth)))
                    own_table, copied = group.fork(table, position, own)
                    own_tables.append(own_table)
                    sources += copied
                    destinations += own[: len(copied)]
                before = Chunk((), position, own_tables[0].blocks, 1, chunk.rule, other_groups=own_tables[1:])
                branches.append(Branch(before, depth, row, rank))
        first_row += chunk.sampled
    return branches, sources + destinations


def _ranking(chunks: Sequence[Chunk], all_guesses: Sequence[Guesses]) -> Ranking:
    """A guess is never the draft at its position, since the target adds a token only where it rejects that draft."""
    excluded: list[int] = []
    for chunk in chunks:
        if chunk.sampled:
            drafts = chunk.tokens[len(chunk.tokens) - chunk.sampled + 1 :]
            excluded += [*drafts, -1]  # No draft follows the last row.
    ranks = max(count for guesses in all_guesses for count in (1, *guesses.counts))
    return Ranking(ranks, excluded)


def guess(runner: Runner, drafting: Drafting, hidden: Tensor) -> tuple[Tensor, Tensor, list[Branch]]:
    """Samples the first forward of work that has guesses, and gives each branch its KV.

    The tokens and probabilities are the first drafts of the chunks that guess nothing, and then the branches' guesses.
    """
    ranking = _ranking(drafting.chunks, drafting.guesses)
    samples = runner.sample(hidden, drafting.chunks, ranking=ranking)
    branches, copy = branches_of(drafting, runner.groups)
    if copy:
        runner.copy_blocks(copy, with_token_ids=any(chunk.rule.reads_token_ids for chunk in drafting.chunks))
    chosen = array("q")  # indices into the samples, which are [rows, ranks] flattened
    row = 0
    for chunk, guesses in zip(drafting.chunks, drafting.guesses, strict=True):
        if chunk.sampled and not guesses.counts:
            chosen.append(row * ranking.ranks)
        row += chunk.sampled
    chosen.extend(branch.row * ranking.ranks + branch.rank for branch in branches)
    indices = upload(chosen, runner.device)
    return samples.tokens[indices], samples.all_probabilities()[indices], branches
