"""Lists each way to use the devices, and predicts its speed by Spexis's Table 1 and NebulaSD's equation 3."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from runtime.costs import CostCurve, CostModel
from runtime.engine.config.groups import SCRIPTED
from runtime.model.config import ModelConfig
from runtime.model.kv_cache import CacheLayout
from runtime.model.sharding import undivided
from runtime.pipeline.adapter import AdapterConfig
from runtime.pipeline.selection import rows_per_tick, tokens_per_tick
from runtime.pipeline.splitting import adapter_in_layers, split_layers
from runtime.planning.pools import PoolLayout
from runtime.planning.profile import Profile, tick_name
from runtime.pool.admission import MOST_DEFAULT_HOST_BYTES, RESERVED_AHEAD
from runtime.speculation.depth import tokens_per_round

_DEPTHS = range(1, 8)
_WORKING_BYTES = 2 * 2**30  # a GPU's memory for activations, logits and graphs
# A link that was not profiled is assumed to have this latency in seconds, and these bytes a second.
_ASSUMED_LINKS = {"cpu": (2e-4, 2e9), "gpu": (2e-5, 25e9)}
_MODEL_ERROR = 0.1  # a prediction's least error, which `bench.pipeline` measures
_EXTRAPOLATED_ERROR = 0.25  # the least error of a prediction that goes beyond the profile


@dataclass(frozen=True)
class Workload:
    concurrency: int  # requests at once, over all replicas
    prompt_tokens: int
    new_tokens: int
    acceptance: float = 0.7  # the share of a draft model's tokens that the target accepts


@dataclass
class Prediction:
    name: str
    flags: list[str]
    batch: int  # the requests that one replica runs at once
    decode_rate: float  # tokens/s once every prompt is in
    bottleneck: str | None
    extrapolated: list[str]
    error: float  # the share by which the rates may be out, either way
    replicas: int = 1
    tokens_per_second: float = 0.0  # generated tokens, with the time that their prompts take


class _Tick(NamedTuple):
    """What one step of a layout costs, and how far that can be trusted."""

    cost: CostModel
    extrapolated: list[str]
    spread: float


def _split_name(stages: int, shards: int, kind: str = "PP", suffix: str = "") -> str:
    parts = [f"{kind} {stages}{suffix}"] if stages > 1 else []
    if shards > 1:
        parts.append(f"TP {shards}")
    return " × ".join(parts)


def _split_flags(stages: int, shards: int) -> list[str]:
    stage_flags = ["--pipeline-parallel-size", str(stages)] if stages > 1 else []
    shard_flags = ["--tensor-parallel-size", str(shards)] if shards > 1 else []
    return stage_flags + shard_flags


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


class LayoutPredictor:
    def __init__(
        self,
        profile: Profile,
        config: ModelConfig,
        workload: Workload,
        draft: ModelConfig | None = None,
        adapter: tuple[str, AdapterConfig] | None = None,
    ) -> None:
        """`adapter` is the folder and the configuration of an adapter for speculative parallelism."""
        self._profile = profile
        self._config = config
        self._workload = workload
        self._draft = draft
        self._adapter = adapter
        self._step = CostCurve(profile.ticks[tick_name(1, 1)])

    def _link_seconds(self, rows: float) -> float:
        """The time to send hidden states once: what a profiled TP took beyond its compute, or else an assumption."""
        for shards in range(2, self._profile.devices + 1):
            if points := self._profile.ticks.get(tick_name(1, shards)):
                beyond_compute = CostCurve(points)(rows) - self._step(rows) / shards
                return max(0.0, beyond_compute) / (2 * self._config.layers)
        latency, rate = _ASSUMED_LINKS["cpu" if self._profile.cpu_threads else "gpu"]
        return latency + rows * self._config.hidden_size * self._config.dtype.itemsize / rate

    def _tick(self, stages: int, shards: int, speculating: bool = False) -> _Tick:
        """A layout's profiled tick, or else one that is scaled from a single device's."""
        profile = self._profile
        config = self._config
        name = tick_name(stages, shards, speculating)
        few_layers = [f"scaled from {profile.timed_layers} of {config.layers} layers"] if profile.timed_layers else []
        if name in profile.ticks:
            notes = few_layers if stages * shards == 1 else []
            return _Tick(profile.cost(name), notes, profile.spreads.get(name, 0.0))
        head = config.head_bytes / config.layer_bytes
        layers = [len(each) for each in split_layers(config, stages, speculating)]
        first = layers[0] + adapter_in_layers(config) * speculating
        slowest = max(first, layers[-1] + head, *layers) / (config.layers + head)
        all_reduces = 2 * max(layers)
        messages_in_a_ring = 2 * (shards - 1) / shards
        hand_overs = int(stages > 1)
        messages = all_reduces * messages_in_a_ring + hand_overs
        by_rows = CostCurve(
            (rows, step * slowest / shards + messages * self._link_seconds(rows)) for rows, step in self._step.points
        )
        too_few = f"it needs {stages * shards} devices, and the profiled machine has {profile.devices}"
        reason = profile.not_profiled.get(name) or (
            too_few if stages * shards > profile.devices else "the profile lacks it"
        )
        notes = [f"not profiled: {reason}", *few_layers]
        return _Tick(CostModel(by_rows), notes, profile.spreads.get(tick_name(1, 1), 0.0))

    def _batch(self, replicas: int, ranks: int, *models: ModelConfig) -> tuple[int, str | None]:
        """The requests that a replica runs at once, and the bottleneck if memory is what limits them."""
        memory = self._profile.device_bytes
        usable = 0.9 * memory if self._profile.cpu_threads else memory - _WORKING_BYTES
        spare = usable * ranks - sum(model.weight_bytes for model in models)
        tokens = self._workload.prompt_tokens + self._workload.new_tokens
        fitting = int(spare // sum(CacheLayout(model, 1).request_bytes(tokens) for model in models))
        wanted = -(-self._workload.concurrency // replicas)
        return (fitting, "KV memory") if fitting < wanted else (wanted, None)

    def _complete(self, prediction: Prediction, replicas: int, prefill_ranks: int, rows: float) -> Prediction:
        """Extends one replica's prediction with the other replicas, prefill, and the limits of a forward of `rows`."""
        profile = self._profile
        workload = self._workload
        busy = min(replicas, workload.concurrency)
        context = workload.prompt_tokens + workload.new_tokens / 2
        doubts = {
            "batch beyond those profiled": rows > self._step.sizes[-1],
            "replicas share memory bandwidth": busy > 1 and profile.cpu_threads,
            "context unlike the profile's": not 0.5 <= context / profile.context <= 2,
        }
        extrapolated = prediction.extrapolated + [doubt for doubt, applies in doubts.items() if applies]
        decoding = workload.new_tokens / prediction.decode_rate
        prefilling = workload.prompt_tokens * profile.prefill_seconds / prefill_ranks
        device_limit = "compute" if self._step(2 * rows) > 1.5 * self._step(rows) else "reading the weights"
        replica_flags = ["--data-parallel-size", str(replicas)] if replicas > 1 else []
        return replace(
            prediction,
            flags=prediction.flags + replica_flags,
            replicas=replicas,
            decode_rate=busy * prediction.decode_rate,
            tokens_per_second=busy * workload.new_tokens / (decoding + prefilling),
            bottleneck="prefill" if prefilling > decoding else prediction.bottleneck or device_limit,
            extrapolated=extrapolated,
            error=max(prediction.error, _EXTRAPOLATED_ERROR if extrapolated else _MODEL_ERROR),
        )

    def split(
        self, replicas: int, stages: int, shards: int, drop: float | None = None, accuracy: float = 0.0
    ) -> Prediction | None:
        """Predicts plain decoding, PP and TP; or, given a drop ratio, SP at that accuracy. None if it does not fit."""
        batch, memory_limit = self._batch(replicas, stages * shards, self._config)
        if batch < 1:
            return None
        tick = self._tick(stages, shards, drop is not None)
        flags = _split_flags(stages, shards)
        if drop is None:
            name = _split_name(stages, shards) or "plain decoding"
            tokens = batch / stages
            rows = tokens if batch < stages else math.ceil(tokens)
            limit = "pipeline bubbles" if batch < stages else None
        else:
            name = _split_name(stages, shards, "SP", f" dropping {drop:g}" if drop else "")
            rows, tokens = (count(batch, stages, accuracy, drop) for count in (rows_per_tick, tokens_per_tick))
            limit = "rejected drafts" if tokens < 0.75 * rows else None
            flags += ["--adapter", self._adapter[0], "--drop-ratio", f"{drop:g}"] if self._adapter else []
        seconds = tick.cost.forward(rows, max(1, rows) * self._profile.context)
        if shards > 1 and seconds > 1.5 * self._step(rows) / (stages * shards):
            limit = "communication"
        one = Prediction(name, flags, batch, tokens / seconds, memory_limit or limit, tick.extrapolated, tick.spread)
        return self._complete(one, replicas, stages * shards, rows)

    def _speculative_splits(self, replicas: int, stages: int, shards: int) -> Iterator[Prediction | None]:
        """Predicts SP, and selective SP at its best drop ratio."""
        if self._adapter is None or stages == 1:
            return
        folder, adapter = self._adapter
        fits = adapter.stages == stages or folder == SCRIPTED
        if fits and (measured := adapter.report.get("held out")):
            yield self.split(replicas, stages, shards, 0.0, measured["accuracy"])
            kept = measured["accuracy after dropping the least confident"]
            selective = (self.split(replicas, stages, shards, int(drop[:-1]) / 100, kept[drop]) for drop in kept)
            yield max(filter(None, selective), key=lambda each: each.decode_rate, default=None)

    def _drafting(self, draft: ModelConfig, depth: int) -> tuple[list[str], str]:
        """The flags that turn drafting on, and a note of the acceptance that is assumed."""
        flags = ["--draft-model", draft.name, f"--num-speculative-tokens={depth}"]
        return flags, f"acceptance {self._workload.acceptance:g} assumed"

    def with_draft(self, draft: ModelConfig, replicas: int, stages: int, shards: int) -> Prediction | None:
        """Predicts a draft model on the first rank, at its best depth. A round crosses every stage once."""
        batch, limit = self._batch(replicas, stages * shards, self._config, draft)
        if batch < 1:
            return None
        tick = self._tick(stages, shards)
        draft_cost = self._profile.cost("draft")
        together = math.ceil(batch / stages)
        keys = together * self._profile.context
        for_batch, for_request = self._profile.round_host_seconds

        def rate(depth: int) -> float:
            on_devices = draft_cost.drafting(together, depth, keys) + stages * tick.cost.verification(
                together, depth, keys
            )
            seconds = for_batch + together * for_request + on_devices
            return batch * tokens_per_round(self._workload.acceptance, depth) / seconds

        depth = max(_DEPTHS, key=rate)
        flags, assumed = self._drafting(draft, depth)
        name = " × ".join(filter(None, ["draft model", _split_name(stages, shards)]))
        notes = [assumed, *tick.extrapolated]
        one = Prediction(name, flags + _split_flags(stages, shards), batch, rate(depth), limit, notes, tick.spread)
        return self._complete(one, replicas, stages * shards, together * (depth + 1))

    def pool(self, draft: ModelConfig, drafts: int, targets: int, shards: int) -> Prediction | None:
        """Predicts pools of draft and target workers, at their best depth."""
        profile = self._profile
        workload = self._workload
        fitting = min(self._batch(1, 1, draft)[0], self._batch(1, shards, self._config)[0])
        if fitting < 1:
            return None
        max_batch = max(1, fitting // 2)  # A worker holds two batches.
        tick = self._tick(1, shards)
        pool = PoolLayout(
            profile.cost("draft"), tick.cost, drafts, targets, profile.context, profile.round_host_seconds
        )

        def rate(depth: int) -> float:
            rounds = pool.rate(workload.concurrency, depth, max_batch).rounds_per_second
            return rounds * tokens_per_round(workload.acceptance, depth)

        depth = max(_DEPTHS, key=rate)
        _, draft_batch, batch, bottleneck = pool.rate(workload.concurrency, depth, max_batch)
        flags, assumed = self._drafting(draft, depth)
        flags += [f"--draft-workers={drafts}", f"--target-workers={targets}", f"--draft-max-num-seqs={draft_batch}"]
        tokens = workload.concurrency * (workload.prompt_tokens + workload.new_tokens + RESERVED_AHEAD)
        host_bytes = tokens * sum(model.kv_layout(1).token_bytes for model in (draft, self._config))
        if host_bytes > MOST_DEFAULT_HOST_BYTES / 2:
            flags.append(f"--host-kv-gb={math.ceil(host_bytes / 2**30)}")
        one = Prediction(
            " × ".join(filter(None, [f"pool {drafts}+{targets}", _split_name(1, shards)])),
            flags + _split_flags(1, shards),
            batch,
            rate(depth),
            bottleneck,
            [assumed, "not profiled: a pool is predicted from its two models' steps", *tick.extrapolated],
            tick.spread,
        )
        return self._complete(one, 1, targets * shards, batch * (depth + 1))

    def _pools(self, draft: ModelConfig, devices: int) -> Iterator[Prediction | None]:
        for drafts in range(1, devices):
            for shards in (each for each in _divisors(devices - drafts) if not undivided(self._config, each)):
                yield self.pool(draft, drafts, (devices - drafts) // shards, shards)

    def _on_all_cores(self, devices: int) -> Prediction | None:
        batch, limit = self._batch(1, devices, self._config)
        if not (points := self._profile.ticks.get("all cores")) or devices != self._profile.devices or batch < 1:
            return None
        rate = batch / CostCurve(points)(batch)
        spread = self._profile.spreads.get("all cores", 0.0)
        one = Prediction("plain decoding on all cores", [], batch, rate, limit, [], spread)
        return self._complete(one, 1, devices, batch)

    def _why_not(self, stages: int, shards: int) -> str | None:
        if stages > self._config.layers:
            return f"the model has only {self._config.layers} layers"
        if what := undivided(self._config, shards):
            return f"{shards} does not divide {what}"
        if self._batch(1, stages * shards, self._config)[0] < 1:
            return f"the model and one request do not fit {stages * shards} device(s)"
        return None

    def rank(self, devices: int) -> tuple[list[Prediction], dict[str, str]]:
        """Returns every layout of `devices` that can run, fastest first, and why each other split cannot."""
        found = [self._on_all_cores(devices)]
        left_out = {}
        for ranks in _divisors(devices):
            for stages in _divisors(ranks):
                layout = devices // ranks, stages, ranks // stages
                if reason := self._why_not(*layout[1:]):
                    left_out[_split_name(*layout[1:]) or "plain decoding"] = reason
                    continue
                found += [self.split(*layout), *self._speculative_splits(*layout)]
                found += [self.with_draft(self._draft, *layout)] if self._draft else []
        found += self._pools(self._draft, devices) if self._draft else []
        # Rounding lets equal rates tie, and the simpler layout, which was found first, then stays ahead.
        return sorted(filter(None, found), key=lambda each: -round(each.tokens_per_second, 9)), left_out
