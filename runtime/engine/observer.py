"""What is noted of each run beside its tokens: the timeline, replaced helpers, and hidden states for training."""

from collections import abc
from collections.abc import Callable
from typing import NamedTuple

from runtime.engine.protocol import EngineStats
from runtime.engine.scheduling.scheduler import Work
from runtime.engine.trace import Trace
from runtime.executor.commands import Drafted, Ran, Run, Verified


class Tap(NamedTuple):
    layer: int
    receive: Callable[[abc.Sequence[Work], bytes], None]  # the stream that entered that layer, [rows, hidden_size]


class Observer:
    def __init__(self, stats: EngineStats, trace: Trace, stages: int, token_bytes: int, tap: Tap | None) -> None:
        self._stats = stats
        self._trace = trace
        self._stages = stages
        self._token_bytes = token_bytes
        self._tap = tap

    def ran(self, work: abc.Sequence[Work], run: Run, ran: Ran) -> None:
        self._stats.worker_restarts += ran.dma_restarts
        self._stats.busy_s += ran.busy_seconds / self._stages
        if self._tap and ran.tapped:
            self._tap.receive(work, ran.tapped)
        if self._trace.recording:
            self._draw(work, run, ran)

    def drafted(self, drafted: Drafted) -> None:
        self._stats.busy_s += drafted.busy_seconds / self._stages
        self._trace.span(self._track(0), "draft", drafted.started, drafted.seconds, requests=len(drafted.drafts))

    def verified(self, verified: Verified, depth: int) -> None:
        self._stats.busy_s += verified.busy_seconds
        requests = len(verified.results)
        self._trace.span(self._track(0), "round", verified.started, verified.seconds, requests=requests, depth=depth)

    def _track(self, stage: int) -> str:
        return f"stage {stage}" if self._stages > 1 else "compute"

    def _draw(self, work: abc.Sequence[Work], run: Run, ran: Ran) -> None:
        trace, track = self._trace, self._track(ran.stage)
        moves = {move.ticket: move for move in run.swaps}
        for moved in ran.swaps:
            _, to_host, segments = moves[moved.ticket]
            size = self._token_bytes * sum(tokens for *_, tokens in segments) // self._stages
            copies = "copies" if self._stages == 1 else f"{track} copies"
            trace.span(copies, "D2H" if to_host else "H2D", moved.started, moved.seconds, bytes=size)
        rows = sum(len(item.chunk.tokens) for item in work)
        trace.span(track, "forward", ran.started, ran.seconds, requests=len(work), tokens=rows)
