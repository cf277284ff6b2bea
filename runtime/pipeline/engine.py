"""The engine for a model split into stages: it carries the conveyor's batches to the executor, and results back."""

from collections import abc, defaultdict
from collections.abc import Callable

from runtime.costs import CostCurve
from runtime.engine.masking import masks_for
from runtime.engine.observer import Observer
from runtime.executor.commands import Command, Executor, LoadInPlace, Ran
from runtime.executor.processes.supervisor import Lost
from runtime.model.chunk import EarlyDrafts
from runtime.pipeline.scheduler import MicroBatch, PipelineScheduler, Results
from runtime.sequences.sequence import Sequence


class PipelineEngine:
    def __init__(
        self,
        executor: Executor,
        conveyor: PipelineScheduler,
        tick_cost: CostCurve | None,
        observer: Observer,
        description: str,
    ) -> None:
        """It keeps `tick_cost` up to date, for the selector and lookahead."""
        self.executor, self.conveyor, self.scheduler = executor, conveyor, conveyor.scheduler
        self._tick_cost, self._observer, self.description = tick_cost, observer, description
        self.stats = self.scheduler.stats
        self.capacity, self.concurrency = self.scheduler.capacity, self.scheduler.max_seqs
        self._answers: dict[int, dict[int, Ran]] = defaultdict(dict)  # by ticket, then stage

    @property
    def kv_usage(self) -> float:
        return self.scheduler.cache.usage

    def add(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)

    def step(self) -> list[Sequence]:
        """Ends one tick and begins the next, so the caller's work on text is done while the devices compute."""
        conveyor = self.conveyor
        if ahead := conveyor.prepare():
            self._submit(conveyor.plan(ahead=True))
        if (results := self._wait_for_results()) is None:
            return []
        self._submit(conveyor.settle(results))
        self._note(finished := conveyor.batches[-1])
        advanced = conveyor.end_tick(results)
        if not ahead:
            self._submit(conveyor.plan(ahead=False))
        conveyor.begin_tick()
        self._learn(finished)
        self._send_masks(conveyor.batches[0])
        return advanced

    def _send_masks(self, batch: MicroBatch) -> None:
        """They are made while the first stage computes, and the last one needs them."""
        if batch.run and batch.run.masked:
            self.executor.submit(masks_for(batch.run.ticket, batch.work))

    def _collect_while(self, missing: Callable[[], bool]) -> bool:
        """False if the ranks were lost."""
        while True:
            for event in self.executor.collect(wait=missing()):
                if isinstance(event, Lost):
                    self._answers.clear()
                    self.conveyor.lose_all()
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
        first = self.conveyor.batches[0]
        last = self.conveyor.batches[-1]
        stages = self.executor.stages
        of_first = self._answers[first.run.ticket] if first.run and first.guesses else None
        of_last = self._answers[last.run.ticket] if last.run else None

        def missing() -> bool:
            lacks_drafts = of_first is not None and 0 not in of_first
            lacks_draws = of_last is not None and len(of_last) < stages
            return lacks_drafts or lacks_draws

        if not self._collect_while(missing):
            return None
        drafts = of_first[0].early_drafts if of_first else EarlyDrafts()
        return Results(drafts, of_last[stages - 1].draws) if of_last else Results(drafts)

    def _note(self, batch: MicroBatch) -> None:
        if batch.run and batch.work:
            for ran in self._answers[batch.run.ticket].values():
                self._observer.ran(batch.work, batch.run, ran)

    def _learn(self, batch: MicroBatch) -> None:
        if batch.run is None:
            return
        answers = self._answers.pop(batch.run.ticket)
        chunks = [item.chunk for item in batch.work]
        slowest = max(ran.seconds for ran in answers.values())
        if chunks and (speculator := self.conveyor.speculator):
            speculator.learn_forward(chunks, slowest)
        elif chunks and self._tick_cost and not batch.prefill_rows:
            self._tick_cost.observe(len(chunks), slowest)

    def renew(self, changed: abc.Sequence[str]) -> None:
        self.scheduler.cache.forget_prefixes()
        if self.conveyor.speculator:
            self.conveyor.speculator.forget_prefixes()
        if changed:
            self.executor.load_in_place(LoadInPlace(changed))

    def close(self) -> None:
        self.executor.close()
