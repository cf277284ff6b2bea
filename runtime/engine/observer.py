"""What is noted of each run beside its tokens: the timeline, replaced helpers, and hidden states for training."""

from collections.abc import Callable
from collections.abc import Sequence as Items
from typing import NamedTuple

from runtime.engine.protocol import EngineStats
from runtime.engine.scheduler import Work
from runtime.engine.trace import Trace
from runtime.executor.commands import Ran, Run


class Tap(NamedTuple):
    layer: int
    receive: Callable[[Items[Work], bytes], None]  # the stream that entered that layer, [rows, hidden_size]


class Observer:
    def __init__(self, stats: EngineStats, trace: Trace, token_bytes: int, tap: Tap | None) -> None:
        self._stats, self._trace, self._token_bytes, self._tap = stats, trace, token_bytes, tap

    def ran(self, track: str, work: Items[Work], run: Run, ran: Ran, started: float) -> None:
        self._stats.worker_restarts += ran.dma_restarts
        if self._tap and ran.tapped:
            self._tap.receive(work, ran.tapped)
        if not self._trace.recording:
            return
        moves = {move.ticket: move for move in run.swaps}
        for moved in ran.swaps:
            move = moves[moved.ticket]
            size = self._token_bytes * sum(tokens for *_, tokens in move.segments)
            began = started + moved.started - ran.started
            self._trace.span("copies", "D2H" if move.to_host else "H2D", began, moved.seconds, bytes=size)
        if run.drafting:
            self._trace.span(track, "draft", started, ran.drafting_seconds, requests=len(run.drafting.chunks))
        rows = sum(len(chunk.tokens) for chunk in run.chunks)
        self._trace.span(track, "forward", started + ran.drafting_seconds, ran.seconds, requests=len(work), tokens=rows)
