"""Measures a profile: runs each layout that this machine can, and notes why it cannot run the others."""

import logging
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from runtime.api.frontend import Frontend
from runtime.engine.config.options import EngineOptions
from runtime.executor.devices import device_named, device_names
from runtime.executor.memory import device_bytes
from runtime.kernels.cores import thread_limit
from runtime.model.config import ModelConfig
from runtime.pipeline.adapter import AdapterConfig
from runtime.pipeline.splitting import allowed_splits
from runtime.planning.profile import ALL_CORES, DRAFT, Profile, shape_of, tick_name
from runtime.planning.timing import PROFILED_BATCHES, median_curve, prefill_seconds, spread_of, time_ticks

logger = logging.getLogger(__name__)
_PASSES = 3  # Each batch size is timed this often, so that a slow spell of the machine does not bend the curve.
_MOST_WEIGHT_SHARE = 0.8  # Weights fit a device if they take at most this share of its memory.
_MOST_TIMED_LAYERS = 8  # A model that does not fit is timed on at most this many of its layers.


class Timing(NamedTuple):
    curve: list[tuple[float, float]]
    spread: float
    prefill_seconds: float


def devices_present(options: EngineOptions, wanted: int) -> list[torch.device]:
    """The distinct real devices that `wanted` workers would run on here. All of a CPU's cores are one device."""
    names = device_names(options.device, wanted)
    devices = list(dict.fromkeys(device_named(name, worker) for worker, name in enumerate(names)))
    kinds = [torch.cuda.get_device_name(each) if each.type == "cuda" else "a CPU" for each in devices]
    if len(set(kinds)) > 1:
        raise ValueError(
            f"a profile is of one kind of device, and these are {' and '.join(dict.fromkeys(kinds))}; "
            "name one kind with --device, or plan the mixture on emulated cards"
        )
    if devices[0].type == "cuda" and "," in options.device and len(devices) < wanted:
        raise ValueError(f"a plan gives each worker a GPU of its own, and --device {options.device} repeats one")
    return devices


def first_layers(config: ModelConfig, layers: int) -> ModelConfig:
    return replace(config, kinds=config.kinds[:layers])


def extend(shallow: Timing, deep: Timing, factor: float) -> Timing:
    """Extrapolates to a model that has `factor` times as many layers beyond `shallow` as `deep` has."""

    def extended(low: float, high: float) -> float:
        return high + (factor - 1) * max(0.0, high - low)

    pairs = list(zip(shallow.curve, deep.curve, strict=True))
    curve = [(rows, extended(low, high)) for (rows, low), (_, high) in pairs]
    # Each timing's own error is multiplied too.
    errors = (
        (factor * deep.spread * high + (factor - 1) * shallow.spread * low) / extended(low, high)
        for (_, low), (_, high) in pairs
    )
    return Timing(curve, sum(errors) / len(pairs), extended(shallow.prefill_seconds, deep.prefill_seconds))


