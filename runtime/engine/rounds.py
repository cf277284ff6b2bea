"""Whole rounds, which a device drafts and verifies by itself. Each is planned while the one before runs."""

from typing import NamedTuple

from runtime.engine.recorder import RunRecorder
from runtime.engine.scheduling.scheduler import Scheduler
from runtime.executor.commands import Executor, Round, Verified
from runtime.model.chunk import RoundResult, RoundRow, SampledTokens
from runtime.sequences.sequence import Sequence
from runtime.speculation.depth import DepthChoice
from runtime.speculation.proposers import ModelProposer


class LaunchedRound(NamedTuple):
    epochs: dict[Sequence, int]  # The sequences are in the order of the round's rows.
    depth: int


class WholeRounds:
    def __init__(self, executor: Executor, scheduler: Scheduler, recorder: RunRecorder) -> None:
        assert isinstance(scheduler.speculator.proposer, ModelProposer)
        self._executor = executor
        self._scheduler = scheduler
        self._recorder = recorder
        self._speculator = scheduler.speculator
        self._proposer = scheduler.speculator.proposer

    def launch(self, choice: DepthChoice, unread: LaunchedRound | None) -> LaunchedRound | None:
        """Submits a round for all running sequences, after the `unread` one. None if it cannot be a whole round."""
        sequences = self._scheduler.running
        unknown = unread.depth + 1 if unread else 0  # The unread round may commit up to this many tokens.
        if not self._can_run_as_one_graph(sequences, choice) or all(each.room < unknown for each in sequences):
            return None
        if not all(self._reserve(sequence, sequence.committed + unknown, choice.depth) for sequence in sequences):
            return None
        if self._scheduler.has_swaps:  # Only a step in parts can first save the blocks that were evicted for these.
            return None
        earlier_rows = {sequence: row for row, sequence in enumerate(unread.epochs if unread else ())}
        rows = [self._row(sequence, earlier_rows.get(sequence, -1), unknown + choice.depth) for sequence in sequences]
        self._executor.submit(Round(rows, choice.depth))
        return LaunchedRound({sequence: sequence.epoch for sequence in sequences}, choice.depth)

    def _can_run_as_one_graph(self, sequences: list[Sequence], choice: DepthChoice) -> bool:
        """Whether this batch's drafting and verification can be replayed as one CUDA graph.

        A probe cannot, since it times the two separately. Lookup's long copies have more rows than any graph.
        """
        scheduler = self._scheduler
        if choice.probing or not 0 < len(sequences) <= self._executor.loaded.most_in_a_round[choice.depth]:
            return False
        if not scheduler.admits_none() or len(scheduler.may_draft(sequences)) < len(sequences):
            return False
        if choice.is_adaptive and all(map(self._speculator.lookup_is_sure, sequences)):
            return False
        return all(map(self._needs_no_host, sequences))

    def _needs_no_host(self, sequence: Sequence) -> bool:
        """Whether the drafter has caught up with the sequence, and the sampling kernel alone can serve it."""
        proposer = self._proposer
        is_long_enough = sequence.committed >= proposer.shape.lead + proposer.usual_reading
        is_caught_up = is_long_enough and proposer.cache in sequence.tables and not proposer.backlog(sequence)
        return is_caught_up and not (sequence.constraint or sequence.rule.needs(sequence.committed))

    def _reserve(self, sequence: Sequence, committed: int, depth: int) -> bool:
        """Reserves blocks in both caches. The device does not know where a sequence ends, so it may pass `max_len`."""
        shape = self._proposer.shape
        wanted = {self._scheduler.cache: committed + depth, self._proposer.cache: committed + max(depth, shape.block)}
        fits = max(wanted.values()) <= shape.context  # The target's context is at least as long.
        return fits and all(cache.reserve(sequence.tables[cache], tokens) for cache, tokens in wanted.items())

    def _row(self, sequence: Sequence, earlier_row: int, most_ahead: int) -> RoundRow:
        """The sequence's share of a round whose inputs end at most `most_ahead` tokens past the committed ones."""
        table = sequence.tables[self._scheduler.cache]
        draft_table = sequence.tables[self._proposer.cache]
        recent = sequence.tokens[-self._proposer.usual_reading :]
        row = RoundRow(sequence.committed, recent, earlier_row, table.blocks, draft_table.blocks, sequence.rule)
        if table.other_groups or draft_table.other_groups:
            span = sequence.committed - len(recent), sequence.committed + most_ahead
            row = row._replace(other_groups=table.for_range(*span), draft_other_groups=draft_table.for_range(*span))
        length, copies = self._speculator.look_up(sequence, most_ahead)
        if not copies:
            return row
        threshold = self._speculator.estimator.overrules_below(length, sequence.greedy)
        return row._replace(hints=copies, overrules_below=threshold)

    def collect(self, launched: LaunchedRound) -> list[Sequence]:
        """Waits for a round, and returns the sequences that advanced."""
        (verified,) = self._executor.collect()
        assert isinstance(verified, Verified)
        advanced = []
        for (sequence, epoch), result in zip(launched.epochs.items(), verified.results, strict=True):
            if epoch == sequence.epoch:
                self._commit(sequence, result)
                advanced.append(sequence)
        self._recorder.verified(verified, launched.depth)
        if controller := self._speculator.controller:
            self._speculator.learn_acceptance()
            controller.observe_round(len(launched.epochs), launched.depth, verified.seconds)
        return advanced

    def _commit(self, sequence: Sequence, result: RoundResult) -> None:
        """Does the host's accounts for a round that has run, in the steps that a round in parts would take."""
        chosen = result.drafts[: sequence.room]
        self._speculator.join(sequence, result.own_drafts, len(chosen), chosen=chosen)
        shape = self._proposer.shape
        self._proposer.has_read(sequence, shape.kept_after(sequence.committed - shape.lead, sequence.tail))
        self._proposer.chunks_sent([sequence])
        (work,) = self._scheduler.issue({sequence: 1 + sequence.tail})
        self._speculator.verify(sequence, work.chunk, SampledTokens(result.sampled[: work.chunk.sampled]))
        if sequence.finish_reason:
            self._scheduler.remove(sequence)
