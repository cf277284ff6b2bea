"""What the one-stage engine and a pipeline share: one executor, fed by one scheduler."""

import time
from collections import abc

from runtime.costs import CostModel
from runtime.engine.masking import masks_for
from runtime.engine.recorder import RunRecorder
from runtime.engine.scheduling.scheduler import Scheduler, Work
from runtime.executor.commands import Executor, LoadInPlace, Run
from runtime.sequences.sequence import Sequence


class BaseEngine:
    def __init__(
        self,
        executor: Executor,
        scheduler: Scheduler,
        recorder: RunRecorder,
        description: str,
        costs: CostModel | None = None,
    ) -> None:
        """The engine keeps `costs` up to date, or the depth controller's if there is one."""
        self.executor = executor
        self.scheduler = scheduler
        self.speculator = scheduler.speculator
        self.description = description
        self.stats = scheduler.stats
        self.waiting = scheduler.waiting
        self.capacity = scheduler.capacity
        self.kv_tokens = executor.loaded.kv_tokens
        self.concurrency = scheduler.max_seqs
        self._recorder = recorder
        self._costs = self.speculator.controller.target if self.speculator.controller else costs

    @property
    def kv_usage(self) -> float:
        return self.scheduler.cache.usage

    def add(self, sequence: Sequence) -> None:
        if not (self.scheduler.running or self.scheduler.waiting):
            self._recorder.host_delay.note(time.monotonic())  # An idle device was not waiting for the host until now.
        self.scheduler.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)

    def _send_masks(self, run: Run | None, work: list[Work]) -> None:
        """Makes a run's masks while the device computes its forward. The run's tokens must be known by now."""
        if run and run.masked:
            self.executor.submit(masks_for(run.ticket, work))

    def _learn(self, work: list[Work], seconds: float) -> None:
        """Learns from a forward that has been verified. Prefill rows skip the LM head, so their time is left out."""
        if self._costs and work:
            self.speculator.learn_acceptance()
            rows = sum([len(item.chunk.tokens) for item in work])
            if rows == sum([item.chunk.sampled for item in work]):
                keys = sum([item.chunk.start for item in work]) if self._costs.key_seconds else 0
                self._costs.observe(rows, seconds, keys)

    def renew(self, changed: abc.Sequence[str]) -> None:
        self.scheduler.forget_prefixes()
        if changed:
            self.executor.load_in_place(LoadInPlace(changed))

    def close(self) -> None:
        self.executor.close()
