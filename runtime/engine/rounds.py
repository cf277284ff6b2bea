"""Whole rounds, which a device drafts and verifies by itself. Each is planned while the one before runs."""

from typing import NamedTuple

from runtime.engine.observer import Observer
from runtime.engine.scheduling.scheduler import Scheduler
from runtime.engine.speculator import Choice, Speculator
from runtime.executor.commands import Executor, Round, Verified
from runtime.model.chunk import RoundResult, RoundRow, SampledTokens
from runtime.sequences.sequence import Sequence


class Launched(NamedTuple):
    epochs: dict[Sequence, int]  # in the order of its rows
    depth: int


def _draws_need_the_host(sequence: Sequence) -> bool:
    """A whole round has only the sampling kernel, so it serves no feature that needs more."""
    return bool(sequence.constraint or sequence.rule.needs(sequence.committed))


class WholeRounds:
    def __init__(self, executor: Executor, scheduler: Scheduler, speculator: Speculator, observer: Observer) -> None:
        assert speculator.drafter is not None
        self._executor = executor
        self._scheduler = scheduler
        self._speculator = speculator
        self._observer = observer
        self._drafter, self._judge = speculator.drafter, speculator.judge

    def launch(self, choice: Choice, unread: Launched | None) -> Launched | None:
        """A round for all that run, after the `unread` one. None if the batch is not of a shape that allows it."""
        sequences = self._scheduler.running
        unknown = unread.depth + 1 if unread else 0
        if not self._suits(sequences, choice) or all(sequence.room < unknown for sequence in sequences):
            return None
        if not all(self._reserve(sequence, sequence.committed + unknown + choice.depth) for sequence in sequences):
            return None
        earlier_rows = {sequence: row for row, sequence in enumerate(unread.epochs if unread else ())}
        rows = [self._row(sequence, earlier_rows.get(sequence, -1), unknown + choice.depth) for sequence in sequences]
        self._executor.submit(Round(rows, choice.depth))
        return Launched({sequence: sequence.epoch for sequence in sequences}, choice.depth)

    def _suits(self, sequences: list[Sequence], choice: Choice) -> bool:
        """A probe is to time the parts. Long copies need no drafter, and have more rows than any graph."""
        scheduler = self._scheduler
        if choice.is_probe or not 0 < len(sequences) <= self._executor.loaded.most_in_a_round[choice.depth]:
            return False
        if not scheduler.admits_none() or len(scheduler.may_draft(sequences)) < len(sequences):
            return False
        if choice.token_seconds and all(map(self._judge.is_sure, sequences)):
            return False
        return all(self._is_caught_up(sequence) and not _draws_need_the_host(sequence) for sequence in sequences)

    def _is_caught_up(self, sequence: Sequence) -> bool:
        drafter = self._drafter
        is_long_enough = sequence.committed >= drafter.lead + drafter.usual_reading
        return is_long_enough and drafter.cache in sequence.tables and not drafter.backlog(sequence)

    def _reserve(self, sequence: Sequence, tokens: int) -> bool:
        """The device does not know where a sequence ends, so this may be past its `max_len`."""
        fits = tokens <= self._drafter.context  # which is within the target's
        return fits and all(cache.reserve(table, tokens) for cache, table in sequence.tables.items())

    def _row(self, sequence: Sequence, earlier_row: int, most_ahead: int) -> RoundRow:
        """Its inputs end at most `most_ahead` tokens past the committed ones."""
        table = sequence.tables[self._scheduler.cache]
        draft_table = sequence.tables[self._drafter.cache]
        end = sequence.committed + most_ahead
        recent = sequence.tokens[-self._drafter.usual_reading :]
        row = RoundRow(sequence.committed, recent, earlier_row, table.blocks, draft_table.blocks, sequence.rule)
        if table.other_groups or draft_table.other_groups:
            span = sequence.committed - len(recent), end
            row = row._replace(other_groups=table.for_range(*span), draft_other_groups=draft_table.for_range(*span))
        if not (hint := self._judge.hint(sequence)):
            return row
        _, hints = sequence.look_up(most_ahead)
        return row._replace(hints=hints, overrules_below=self._judge.overrules_below(hint, sequence.rule.greedy))

    def collect(self, launched: Launched) -> list[Sequence]:
        """The sequences that advanced."""
        (verified,) = self._executor.collect()
        assert isinstance(verified, Verified)
        advanced = []
        for (sequence, epoch), result in zip(launched.epochs.items(), verified.results, strict=True):
            if epoch == sequence.epoch:
                self._commit(sequence, result)
                advanced.append(sequence)
        self._observer.verified(verified, launched.depth)
        self._speculator.learn_round(len(launched.epochs), launched.depth, verified.seconds)
        return advanced

    def _commit(self, sequence: Sequence, result: RoundResult) -> None:
        """Takes the steps of a round in parts, after the fact."""
        self._judge.add_round(sequence, result)
        self._drafter.has_read(sequence, len(sequence.tokens) - self._drafter.lead - 1)
        self._drafter.chunks_sent([sequence])
        (work,) = self._scheduler.issue({sequence: 1 + sequence.tail})
        self._judge.verify(sequence, work.chunk, SampledTokens(result.draws[: work.chunk.sampled]))
        if sequence.finish_reason:
            self._scheduler.remove(sequence)
