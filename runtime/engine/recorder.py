"""Records what a run gives beside its tokens: statistics, the timeline, and hidden states for training."""

from collections import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from runtime.engine.protocol import EngineStats
from runtime.engine.scheduling.scheduler import Work
from runtime.engine.trace import Trace
from runtime.executor.commands import Drafted, Ran, Run, Verified


class Tap(NamedTuple):
    """Receives the hidden states that enter one layer, as bytes of [rows, hidden_size]."""

    layer: int
    receive: Callable[[abc.Sequence[Work], bytes], None]


@dataclass
class RunRecorder:
    stats: EngineStats
    trace: Trace
    stages: int
    token_bytes: int
    hook: Tap | None

    def ran(self, work: abc.Sequence[Work], run: Run, ran: Ran) -> None:
        self.stats.worker_restarts += ran.dma_restarts
        self.stats.busy_s += ran.busy_seconds / self.stages
        if self.hook and ran.tapped:
            self.hook.receive(work, ran.tapped)
        if self.trace.recording:
            self._add_spans(work, run, ran)

    def drafted(self, drafted: Drafted) -> None:
        self.stats.busy_s += drafted.busy_seconds / self.stages
        self.trace.span(self._track(0), "draft", drafted.started, drafted.seconds, requests=len(drafted.drafts))

    def verified(self, verified: Verified, depth: int) -> None:
        self.stats.busy_s += verified.busy_seconds
        requests = len(verified.results)
        self.trace.span(self._track(0), "round", verified.started, verified.seconds, requests=requests, depth=depth)

    def _track(self, stage: int) -> str:
        return f"stage {stage}" if self.stages > 1 else "compute"

    def _add_spans(self, work: abc.Sequence[Work], run: Run, ran: Ran) -> None:
        track = self._track(ran.stage)
        moves = {move.ticket: move for move in run.swaps}
        for moved in ran.swaps:
            _, to_host, segments = moves[moved.ticket]
            size = self.token_bytes * sum(tokens for *_, tokens in segments) // self.stages
            copies = "copies" if self.stages == 1 else f"{track} copies"
            self.trace.span(copies, "D2H" if to_host else "H2D", moved.started, moved.seconds, bytes=size)
        rows = sum(len(item.chunk.tokens) for item in work)
        self.trace.span(track, "forward", ran.started, ran.seconds, requests=len(work), tokens=rows)
