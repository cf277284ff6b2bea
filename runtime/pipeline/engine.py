"""The engine for a model split into stages: it carries the schedule's batches to the executor, and results back."""

from collections import defaultdict
from collections.abc import Callable
from collections.abc import Sequence as Items

from runtime.curves import CostCurve
from runtime.engine.masking import masks_for
from runtime.engine.observer import Observer
from runtime.engine.sequence import Sequence
from runtime.executor.commands import Command, Executor, Ran, Refill
from runtime.executor.processes.supervisor import Lost
from runtime.model.chunk import EarlyDrafts
from runtime.pipeline.schedule import Batch, PipelineSchedule, Results


class PipelineEngine:
    def __init__(
        self,
        executor: Executor,
        schedule: PipelineSchedule,
        tick_cost: CostCurve | None,
        observer: Observer,
        description: str,
    ) -> None:
        """It keeps `tick_cost` up to date, for the selector and lookahead."""
        self.executor, self.schedule, self.scheduler = executor, schedule, schedule.scheduler
        self._tick_cost, self._observer, self.description = tick_cost, observer, description
        self.stats = self.scheduler.stats
        self.capacity, self.concurrency = self.scheduler.capacity, self.scheduler.max_seqs
        self._answers: dict[int, dict[int, Ran]] = defaultdict(dict)  # by ticket, then stage

    @property
    def kv_usage(self) -> float:
        return self.scheduler.pool.usage

    def add(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)

    def step(self) -> list[Sequence]:
        """Ends one tick and begins the next, so the caller's work on text is done while the devices compute."""
        schedule = self.schedule
        if ahead := schedule.prepare():
            self._submit(schedule.plan(ahead=True))
        if (results := self._wait_for_results()) is None:
            return []
        self._submit(schedule.settle(results))
        self._note(finished := schedule.batches[-1])
        advanced = schedule.end_tick(results)
        if not ahead:
            self._submit(schedule.plan(ahead=False))
        schedule.begin_tick()
        self._learn(finished)
        self._send_masks(schedule.batches[0])
        return advanced

    def _send_masks(self, batch: Batch) -> None:
        """They are made while the first stage computes, and the last one needs them."""
        if batch.run and batch.run.masked:
            self.executor.submit(masks_for(batch.run.ticket, batch.work))

    def _collect_while(self, missing: Callable[[], bool]) -> bool:
        """False if the ranks were lost."""
        while True:
            for event in self.executor.collect(wait=missing()):
                if isinstance(event, Lost):
                    self._answers.clear()
                    self.schedule.lose_all()
                    return False
                if isinstance(event, Ran):
                    self._answers[event.ticket][event.stage] = event
            if not missing():
                return True

    def _submit(self, command: Command | None) -> None:
        if command is not None:
            self.executor.submit(command)

    def _wait_for_results(self) -> Results | None:
        """None if the ranks were lost."""
        first, last, stages = self.schedule.batches[0], self.schedule.batches[-1], self.executor.stages
        of_first = self._answers[first.run.ticket] if first.run and first.guesses else None
        of_last = self._answers[last.run.ticket] if last.run else None

        def missing() -> bool:
            return (of_first is not None and 0 not in of_first) or (of_last is not None and len(of_last) < stages)

        if not self._collect_while(missing):
            return None
        drafts = of_first[0].early_drafts if of_first else EarlyDrafts()
        return Results(drafts, of_last[stages - 1].draws) if of_last else Results(drafts)

    def _note(self, batch: Batch) -> None:
        if batch.run and batch.work:
            for ran in self._answers[batch.run.ticket].values():
                self._observer.ran(batch.work, batch.run, ran)

    def _learn(self, batch: Batch) -> None:
        if batch.run is None:
            return
        answers, chunks = self._answers.pop(batch.run.ticket), [item.chunk for item in batch.work]
        slowest = max(ran.seconds for ran in answers.values())
        if chunks and (speculator := self.schedule.speculator):
            speculator.learn_forward(chunks, slowest)
        elif chunks and self._tick_cost and not batch.prefill_rows:
            self._tick_cost.observe(len(chunks), slowest)

    def renew(self, changed: Items[str]) -> None:
        self.scheduler.pool.forget_prefixes()
        if self.schedule.speculator:
            self.schedule.speculator.forget_prefixes()
        if changed:
            self.executor.refill(Refill(changed))

    def close(self) -> None:
        self.executor.close()
