"""The engine for a model split into stages. It carries the schedule's batches to the executor, and results back."""

from collections import defaultdict

from runtime.costs import CostModel
from runtime.engine.base import BaseEngine
from runtime.engine.recorder import RunRecorder
from runtime.executor.commands import Command, Executor, Ran
from runtime.executor.processes.supervisor import Lost
from runtime.model.chunk import EarlyDrafts
from runtime.pipeline.scheduler import PipelineScheduler, Results
from runtime.sequences.sequence import Sequence


class PipelineEngine(BaseEngine):
    def __init__(
        self,
        executor: Executor,
        pipeline: PipelineScheduler,
        recorder: RunRecorder,
        description: str,
        costs: CostModel | None,
    ) -> None:
        super().__init__(executor, pipeline.scheduler, recorder, description, costs)
        self.pipeline = pipeline
        self._answers: dict[int, dict[int, Ran]] = defaultdict(dict)  # by ticket, then stage

    def step(self) -> list[Sequence]:
        """Ends one tick and begins the next, so the caller's work on text is done while the devices compute."""
        pipeline = self.pipeline
        if ahead := pipeline.prepare():
            self._submit(pipeline.plan(ahead=True))
        if (results := self._wait_for_results()) is None:
            return []
        self._submit(pipeline.settle(results))
        finished = pipeline.batches[-1]
        answers = self._answers.pop(finished.run.ticket).values() if finished.run else ()
        if finished.run and finished.work:
            for ran in answers:
                self._recorder.ran(finished.work, finished.run, ran)
        advanced = pipeline.end_tick(results)
        if not ahead:
            self._submit(pipeline.plan(ahead=False))
        pipeline.begin_tick()
        self._learn(finished.work, max([ran.seconds for ran in answers], default=0.0))
        self._send_masks(pipeline.batches[0].run, pipeline.batches[0].work)
        return advanced

    def _submit(self, command: Command | None) -> None:
        if command is not None:
            self.executor.submit(command)

    def _wait_for_results(self) -> Results | None:
        """Waits for the first stage's drafts and for the last stage's batch. None if the ranks were lost."""
        first = self.pipeline.batches[0]
        last = self.pipeline.batches[-1]
        stages = self.executor.stages
        of_first = self._answers[first.run.ticket] if first.run and first.drafts else None
        of_last = self._answers[last.run.ticket] if last.run else None

        def missing() -> bool:
            lacks_drafts = of_first is not None and 0 not in of_first
            lacks_a_stage = of_last is not None and len(of_last) < stages
            return lacks_drafts or lacks_a_stage

        while True:
            for event in self.executor.collect(wait=missing()):
                if isinstance(event, Lost):
                    self._answers.clear()
                    self.pipeline.preempt_all()
                    return None
                if isinstance(event, Ran):
                    self._answers[event.ticket][event.stage] = event
            if not missing():
                drafts = of_first[0].early_drafts if of_first else EarlyDrafts()
                return Results(drafts, of_last[stages - 1].sampled) if of_last else Results(drafts)
