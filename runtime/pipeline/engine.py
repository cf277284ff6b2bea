"""The engine for a model split into stages: it drives the executor tick by tick."""

import time

from runtime.engine.costs import CostCurve
from runtime.engine.observer import Observer
from runtime.engine.sequence import Sequence
from runtime.errors import EngineError
from runtime.executor.commands import Executor, Ran, Run
from runtime.executor.processes.supervisor import Lost
from runtime.pipeline.schedule import PipelineSchedule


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
        self._failure: EngineError | None = None  # met while removing a sequence, for the next step to report

    def add(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        if self._failure is None:
            try:
                self._drain()
            except EngineError as error:
                self._failure = error

    def step(self) -> list[Sequence]:
        if self._failure:
            raise self._failure
        advanced = self._tick()
        self._drain()
        return advanced

    def _drain(self) -> None:
        """An idle engine gets no steps, and a send that NCCL cannot match spins on the GPU until it times out."""
        while self.schedule.in_transit and not (self.scheduler.running or self.scheduler.waiting):
            self._tick()

    def _run(self, runs: dict[int, Run]) -> dict[int, Ran] | None:
        """By stage. None if the ranks were lost."""
        for stage, run in runs.items():
            self.executor.submit(run, stage)
        answers: dict[int, Ran] = {}
        while True:
            for event in self.executor.collect(wait=bool(runs)):
                if isinstance(event, Lost):
                    return None
                if isinstance(event, Ran):
                    answers[event.ticket] = event
            if len(answers) == len(runs):
                return {stage: answers[run.ticket] for stage, run in runs.items()}

    def _tick(self) -> list[Sequence]:
        schedule, started = self.schedule, time.monotonic()
        every = schedule.begin_tick()
        runs = {stage: run for stage, run in enumerate(every) if run.swaps or run.chunks or run.incoming_rows}
        if (answers := self._run(runs)) is None:
            schedule.lose_all()
            return []
        for stage, ran in answers.items():  # on this machine's clock, since ranks may be on others
            self._observer.ran(f"stage {stage}", schedule.work_on(stage), runs[stage], ran, started)
        first, last = answers.get(0), answers.get(len(every) - 1)
        if first and first.unread:
            schedule.read_drafts(first.unread)
        advanced = schedule.end_tick(first.early_drafts if first else (), last.draws if last else ())
        self._learn(every, answers, time.monotonic() - started)
        return advanced

    def _learn(self, runs: list[Run], answers: dict[int, Ran], tick_seconds: float) -> None:
        if speculator := self.schedule.speculator:
            if runs[0].drafting:
                speculator.learn_drafting(runs[0].drafting, answers[0].drafting_seconds)
            if runs[-1].chunks:
                speculator.learn_forward(runs[-1].chunks, answers[len(runs) - 1].seconds)
            return
        rows = [sum(len(chunk.tokens) for chunk in run.chunks) for run in runs]
        only_decoding = sum(rows) == sum(len(run.chunks) for run in runs) > 0
        if self._tick_cost and only_decoding:
            self._tick_cost.observe(max(rows), tick_seconds)

    def close(self) -> None:
        self.executor.close()
