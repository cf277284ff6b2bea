"""Starts an engine, and takes it through weight updates, sleep, failure and closing."""

import logging
import os
import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from runtime.api.engines import load_draft_config, start_engine
from runtime.api.intake import InputProcessor
from runtime.engine.config.emulation import emulation_of
from runtime.engine.config.options import EngineOptions
from runtime.engine.protocol import Engine, EngineStats
from runtime.engine.recorder import Tap
from runtime.engine.trace import Trace
from runtime.errors import EngineError, check_not_forked, first_line
from runtime.executor.devices import first_device
from runtime.executor.processes import torchrun
from runtime.garbage import give_memory_back
from runtime.kernels.cores import keep_forks_working
from runtime.model.config import ModelConfig
from runtime.model.loading.files import Files
from runtime.model.loading.lora import paths_of
from runtime.model.weight_updates.update_file import UpdateFile
from runtime.model.weight_updates.updates import NewWeights, check_the_rest_is_readable, stage_update
from runtime.pipeline.adapter import adapter_paths

logger = logging.getLogger(__name__)


class EngineLifecycle:
    """An engine is awake, asleep or closed. Its weights' files stay open throughout, so that it can load them again."""

    def __init__(self, options: EngineOptions, config: ModelConfig, trace: Trace, tap: Tap | None) -> None:
        keep_forks_working()
        self.options = options
        self._owner = os.getpid()
        self._survives_a_fork = not options.has_children and first_device(options.device).type == "cpu"
        self._engine: Engine | None = None  # None while it is asleep, and once it is closed
        self._why_closed: str | None = None
        self._engine_stats: list[EngineStats] = []  # one for each time that the engine has been started
        self._open_files = ExitStack()
        weakref.finalize(self, self._open_files.close)
        self._updates = UpdateFile()
        self._open_files.callback(os.close, self._updates.fd)
        if options.has_children:  # A child can inherit the file only as it starts.
            self._updates.open()
        config = replace(config, updates_fd=self._updates.fd)
        self.config = self._with_open_files(config, adapter_paths(options.adapter) if options.adapter else [])
        emulation = emulation_of(options)
        self.slowdown = trace.slowdown = emulation.slowdown if emulation else 1.0
        self.intake = InputProcessor(self.config, options, emulation)
        draft = load_draft_config(options, self.config, self.intake.tokenizer)
        self._mtp = draft if draft and draft.is_mtp else None  # Such a head lies in the model's own files.
        if draft and not draft.is_mtp:
            draft = self._with_open_files(draft)
        trace.title = "emulated" if options.emulated else None
        self._start_engine = partial(start_engine, options, self.config, draft, self.intake.tokenizer, trace, tap)
        self.wake_up()

    def _with_open_files(self, config: ModelConfig, other_paths: Iterable[Path] = ()) -> ModelConfig:
        files = Files.pin([*paths_of(config, self.options.load_format), *other_paths])
        self._open_files.callback(files.close)
        return replace(config, files=files)

    @property
    def engine(self) -> Engine:
        self.check_usable()
        if self._engine is None:
            raise ValueError("the engine is asleep; call wake_up first")
        return self._engine

    def check_usable(self) -> None:
        """Refuses an engine that has failed or been closed, or that belongs to another process."""
        if self._why_closed:
            raise EngineError(self._why_closed)
        if not self._survives_a_fork:
            check_not_forked(self._owner)

    def renew(self, changed: list[str]) -> None:
        """Empties the prefix cache, and puts the staged tensors named in `changed` in force."""
        self.check_usable()
        try:
            if changed:
                self._updates.commit()
            if self._engine:
                self._engine.renew(changed)
        except BaseException as error:
            self.fail(error)

    def update_weights(self, source: NewWeights) -> None:
        if self.options.emulated:
            raise ValueError("an emulated card has no weights to update")
        self._updates.open()
        if self._survives_a_fork:
            self._updates.unshare()
        try:
            stage_update(self._updates, source, self.config, self._mtp)
            if self._engine:
                check_the_rest_is_readable(self._updates, self.config, self._mtp)
            self.renew(list(self._updates.staged))
        finally:
            if not self._why_closed:  # A failed engine has closed the file.
                self._updates.release()

    def sleep(self) -> None:
        if self.options.spans_torchrun and torchrun.world():
            raise ValueError("an engine that spans torchrun's processes cannot sleep, since they end with it")
        if self._engine:
            self._engine.close()
            self._engine = None
            give_memory_back()

    def wake_up(self) -> None:
        """Starts the engine, if it is asleep. If that fails, as for lack of memory, the engine stays asleep."""
        if self._engine or self._why_closed:
            return
        self.check_usable()
        self._engine = engine = self._start_engine()
        self.intake.capacity = engine.capacity
        self.concurrency = engine.concurrency
        self._engine_stats.append(engine.stats)
        config = self.config
        logger.info("%s in %s, context %d; %s", config.name, config.precision, config.context, engine.description)

    def fail(self, error: BaseException) -> NoReturn:
        """Closes an engine that has stopped halfway through its work, since its state cannot be trusted."""
        self._why_closed = f"the engine failed: {first_line(error)}"
        self.close()
        if isinstance(error, Exception) and not isinstance(error, EngineError):
            raise EngineError(self._why_closed) from error
        raise error

    def close(self) -> None:
        self._why_closed = self._why_closed or "the engine is closed"
        engine, self._engine = self._engine, None
        if engine and os.getpid() == self._owner:
            engine.close()
        self._open_files.close()
