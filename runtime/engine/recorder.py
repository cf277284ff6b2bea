"""Records what a run gives beside its tokens: statistics, the timeline, and hidden states for training."""

from collections import abc, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from runtime.engine.host_delay import HostDelay
from runtime.engine.protocol import EngineStats
from runtime.engine.scheduling.scheduler import Work
from runtime.engine.trace import Trace, rank_track
from runtime.executor.commands import Drafted, Ran, Run, Verified
from runtime.paged_kv.groups import tokens_in


class Tap(NamedTuple):
    """Receives the hidden states that enter one layer, as bytes of [rows, hidden_size]."""

    layer: int
    receive: Callable[[abc.Sequence[Work], bytes], None]


@dataclass
class RunRecorder:
    stats: EngineStats
    trace: Trace
    stages: int
    shards: int
    token_bytes: int
    tap: Tap | None
    host_delay: HostDelay = field(default_factory=HostDelay)  # Only the first stage's delay counts.
    # A pipeline's drafts are answered before the forwards that precede them, so they wait here to be counted in order.
    _uncounted_drafts: deque[Drafted] = field(default_factory=deque)

    def _count(self, stage: int, answer: Ran | Drafted | Verified) -> None:
        self.stats.busy_s += answer.busy_seconds / self.stages
        if stage:
            self.host_delay.note(answer.started + answer.seconds)
            return
        drafts = self._uncounted_drafts
        while drafts and drafts[0].started < answer.started and not isinstance(answer, Drafted):
            self._count(0, drafts.popleft())
        self.stats.host_delay_s += self.host_delay.of(answer.started, answer.seconds, answer.busy_seconds)

    def ran(self, work: abc.Sequence[Work], run: Run, ran: Ran) -> None:
        self.stats.worker_restarts += ran.dma_restarts
        for swap in ran.swaps:
            self.host_delay.note(swap.started + swap.seconds)
        self._count(ran.stage, ran)
        if self.tap and ran.tapped:
            self.tap.receive(work, ran.tapped)
        if self.trace.recording:
            self._add_spans(work, run, ran)

    def drafted(self, drafted: Drafted) -> None:
        self._uncounted_drafts.append(drafted)
        self.trace.span(self._track(0), "draft", drafted.started, drafted.seconds, requests=len(drafted.drafts))

    def verified(self, verified: Verified, depth: int) -> None:
        self._count(0, verified)
        requests = len(verified.results)
        self.trace.span(self._track(0), "round", verified.started, verified.seconds, requests=requests, depth=depth)

    def _stage_name(self, stage: int) -> str:
        return f"stage {stage}" if self.stages * self.shards > 1 else "compute"

    def _track(self, stage: int) -> str:
        """The track of the stage's first shard."""
        return rank_track(self._stage_name(stage), self.shards)

    def _add_spans(self, work: abc.Sequence[Work], run: Run, ran: Ran) -> None:
        track = self._track(ran.stage)
        ranks = self.stages * self.shards
        copy_track = "copies" if ranks == 1 else f"{track} copies"
        swaps = {swap.ticket: swap for swap in run.swaps}
        for copied in ran.swaps:
            _, to_host, segments = swaps[copied.ticket]
            size = self.token_bytes * tokens_in(segments) // ranks
            self.trace.span(copy_track, "D2H" if to_host else "H2D", copied.started, copied.seconds, bytes=size)
        rows = sum(len(item.chunk.tokens) for item in work)
        self.trace.span(track, "forward", ran.started, ran.seconds, requests=len(work), tokens=rows)
        self.trace.spans_of_shards(self._stage_name(ran.stage), self.shards, ran.spans)