class Profiler:
    """Times real engines. On a CPU, a share of the cores stands for a device."""

    def __init__(
        self, options: EngineOptions, config: ModelConfig, devices: int, context: int, seconds: float = 1.0
    ) -> None:
        """Each batch size is timed for `seconds`."""
        self._options = options
        self._config = config
        self._devices = devices
        self._seconds = seconds
        self._present = devices_present(options, devices)
        self._device = self._present[0]
        self._threads = thread_limit()
        context = max(1, min(context, config.context // 2) // options.block_size) * options.block_size
        if self._device.type == "cpu":
            present = min(devices, self._threads)
            cpu_threads = self._threads // present
            hardware = f"{self._threads} CPU threads"
        else:
            present = len(self._present)
            cpu_threads = 0
            hardware = f"{present} × {torch.cuda.get_device_name(self._device)}"
        memory = device_bytes(self._device, options.gpu_memory_utilization, present)
        self.profile = Profile(config.name, shape_of(config), hardware, memory, present, cpu_threads, context, 0.0)

    def _time(self, config: ModelConfig, devices: int, **changes: Any) -> Timing:
        batch = PROFILED_BATCHES[-1] * changes.get("pipeline_parallel_size", 1)
        on_cpu = self.profile.cpu_threads
        options = replace(self._options, max_num_seqs=batch, **changes)
        options = replace(options, device=",".join(map(str, self._present[: options.ranks])))
        all_of_them = devices == self.profile.devices or not on_cpu
        torch.set_num_threads(self._threads if all_of_them else devices * self.profile.cpu_threads)
        try:
            with closing(Frontend(options, config=config)) as frontend:
                passes = [time_ticks(frontend, self.profile.context, self._seconds / _PASSES) for _ in range(_PASSES)]
                prefill = prefill_seconds(frontend, 256 if on_cpu else 2048) if options.ranks == 1 else 0.0
        finally:
            torch.set_num_threads(self._threads)
        return Timing(median_curve(passes), spread_of(passes), prefill)

    def _keep(self, name: str, timing: Timing) -> None:
        self.profile.ticks[name] = timing.curve
        self.profile.spreads[name] = timing.spread

    def _room(self, devices: int, in_one_process: bool) -> float:
        """The bytes that weights may take on that many devices."""
        if in_one_process:
            return _MOST_WEIGHT_SHARE * device_bytes(self._device, self._options.gpu_memory_utilization)
        return _MOST_WEIGHT_SHARE * self.profile.device_bytes * devices

    def _time_one_device(self) -> Timing:
        config = self._config
        room = self._room(1, in_one_process=False)
        if config.weight_bytes <= room:
            logger.info("profiling one device")
            return self._time(config, 1)
        most = min(_MOST_TIMED_LAYERS, config.layers - 1)
        fitting = (layers for layers in range(2, most + 1) if first_layers(config, layers).weight_bytes <= room)
        deep = max(fitting, default=0)
        if not deep:
            raise ValueError(f"profiling runs two layers of {config.name} on one device, and not even those fit")
        shallow = max(1, deep // 4)
        self.profile.timed_layers = deep
        logger.info("%s does not fit one device; profiling %d and %d of its layers", config.name, shallow, deep)
        low, high = (self._time(first_layers(config, layers), 1) for layers in (shallow, deep))
        return extend(low, high, factor=(config.layers - shallow) / (deep - shallow))

    def _try(self, name: str, devices: int, **changes: Any) -> None:
        """Times a layout of the whole model, or notes why not."""
        if reason := self.profile.too_few_devices(devices):
            self.profile.not_profiled[name] = reason
        elif self._config.weight_bytes > self._room(devices, in_one_process=not changes):
            self.profile.not_profiled[name] = "its weights leave too little of the profiled machine's memory"
        else:
            logger.info("profiling %s", name)
            try:
                self._keep(name, self._time(self._config, devices, **changes))
            except ValueError as error:  # The stages are uneven, so only loading tells whether they fit.
                if "not fit in memory" not in str(error):
                    raise
                self.profile.not_profiled[name] = str(error)

    def measure(self, draft: ModelConfig | None, adapter: str | None) -> Profile:
        profile = self.profile
        one_device = self._time_one_device()
        self._keep(tick_name(1, 1), one_device)
        profile.prefill_seconds = one_device.prefill_seconds
        if draft:
            logger.info("profiling the draft")
            profile.draft_model = draft.name
            # A head cannot run by itself, so a decoder of its sizes is timed.
            alone = replace(draft, features=None, vocab_size=draft.covered_tokens) if draft.features else draft
            self._keep(DRAFT, self._time(alone, 1))
        if profile.cpu_threads and profile.devices > 1:
            self._try(ALL_CORES, profile.devices)
        for ranks in (count for count in range(2, self._devices + 1) if self._devices % count == 0):
            for stages, shards in allowed_splits(self._config, ranks):
                split = {"pipeline_parallel_size": stages, "tensor_parallel_size": shards}
                self._try(tick_name(stages, shards), ranks, **split)
                if adapter and AdapterConfig.read(adapter).stages == stages:
                    self._try(tick_name(stages, shards, True), ranks, adapter=adapter, drop_ratio=0.0, **split)
        return profile
