"""The engine for one device: schedule, draft if that pays, run one forward, verify."""

from dataclasses import dataclass

import torch
from torch import Tensor

from runtime.engine.costs import Stopwatch
from runtime.engine.depth import DepthController
from runtime.engine.drafters import Drafter
from runtime.engine.scheduler import Scheduler, Work
from runtime.engine.sequence import Sequence
from runtime.engine.swapping import SwappingScheduler, run_swaps
from runtime.engine.trace import Trace
from runtime.model.runner import Runner, computing_on
from runtime.model.sampler import Samples
from runtime.workers.migration import MigratingCache


@dataclass
class _Step:
    work: list[Work]
    samples: Samples
    watch: Stopwatch
    draft_forwards: int = 0  # how many, if they can be timed as equals
    draft_rows: int = 0


class LocalEngine:
    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        trace: Trace,
        description: str,
        drafter: Drafter | None = None,
        depth: int | DepthController = 0,
        swap_cache: MigratingCache | None = None,
    ) -> None:
        self._swap_cache = swap_cache
        self.runner, self.scheduler, self.drafter, self.depth = runner, scheduler, drafter, depth
        self.stats, self.description, self._trace = scheduler.stats, description, trace
        self.capacity, self.concurrency = scheduler.capacity, scheduler.max_seqs
        # A GPU runs one step while the host schedules the next. A CPU has nothing to gain.
        self.overlap = runner.device.type == "cuda"
        self._in_flight: _Step | None = None
        self._next_depth: tuple[int, Sequence | None] | None = None

    def add(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)

    def step(self) -> list[Sequence]:
        with computing_on(self.runner.device):
            previous, self._in_flight = self._in_flight, None
            depth, probing = self._next_depth or self._choose_depth()
            self._next_depth = None
            # A drafter needs the tokens that are still on the device, and a preempted sequence would lose its own.
            if previous and (depth or self.scheduler.would_preempt()):
                self._next_depth = depth, probing
                return self._collect(previous)
            unread = previous.samples.tokens if previous and len(previous.samples.tokens) else None
            step = self._launch(depth, probing, unread)
            if step and self.overlap and not depth:
                advanced = self._collect(previous) if previous else []
                self._stand_in_for_draws(step)
                self._in_flight = step
                return advanced
            return self._collect(finished) if (finished := step or previous) else []

    def _choose_depth(self) -> tuple[int, Sequence | None]:
        """The depth, and the one sequence that it applies to if this is only a probe."""
        if isinstance(self.depth, int):
            return self.depth, None
        assert self.drafter is not None
        decoding = [each for each in self.scheduler.running if each.committed > each.prompt_len and each.room > 0]
        if not decoding:
            return 0, None
        backlogs = {sequence: self.drafter.backlog(sequence) for sequence in decoding}
        remaining = sum(min(sequence.room, 128) for sequence in decoding) / len(decoding)
        if depth := self.depth.choose(len(decoding), sum(backlogs.values()), remaining):
            return depth, None
        nearest = min(decoding, key=backlogs.__getitem__)
        return (1, nearest) if self.depth.probe(len(decoding), backlogs[nearest]) else (0, None)

    def _launch(self, depth: int, probing: Sequence | None, unread: Tensor | None) -> _Step | None:
        plan = self.scheduler.plan()
        if self._swap_cache and isinstance(self.scheduler, SwappingScheduler):
            run_swaps(self.scheduler, self._swap_cache, self._trace)
        if not plan:
            return None
        watch = Stopwatch(self.runner.device)
        forwards, allowed = 0, self.scheduler.allow_drafts(plan, depth, probing) if depth else {}
        if self.drafter and allowed:
            caught_up = not any(map(self.drafter.backlog, allowed))
            unread = self.drafter.propose(allowed)
            for sequence in allowed:
                plan[sequence] += sequence.tail
            forwards = max(sequence.tail for sequence in allowed) if caught_up else 0
        watch.mark()
        work = self.scheduler.issue(plan)
        samples = self.runner.run([item.chunk for item in work], unread)
        watch.mark()
        return _Step(work, samples.send(), watch, forwards, len(allowed))

    def _stand_in_for_draws(self, step: _Step) -> None:
        """Gives each sequence its unread draw as a tail, so that the next step can be scheduled now."""
        sampling = [item for item in step.work if item.chunk.sampled]
        for reference, item in enumerate(sampling, -len(sampling)):
            if not item.stale and item.sequence.room > 0:
                item.sequence.tokens.append(reference)

    def _collect(self, step: _Step) -> list[Sequence]:
        results, unread = step.samples.read()
        advanced, accepted, verified = [], 0, 0
        for (sequence, epoch, chunk), draws in zip(step.work, results, strict=True):
            if epoch != sequence.epoch:
                continue
            counts, before = sequence.speculation, sequence.committed
            if chunk.sampled > 1:  # the tail is drafts
                sequence.tokens[before:] = [unread[token] if token < 0 else token for token in sequence.tokens[before:]]
            elif chunk.sampled:  # any tail is this very draw's stand-in, whose KV is already being computed
                del sequence.tokens[before:]
            accepted, verified = accepted - counts.accepted_tokens, verified - counts.verified_drafts
            sequence.verify(chunk, draws)
            accepted, verified = accepted + counts.accepted_tokens, verified + counts.verified_drafts
            if sequence.committed > before or sequence.finish_reason:
                advanced.append(sequence)
            if sequence.finish_reason:
                self.scheduler.remove(sequence)
        self._learn(step, accepted, verified)
        return advanced

    def _learn(self, step: _Step, accepted: int, verified: int) -> None:
        drafting, forward = step.watch.laps()
        rows = sum(len(item.chunk.tokens) for item in step.work)
        if step.draft_rows:
            self._trace.span("compute", "draft", step.watch.started, drafting, requests=step.draft_rows)
        self._trace.span(
            "compute", "forward", step.watch.started + drafting, forward, requests=len(step.work), tokens=rows
        )
        if isinstance(self.depth, DepthController):
            self.depth.observe(accepted, verified)
            if rows == sum(item.chunk.sampled for item in step.work):  # prefill rows skip the head, and cost less
                self.depth.target.observe(rows, forward)
            if self.depth.draft and step.draft_forwards:
                self.depth.draft.observe(step.draft_rows, drafting / step.draft_forwards)

    def close(self) -> None:
        self._in_flight = None
        if self._swap_cache:
            self._swap_cache.close()
        device = self.runner.device
        del self.runner, self.drafter, self._swap_cache
        if device.type == "cuda":
            with computing_on(device):
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
