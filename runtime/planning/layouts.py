"""Cost models (Spexis Table 1, NebulaSD equation 3): each way to use the devices, and its predicted speed."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from runtime.engine.costs import CostCurve
from runtime.engine.depth import tokens_per_round
from runtime.model.config import ModelConfig
from runtime.pipeline.adapter import AdapterConfig
from runtime.pipeline.layout import allowed_splits, split_layers
from runtime.pipeline.selection import rows_per_tick, tokens_per_tick
from runtime.planning.profile import Profile, tick_name
from runtime.pool.profile import rounds_per_second, stage_seconds
from runtime.pool.state import DRAFT, STAGE_NAMES, TARGET

_DEPTHS = range(1, 8)
# For a link that was not profiled: a message's latency, and bytes a second.
_ASSUMED_LINKS = {"cpu": (2e-4, 2e9), "gpu": (2e-5, 25e9)}


@dataclass(frozen=True)
class Workload:
    concurrency: int  # requests at once, over all replicas
    prompt_tokens: int
    new_tokens: int
    acceptance: float = 0.7  # of a draft model's tokens


@dataclass
class Prediction:
    name: str
    flags: list[str]
    batch: int  # of each replica
    decode_rate: float  # tokens/s, of one replica until `_complete`
    bottleneck: str | None
    extrapolated: list[str]
    replicas: int = 1
    tokens_per_second: float = 0.0  # generated tokens, with the time that their prompts take


class CostModel:
    def __init__(
        self,
        profile: Profile,
        config: ModelConfig,
        workload: Workload,
        draft: ModelConfig | None = None,
        adapter: tuple[str, AdapterConfig] | None = None,
    ) -> None:
        """`adapter` is its folder and its configuration."""
        self._profile, self._config, self._workload = profile, config, workload
        self._draft, self._adapter = draft, adapter
        self._step = CostCurve(profile.ticks[tick_name(1, 1)])
        self._gains = {depth: tokens_per_round(workload.acceptance, depth) for depth in _DEPTHS}

    def _link_seconds(self, rows: float) -> float:
        """One message of hidden states: what a profiled TP took beyond its compute, or else an assumption."""
        for shards in range(2, self._profile.devices + 1):
            if points := self._profile.ticks.get(tick_name(1, shards)):
                return max(0.0, CostCurve(points)(rows) - self._step(rows) / shards) / (2 * self._config.layers)
        latency, rate = _ASSUMED_LINKS["cpu" if self._profile.cpu_threads else "gpu"]
        return latency + rows * self._config.hidden_size * self._config.dtype.itemsize / rate

    def _tick(self, stages: int, shards: int, speculating: bool) -> tuple[Callable[[float], float], list[str]]:
        """A tick's seconds by rows, and what was extrapolated."""
        if points := self._profile.ticks.get(tick_name(stages, shards, speculating)):
            return CostCurve(points), []
        config, head = self._config, self._config.head_bytes / self._config.layer_bytes
        layers = [len(each) for each in split_layers(config, stages, speculating)]
        slowest = max(layers[0] + (head + 1) * speculating, layers[-1] + head, *layers) / (config.layers + head)
        # Two ring all-reduces a layer, and a hand-over.
        messages = 2 * max(layers) * 2 * (shards - 1) / shards + (stages > 1)

        def seconds(rows: float) -> float:
            return self._step(rows) * slowest / shards + messages * self._link_seconds(rows)

        return seconds, ["layout not profiled"]

    def _batch(self, replicas: int, ranks: int, *models: ModelConfig) -> tuple[int, str | None]:
        """The requests that a replica runs at once, and the bottleneck if memory is what limits them."""
        spare = 0.9 * self._profile.device_bytes * ranks - sum(model.weight_bytes for model in models)
        token_bytes = sum(model.kv_layout(1).token_bytes for model in models)
        fitting = int(spare // (token_bytes * (self._workload.prompt_tokens + self._workload.new_tokens)))
        wanted = -(-self._workload.concurrency // replicas)
        return (fitting, "KV memory") if fitting < wanted else (wanted, None)

    def _complete(self, prediction: Prediction, replicas: int, prefill_ranks: int, rows: float) -> Prediction:
        """Adds what all layouts share: replicas, prefill, and the limits of one device running `rows`."""
        profile, workload = self._profile, self._workload
        busy, context = min(replicas, workload.concurrency), workload.prompt_tokens + workload.new_tokens / 2
        doubts = {
            "batch beyond those profiled": rows > self._step.sizes[-1],
            "replicas share memory bandwidth": busy > 1 and profile.cpu_threads,
            "context unlike the profile's": not 0.5 <= context / profile.context <= 2,
        }
        decoding = workload.new_tokens / prediction.decode_rate
        prefilling = workload.prompt_tokens * profile.prefill_seconds / prefill_ranks
        device_limit = "compute" if self._step(2 * rows) > 1.5 * self._step(rows) else "reading the weights"
        return replace(
            prediction,
            replicas=replicas,
            decode_rate=busy * prediction.decode_rate,
            tokens_per_second=busy * workload.new_tokens / (decoding + prefilling),
            bottleneck="prefill" if prefilling > decoding else prediction.bottleneck or device_limit,
            extrapolated=prediction.extrapolated + [doubt for doubt, applies in doubts.items() if applies],
        )

    def split(
        self, replicas: int, stages: int, shards: int, drop: float | None = None, accuracy: float = 0.0
    ) -> Prediction | None:
        """Plain decoding, PP, TP or both; with a drop ratio, SP at that accuracy. None if it does not fit."""
        batch, memory_limit = self._batch(replicas, stages * shards, self._config)
        if batch < 1:
            return None
        tick, notes = self._tick(stages, shards, drop is not None)
        names, flags = [], []
        if drop is None:
            tokens = batch / stages
            rows = tokens if batch < stages else math.ceil(tokens)
            limit = "pipeline bubbles" if batch < stages else None
        else:
            rows, tokens = (count(batch, stages, accuracy, drop) for count in (rows_per_tick, tokens_per_tick))
            limit = "rejected drafts" if tokens < 0.75 * rows else None
        if stages > 1:
            names.append(f"{'PP' if drop is None else 'SP'} {stages}{f' dropping {drop:g}' if drop else ''}")
            flags += ["--pipeline-parallel-size", str(stages)]
        if drop is not None and self._adapter:
            flags += ["--adapter", self._adapter[0], "--drop-ratio", f"{drop:g}"]
        if shards > 1:
            names.append(f"TP {shards}")
            flags += ["--tensor-parallel-size", str(shards)]
            if tick(rows) > 1.5 * self._step(rows) / (stages * shards):
                limit = "communication"
        name = " × ".join(names) or "plain decoding"
        one = Prediction(name, flags, batch, tokens / tick(rows), memory_limit or limit, notes)
        return self._complete(one, replicas, stages * shards, rows)

    def _speculative_splits(self, replicas: int, stages: int, shards: int) -> Iterator[Prediction | None]:
        """SP, and selective SP at its best drop ratio."""
        adapter = self._adapter[1] if self._adapter else None
        if adapter and adapter.stages == stages and (measured := adapter.report.get("held out")):
            yield self.split(replicas, stages, shards, 0.0, measured["accuracy"])
            kept = measured["accuracy after dropping the least confident"]
            selective = (self.split(replicas, stages, shards, int(drop[:-1]) / 100, kept[drop]) for drop in kept)
            yield max(filter(None, selective), key=lambda each: each.decode_rate, default=None)

    def _with_draft(self, draft: ModelConfig, devices: int) -> Iterator[Prediction]:
        """One-device speculation on every device, and each pool, all at their best depth."""
        costs, requests = (CostCurve(self._profile.ticks["draft"]), self._step), self._workload.concurrency
        notes, flags = [f"acceptance {self._workload.acceptance:g} assumed"], ["--draft-model", draft.name]
        batch, limit = self._batch(devices, 1, self._config, draft)
        if batch >= 1:
            rates = {k: batch * gain / sum(stage_seconds(costs, (batch, batch), k)) for k, gain in self._gains.items()}
            depth = max(rates, key=rates.__getitem__)
            one = Prediction(
                "draft model", [*flags, f"--num-speculative-tokens={depth}"], batch, rates[depth], limit, notes
            )
            yield self._complete(one, devices, 1, batch * (depth + 1))

        fitting = [self._batch(1, 1, model)[0] for model in (draft, self._config)]
        limits = [max(1, count // 2) for count in fitting]  # a worker holds two banks
        sizes = [min(limit, max(1, requests // devices)) for limit in limits]
        if min(fitting) >= 1:
            for drafts in range(1, devices):
                workers = drafts, devices - drafts
                rates = {
                    k: gain * rounds_per_second(costs, limits, workers, requests, k) for k, gain in self._gains.items()
                }
                depth = max(rates, key=rates.__getitem__)
                seconds = stage_seconds(costs, sizes, depth)
                slower = min((DRAFT, TARGET), key=lambda stage: workers[stage] * sizes[stage] / seconds[stage])
                pool = Prediction(
                    "pool {}+{}".format(*workers),
                    [
                        *flags,
                        f"--num-speculative-tokens={depth}",
                        f"--draft-workers={drafts}",
                        f"--target-workers={workers[TARGET]}",
                    ],
                    sizes[TARGET],
                    rates[depth],
                    f"{STAGE_NAMES[slower]} workers",
                    [*notes, "layout not profiled"],
                )
                yield self._complete(pool, 1, workers[TARGET], sizes[TARGET] * (depth + 1))

    def rank(self, devices: int) -> list[Prediction]:
        """Every layout of `devices` that fits, fastest first."""
        found: list[Prediction | None] = [*self._with_draft(self._draft, devices)] if self._draft else []
        for replicas in (count for count in range(1, devices + 1) if devices % count == 0):
            for stages, shards in allowed_splits(self._config, devices // replicas):
                found += [self.split(replicas, stages, shards), *self._speculative_splits(replicas, stages, shards)]
        batch, limit = self._batch(1, devices, self._config)
        if (points := self._profile.ticks.get("all cores")) and devices == self._profile.devices and batch >= 1:
            one = Prediction("plain decoding on all cores", [], batch, batch / CostCurve(points)(batch), limit, [])
            found.append(self._complete(one, 1, devices, batch))
        return sorted(filter(None, found), key=lambda each: -each.tokens_per_second)
