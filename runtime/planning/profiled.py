"""A measured profile as a plan's hardware. What it lacks is scaled from one device's times, and says so."""

from collections.abc import Sequence
from dataclasses import dataclass

from runtime.costs import CostCurve, CostModel
from runtime.engine.config.limits import LEAST_BATCH
from runtime.model.config import ModelConfig
from runtime.model.kv_cache import CacheLayout
from runtime.pipeline.splitting import adapter_in_layers, split_layers
from runtime.planning.hardware import HostCosts, Step
from runtime.planning.layouts import Layout
from runtime.planning.profile import ALL_CORES, DRAFT, Profile, tick_name

_WORKING_BYTES = 2 * 2**30  # a GPU's memory for activations, logits and graphs
# A link that was not profiled is assumed to have this latency in seconds, and these bytes a second.
_ASSUMED_LINKS = {"cpu": (2e-4, 2e9), "gpu": (2e-5, 25e9)}
_ASSUMED_HOST_LINK = 4e-4, 25e9
_ASSUMED_HOST_BYTES = 256 * 2**30
_MODEL_ERROR = 0.1  # a prediction's least error, which `bench.pipeline` measures


@dataclass
class ProfiledModel:
    config: ModelConfig
    tick: CostModel  # the slowest stage's time, with its send
    unsharded: CostCurve  # the same work's seconds by rows, were there no all-reduces
    stages: int
    prefill_seconds: float  # what a prompt's token adds to a tick
    token_bytes: float
    kv_tokens: int
    assumptions: Sequence[str]
    error: float
    most_requests = LEAST_BATCH.sequences
    most_rows = LEAST_BATCH.tokens

    def stage_seconds(self, step: Step) -> list[float]:
        """A lone request in a pipeline is a fraction of a row, which has its own point on the curve."""
        keys = max(1, step.requests) * step.context
        decoding = self.tick.forward(step.requests * step.query_len, keys) if step.requests else 0.0
        return [decoding + step.prefill_rows * self.prefill_seconds] * self.stages

    def all_reduce_seconds(self, step: Step) -> float:
        rows = step.requests * step.query_len
        return max(0.0, self.tick.by_rows(rows) - self.unsharded(rows))

    def send_seconds(self, rows: float) -> float:
        return 0.0

    def copy_seconds(self, tokens: float) -> float:
        latency, rate = _ASSUMED_HOST_LINK
        return latency + tokens * self.token_bytes / rate


class ProfiledHardware:
    def __init__(
        self, profile: Profile, config: ModelConfig, draft: ModelConfig | None, devices: int, context: float
    ) -> None:
        """`context` is a typical request's."""
        self._profile = profile
        self._config = config
        self._draft = draft
        self._context = context
        self._step = CostCurve(profile.ticks[tick_name(1, 1)])
        self.devices: Sequence[str] = ["device"] * devices
        self.host_bytes = _ASSUMED_HOST_BYTES
        self.host = HostCosts(round=profile.round_host_seconds)

    @property
    def description(self) -> str:
        return f"{len(self.devices)} device(s), from a profile of {self._profile.hardware}"

    def _link_seconds(self, rows: float) -> float:
        """The time to send hidden states once: what a profiled TP took beyond its compute, or else an assumption."""
        for shards in range(2, self._profile.devices + 1):
            if points := self._profile.ticks.get(tick_name(1, shards)):
                beyond_compute = CostCurve(points)(rows) - self._step(rows) / shards
                return max(0.0, beyond_compute) / (2 * self._config.layers)
        latency, rate = _ASSUMED_LINKS["cpu" if self._profile.cpu_threads else "gpu"]
        return latency + rows * self._config.hidden_size * self._config.dtype.itemsize / rate

    def _scaled_tick(self, stages: int, shards: int, speculating: bool) -> CostModel:
        config = self._config
        head = config.head_bytes / config.layer_bytes
        layers = [len(each) for each in split_layers(config, stages, speculating)]
        first = layers[0] + adapter_in_layers(config) * speculating
        slowest = max(first, layers[-1] + head, *layers) / (config.layers + head)
        all_reduces = 2 * max(layers)
        messages_in_a_ring = 2 * (shards - 1) / shards
        messages = all_reduces * messages_in_a_ring + int(stages > 1)
        points = (
            (rows, step * slowest / shards + messages * self._link_seconds(rows)) for rows, step in self._step.points
        )
        return CostModel(CostCurve(points))

    def _assumptions(self, name: str, ranks: int) -> list[str]:
        profile = self._profile
        assumptions = []
        if name not in profile.ticks:
            reason = profile.not_profiled.get(name) or profile.too_few_devices(ranks) or "the profile lacks it"
            assumptions.append(f"not profiled: {reason}")
        if profile.timed_layers and (assumptions or name == tick_name(1, 1)):
            assumptions.append(f"scaled from {profile.timed_layers} of {self._config.layers} layers")
        return assumptions

    def _model(self, name: str, tick: CostModel, stages: int, ranks: int, *models: ModelConfig) -> ProfiledModel:
        """The first of the `models` is the one that is timed. They all share the memory of that many ranks."""
        profile = self._profile
        usable = 0.9 * profile.device_bytes if profile.cpu_threads else profile.device_bytes - _WORKING_BYTES
        if (spare := usable * ranks - sum(model.weight_bytes for model in models)) <= 0:
            raise ValueError(f"{models[0].name} does not fit")
        is_sharded = ranks > stages and name != ALL_CORES
        unsharded = CostCurve((rows, step / ranks) for rows, step in self._step.points) if is_sharded else tick.by_rows
        token_bytes = [CacheLayout(model, 1).token_bytes for model in models]
        return ProfiledModel(
            models[0],
            tick,
            unsharded,
            stages,
            prefill_seconds=profile.prefill_seconds / ranks * models[0].step_bytes / self._config.step_bytes,
            token_bytes=token_bytes[0] / ranks,
            kv_tokens=int(spare // max(1, sum(token_bytes))),
            assumptions=self._assumptions(name, ranks),
            error=max(_MODEL_ERROR, profile.spreads.get(name if name in profile.ticks else tick_name(1, 1), 0.0)),
        )

    def target(self, layout: Layout, devices: Sequence[str]) -> ProfiledModel:
        shape = layout.stages, layout.shards, bool(layout.adapter)
        name = ALL_CORES if layout.on_all_cores else tick_name(*shape)
        tick = self._profile.cost(name) if name in self._profile.ticks else self._scaled_tick(*shape)
        beside = [self._draft] if self._draft and layout.draft_model and not layout.draft_workers else []
        return self._model(name, tick, layout.stages, len(devices), self._config, *beside)

    def draft(self, layout: Layout, device: str) -> ProfiledModel:
        assert self._draft is not None
        return self._model(DRAFT, self._profile.cost(DRAFT), 1, 1, self._draft)

    def further_layouts(self) -> list[Layout]:
        was_timed = ALL_CORES in self._profile.ticks and len(self.devices) == self._profile.devices
        return [Layout(tuple(self.devices), on_all_cores=True)] if was_timed else []

    def doubts(self, layout: Layout, rows: float) -> list[str]:
        profile = self._profile
        doubts = {
            "batch beyond those profiled": rows > self._step.sizes[-1],
            "replicas share memory bandwidth": layout.replicas > 1 and profile.cpu_threads,
            "context unlike the profile's": not 0.5 <= self._context / profile.context <= 2,
            "a pool is predicted from its two models' steps": layout.draft_workers,
        }
        return [doubt for doubt, applies in doubts.items() if applies]
