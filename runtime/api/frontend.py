"""The requests that are in an engine. `LLM` and `AsyncLLM` both drive a `Frontend`."""

import logging
import time
from collections import Counter
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

from runtime.api.lifecycle import EngineLifecycle
from runtime.api.metrics import LiveMetrics, Metric
from runtime.api.request import Request, Sample
from runtime.engine.config.options import EngineOptions
from runtime.engine.config.target import config_for
from runtime.engine.recorder import Tap
from runtime.engine.trace import Trace
from runtime.garbage import no_collection
from runtime.model.config import ModelConfig
from runtime.sequences.sequence import Sequence, Speculation

_COUNTS = "requests", "prompt_tokens", "cached_prompt_tokens", "generated_tokens", *Speculation().counts()
_MOST_HOST_SHARE = 0.1  # Emulated cards that wait longer than this for the host do not show their own speed.
logger = logging.getLogger(__name__)


class Frontend(EngineLifecycle):
    """Any thread may use `intake` and read the statistics and metrics. The rest is for one thread at a time."""

    def __init__(
        self,
        options: EngineOptions,
        trace: Trace | None = None,
        config: ModelConfig | None = None,
        tap: Tap | None = None,
    ) -> None:
        """`config` stands in for the one that the options name."""
        super().__init__(options, config or config_for(options), trace or Trace(), tap)
        self.requests: dict[str, Request] = {}
        self._samples: dict[Sequence, Sample] = {}
        self._aborted: list[Request] = []  # The next step reports these.
        self._deadlines: dict[Request, float] = {}
        self._live_metrics = LiveMetrics(self.config.name, self.slowdown)
        self._counts = Counter(dict.fromkeys(_COUNTS, 0))
        self._first_arrival = self._last_token = 0.0
        self._has_children = options.has_children

    @property
    def busy(self) -> bool:
        """Whether a step has work to do, or an abort to report."""
        return bool(self._samples or self._aborted)

    @property
    def kv_usage(self) -> float:
        engine = self._engine
        return engine.kv_usage if engine else 0.0

    @property
    def live_samples(self) -> int:
        return len(self._samples)

    def now(self) -> float:
        """The clock of all reported times. On emulated cards, it has their slowdown taken back out."""
        return time.monotonic() / self.slowdown

    def submit(self, request: Request) -> None:
        if request.id in self.requests:
            raise ValueError(f"request id {request.id!r} is already in use")
        for sample in request.samples:
            self.engine.add(sample.sequence)
            self._samples[sample.sequence] = sample
        self.requests[request.id] = request
        if request.deadline:
            self._deadlines[request] = request.deadline
        self._first_arrival = self._first_arrival or self.now()

    def step(self, even_if_idle: bool = False) -> list[Request]:
        """Runs one engine step, and returns the requests that have something new.

        An idle step lets the engine notice, and replace, a child that has failed.
        """
        engine = self.engine
        if self._deadlines:
            self._abort_the_overdue()
        changed = dict.fromkeys(self._aborted)  # This dict is a set that keeps its order.
        self._aborted = []
        try:
            with no_collection() if self._has_children else nullcontext():  # A collection would stall the workers.
                advanced = engine.step() if self._samples or even_if_idle else []
        except BaseException as error:
            self.fail(error)
        now = self.now()
        failures = {}
        for sequence in advanced:
            sample = self._samples[sequence]
            was_running = not sequence.finish_reason
            tokens_before = sample.tokens
            sample.catch_up()
            self._live_metrics.advanced(sample, sample.tokens - tokens_before, now)
            changed[sample.request] = None
            if sample.request.metrics.first_token_time is None:
                sample.request.metrics.first_token_time = now
                self._live_metrics.first_token(sample, now)
            if not sequence.finish_reason:
                continue
            if was_running:  # A stop string has ended it.
                engine.remove(sequence)
            self._retire(sample, now)
            if sequence.finish_reason == "error":
                failures[sample.request] = str(sequence.stop_reason)
        for request, cause in failures.items():
            self._end(request, "error", cause)
        return list(changed)

    def _abort_the_overdue(self) -> None:
        now = self.now()
        for request in [request for request, deadline in self._deadlines.items() if deadline <= now]:
            self.abort(request, "deadline")

    def abort(self, request: Request | None, cause: str | None = None) -> None:
        """Ends a request, which the next step reports. A request that is not running is ignored."""
        if request and self.requests.get(request.id) is request:
            self._end(request, "abort", cause)
            self._aborted.append(request)

    def _end(self, request: Request, reason: str, cause: str | None = None) -> None:
        """Ends the request's samples that still run, and takes them out of the engine."""
        for sample in request.samples:
            if not sample.sequence.finish_reason:
                sample.sequence.end(sample.tokens, reason, cause)
                if self._engine:
                    self._engine.remove(sample.sequence)
                self._retire(sample, self.now())

    def _retire(self, sample: Sample, now: float) -> None:
        """Counts a finished sample and forgets it, and with the last one its request too."""
        request = sample.request
        del self._samples[sample.sequence]
        self._last_token = now
        counts = sample.sequence.speculation.counts()
        for name, count in counts.items():
            setattr(request.metrics, name, getattr(request.metrics, name) + count)
        self._counts.update(counts, generated_tokens=sample.tokens)
        request.unfinished -= 1
        if not request.unfinished:
            request.metrics.finished_time = now
            del self.requests[request.id]
            self._deadlines.pop(request, None)
            self._live_metrics.finished(request, now)
            cached = request.samples[0].sequence.cached_tokens or 0
            self._counts.update(requests=1, prompt_tokens=len(request.prompt.tokens), cached_prompt_tokens=cached)

    def stats(self) -> dict[str, Any]:
        elapsed = max(0.0, self._last_token - self._first_arrival)
        of_engine: Counter[str] = Counter()
        for each in self._engine_stats:
            of_engine.update(asdict(each))

        def share_of_elapsed(seconds: float) -> float:
            return min(1.0, seconds / self.slowdown / elapsed) if elapsed else 0.0

        busy_share = share_of_elapsed(of_engine.pop("busy_s"))
        host_share = share_of_elapsed(of_engine.pop("host_delay_s"))
        stats = {**self._counts, "elapsed_s": elapsed, "busy_share": busy_share, **of_engine}
        if not self.options.emulated:
            return stats
        return stats | {"emulated": True, "host_share": host_share, "host_limited": host_share > _MOST_HOST_SHARE}

    def metrics(self) -> list[Metric]:
        engine = self._engine
        waiting = len(engine.waiting) if engine else 0
        running = max(0, self.live_samples - waiting) if engine else 0
        return self._live_metrics.read(self.stats(), running, waiting, self.kv_usage)

    def close(self) -> None:
        if self._engine and (stats := self.stats()).get("host_limited"):
            logger.warning(
                "the host limited this run, and not the emulated cards: they waited for it %.0f%% of the time. "
                "To see the cards' own speed, raise emulated_slowdown from %g",
                100 * stats["host_share"],
                self.slowdown,
            )
        super().close()

    def check_idle(self, what: str) -> None:
        self.check_usable()
        if self._samples:
            raise ValueError(f"{what} cannot run while requests are unfinished")
