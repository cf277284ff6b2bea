"""An engine's life, and the requests that are in it. `LLM` and `AsyncLLM` both drive one."""

import logging
import os
import time
import weakref
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from runtime.api.engines import load_draft_config, start_engine
from runtime.api.intake import InputProcessor
from runtime.api.request import Request, Sample
from runtime.engine.config.options import EngineOptions
from runtime.engine.config.target import config_for
from runtime.engine.observer import Tap
from runtime.engine.protocol import Engine, EngineStats
from runtime.engine.trace import Trace
from runtime.errors import EngineError, check_not_forked, first_line
from runtime.executor.devices import first_device
from runtime.executor.processes import torchrun
from runtime.garbage import give_memory_back, no_collection
from runtime.kernels.cores import keep_forks_working
from runtime.model.config import ModelConfig
from runtime.model.loading.files import Files
from runtime.model.loading.lora import paths_of
from runtime.model.weight_updates.update_file import UpdateFile
from runtime.model.weight_updates.updates import NewWeights, check_the_rest_is_readable, stage_update
from runtime.pipeline.adapter import adapter_paths
from runtime.sequences.sequence import Sequence, Speculation

logger = logging.getLogger(__name__)


class Frontend:
    """Its `intake` may be used from any thread; the rest from one at a time."""

    def __init__(
        self,
        options: EngineOptions,
        trace: Trace | None = None,
        config: ModelConfig | None = None,
        tap: Tap | None = None,
    ) -> None:
        """`config` stands in for the one that the options name."""
        keep_forks_working()
        self.options, self.emulated = options, options.emulated
        self._open_files = ExitStack()
        weakref.finalize(self, self._open_files.close)
        self._updates = UpdateFile()
        self._open_files.callback(os.close, self._updates.fd)
        if options.has_children:  # A child can inherit the file only as it starts.
            self._updates.open()
        config = replace(config or config_for(options), updates_fd=self._updates.fd)
        self.config = config = self._pinned(config, adapter_paths(options.adapter) if options.adapter else [])
        self.intake = InputProcessor(config, options.seed, options.emulated)
        draft = load_draft_config(options, config, self.intake.tokenizer)
        self._mtp = draft if draft and draft.is_mtp else None  # it is in the model's own files
        draft = self._mtp or (draft and self._pinned(draft))
        trace = trace or Trace()
        trace.title = "emulated" if self.emulated else None
        self._start_engine = partial(start_engine, options, config, draft, self.intake.tokenizer, trace, tap)
        self._engine: Engine | None = None
        self._engine_stats: list[EngineStats] = []  # one for each time that it has been awake
        self.is_asleep = False
        self._load()
        self.requests: dict[str, Request] = {}
        self._samples: dict[Sequence, Sample] = {}
        self._aborted: list[Request] = []
        counted = "requests", "prompt_tokens", "cached_prompt_tokens", "generated_tokens", *Speculation().counts()
        self._counts = Counter(dict.fromkeys(counted, 0))
        self._first_arrival = self._last_token = 0.0
        self._failure = "the engine is closed"
        self._owner = os.getpid()
        self._drives_children = options.has_children
        self._survives_a_fork = not options.has_children and first_device(options.device).type == "cpu"

    def _pinned(self, config: ModelConfig, other_paths: Iterable[Path] = ()) -> ModelConfig:
        files = Files.pin([*paths_of(config, self.options.load_format), *other_paths])
        self._open_files.callback(files.close)
        return replace(config, files=files)

    @property
    def engine(self) -> Engine:
        if self.is_asleep:
            raise ValueError("the engine is asleep; call wake_up first")
        self._check_usable()
        assert self._engine is not None
        return self._engine

    def _check_usable(self) -> None:
        """Refuses an engine, awake or asleep, that has failed or been closed, or that belongs to another process."""
        if self._engine is None and not self.is_asleep:
            raise EngineError(self._failure)
        if not self._survives_a_fork:
            check_not_forked(self._owner)

    @property
    def busy(self) -> bool:
        return bool(self._samples or self._aborted)

    @property
    def kv_usage(self) -> float:
        engine = self._engine
        return engine.kv_usage if engine else 0.0

    @property
    def live_samples(self) -> int:
        return len(self._samples)

    def submit(self, request: Request) -> None:
        if request.id in self.requests:
            raise ValueError(f"request id {request.id!r} is already in use")
        for sample in request.samples:
            self.engine.add(sample.sequence)
            self._samples[sample.sequence] = sample
        self.requests[request.id] = request
        self._first_arrival = self._first_arrival or time.monotonic()

    def step(self, even_if_idle: bool = False) -> list[Request]:
        """Runs one engine step, and returns the requests that have something new.

        An idle step lets the engine notice, and replace, a child that has failed.
        """
        changed, self._aborted = dict.fromkeys(self._aborted), []
        engine = self.engine
        try:
            with no_collection() if self._drives_children else nullcontext():
                advanced = engine.step() if self._samples or even_if_idle else []
        except BaseException as error:
            self._fail(error)
        now, failures = time.monotonic(), {}
        for sequence in advanced:
            sample = self._samples[sequence]
            in_engine = not sequence.finish_reason
            sample.catch_up()
            changed[sample.request] = None
            if sample.request.metrics.first_token_time is None:
                sample.request.metrics.first_token_time = now
            if not sequence.finish_reason:
                continue
            if in_engine:
                engine.remove(sequence)
            self._retire(sample, now)
            if sequence.finish_reason == "error":
                failures[sample.request] = str(sequence.stop_reason)
        for request, cause in failures.items():
            self._end(request, "error", cause)
        return list(changed)

    def _fail(self, error: BaseException) -> NoReturn:
        """The engine stopped halfway, so its state cannot be trusted."""
        self._failure = f"the engine failed: {first_line(error)}"
        self.close()
        if isinstance(error, Exception) and not isinstance(error, EngineError):
            raise EngineError(self._failure) from error
        raise error

    def abort(self, request: Request | None) -> None:
        """Ends a request where it is; the next step reports it. One that is not running is ignored."""
        if request and self.requests.get(request.id) is request:
            self._end(request, "abort")
            self._aborted.append(request)

    def _end(self, request: Request, reason: str, cause: str | None = None) -> None:
        for sample in request.samples:
            if not sample.sequence.finish_reason:
                sample.sequence.end(sample.tokens, reason, cause)
                if self._engine:
                    self._engine.remove(sample.sequence)
                self._retire(sample, time.monotonic())

    def _retire(self, sample: Sample, now: float) -> None:
        request = sample.request
        del self._samples[sample.sequence]
        request.count_finished(sample, now)
        self._last_token = now
        self._counts.update(sample.sequence.speculation.counts(), generated_tokens=sample.tokens)
        if not request.unfinished:
            del self.requests[request.id]
            cached = request.samples[0].sequence.cached_tokens or 0
            self._counts.update(requests=1, prompt_tokens=len(request.prompt_tokens), cached_prompt_tokens=cached)

    def stats(self) -> dict[str, Any]:
        elapsed = max(0.0, self._last_token - self._first_arrival)
        each_time = list(map(asdict, self._engine_stats))
        of_engine = {name: sum(each[name] for each in each_time) for name in each_time[0]}
        busy_seconds = of_engine.pop("busy_s")
        busy_share = min(1.0, busy_seconds / elapsed) if elapsed else 0.0
        stats = {**self._counts, "elapsed_s": elapsed, "busy_share": busy_share, **of_engine}
        return stats | {"emulated": True} if self.emulated else stats

    def _check_idle(self, what: str) -> None:
        self._check_usable()
        if self._samples:
            raise ValueError(f"{what} cannot run while requests are unfinished")

    def renew(self, changed: list[str]) -> None:
        """Empties the prefix cache, and puts any staged tensors in force."""
        engine = None if self.is_asleep else self.engine
        try:
            if changed:
                self._updates.commit()
            if engine:
                engine.renew(changed)
        except BaseException as error:
            self._fail(error)

    def update_weights(self, source: NewWeights) -> None:
        self._check_idle("update_weights")
        if self.emulated:
            raise ValueError("an emulated card has no weights to update")
        self._updates.open()
        if self._survives_a_fork:
            self._updates.unshare()
        try:
            stage_update(self._updates, source, self.config, self._mtp)
            if not self.is_asleep:
                check_the_rest_is_readable(self._updates, self.config, self._mtp)
            self.renew(list(self._updates.staged))
        finally:
            if self._engine or self.is_asleep:  # a failed engine has closed the file
                self._updates.release()

    def sleep(self) -> None:
        self._check_idle("sleep")
        if self.options.spans_torchrun and torchrun.world():
            raise ValueError("an engine that spans torchrun's processes cannot sleep, since they end with it")
        if not self.is_asleep:
            self.engine.close()
            self._engine, self.is_asleep = None, True
            give_memory_back()

    def wake_up(self) -> None:
        """If that fails, as for lack of memory, it stays asleep."""
        if self.is_asleep:
            self._check_usable()
            self._load()

    def _load(self) -> None:
        self._engine = engine = self._start_engine()
        self.is_asleep = False
        self.intake.capacity = engine.capacity
        self.concurrency = engine.concurrency
        self._engine_stats.append(engine.stats)
        config = self.config
        logger.info("%s in %s, context %d; %s", config.name, config.precision, config.context, engine.description)

    def close(self) -> None:
        engine, self._engine, self.is_asleep = self._engine, None, False
        if engine and os.getpid() == self._owner:
            engine.close()
        self._open_files.close()
