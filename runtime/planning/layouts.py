"""Cost models (Spexis Table 1, NebulaSD equation 3): each way to use the devices, and its predicted speed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from runtime.engine.costs import CostCurve
from runtime.engine.depth import tokens_per_round
from runtime.model.config import ModelConfig
from runtime.pipeline.adapter import AdapterConfig
from runtime.pipeline.layout import allowed_splits, split_layers
from runtime.pipeline.selection import rows_per_tick, tokens_per_tick
from runtime.planning.profile import Profile, tick_name
from runtime.pool.profile import rounds_per_second, stage_seconds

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
    flags: str
    replicas: int
    batch: int  # of each replica
    decode_rate: float  # tokens/s over all replicas
    prefill_seconds: float  # a token, over all replicas
    bottleneck: str
    extrapolated: list[str]

    def tokens_per_second(self, workload: Workload) -> float:
        """Generated tokens, with the time that their prompts take."""
        return 1 / (1 / self.decode_rate + self.prefill_seconds * workload.prompt_tokens / workload.new_tokens)


class CostModel:
    def __init__(
        self,
        profile: Profile,
        config: ModelConfig,
        workload: Workload,
        draft: ModelConfig | None = None,
        adapter: tuple[str, AdapterConfig] | None = None,
    ) -> None:
        self._profile, self._config, self._workload, self._draft, self._adapter = (
            profile,
            config,
            workload,
            draft,
            adapter,
        )
        self._step = CostCurve(profile.ticks[tick_name(1, 1)])

    def _link_seconds(self, rows: float) -> float:
        """One message of hidden states: what a profiled TP took beyond its compute, or else an assumption."""
        for shards in range(2, 17):
            if points := self._profile.ticks.get(tick_name(1, shards)):
                return max(0.0, CostCurve(points)(rows) - self._step(rows) / shards) / (2 * self._config.layers)
        latency, rate = _ASSUMED_LINKS["cpu" if self._profile.cpu_threads else "gpu"]
        return latency + rows * self._config.hidden_size * self._config.dtype.itemsize / rate

    def _tick(self, stages: int, shards: int, speculating: bool) -> tuple[Callable[[float], float], list[str]]:
        if points := self._profile.ticks.get(tick_name(stages, shards, speculating)):
            return CostCurve(points), []
        config, head = self._config, self._config.head_bytes / self._config.layer_bytes
        layers = [len(each) for each in split_layers(config, stages, speculating)]
        slowest = max(layers[0] + (head + 1) * speculating, layers[-1] + head, *layers) / (config.layers + head)
        messages = 2 * max(layers) * 2 * (shards - 1) / shards + (
            stages > 1
        )  # two ring all-reduces a layer, and a hand-over

        def seconds(rows: float) -> float:
            return self._step(rows) * slowest / shards + messages * self._link_seconds(rows)

        return seconds, ["layout not profiled"]

    def _batch(self, replicas: int, ranks: int, models: list[ModelConfig]) -> tuple[int, bool]:
        """The requests that a replica runs at once, and whether KV memory is what limits them."""
        spare = 0.9 * self._profile.device_bytes * ranks - sum(model.weight_bytes for model in models)
        each = (self._workload.prompt_tokens + self._workload.new_tokens) * sum(
            model.kv_layout(1).token_bytes for model in models
        )
        fitting, wanted = int(spare // each), -(-self._workload.concurrency // replicas)
        return min(fitting, wanted), fitting < wanted

    def _predict(
        self,
        name: str,
        flags: str,
        replicas: int,
        ranks: int,
        batch: int,
        rate: float,
        rows: float,
        limit: str | None,
        notes: list[str],
    ) -> Prediction:
        busy = min(replicas, self._workload.concurrency)
        notes = notes + ["batch beyond those profiled"] * (rows > self._step.sizes[-1])
        notes += ["replicas share memory bandwidth"] * bool(busy > 1 and self._profile.cpu_threads)
        context = self._workload.prompt_tokens + self._workload.new_tokens / 2
        notes += ["context unlike the profile's"] * (not 0.5 <= context / self._profile.context <= 2)
        prediction = Prediction(
            name, flags, replicas, batch, rate * busy, self._profile.prefill_seconds / ranks / busy, "", notes
        )
        device_limit = "compute" if self._step(2 * rows) > 1.5 * self._step(rows) else "reading the weights"
        prefill_bound = prediction.tokens_per_second(self._workload) < prediction.decode_rate / 2
        prediction.bottleneck = "prefill" if prefill_bound else limit or device_limit
        return prediction

    def split(
        self, replicas: int, stages: int, shards: int, drop: float | None = None, accuracy: float = 0.0
    ) -> Prediction | None:
        """Plain decoding, PP, TP or both; with a drop ratio, SP at that accuracy. None if it does not fit."""
        batch, short = self._batch(replicas, stages * shards, [self._config])
        if batch < 1:
            return None
        tick, notes = self._tick(stages, shards, drop is not None)
        flags = f" --pipeline-parallel-size {stages}" * (stages > 1) + f" --tensor-parallel-size {shards}" * (
            shards > 1
        )
        parts = [f"PP {stages}"] * (stages > 1) + [f"TP {shards}"] * (shards > 1)
        if drop is None:
            rows, tokens, limit = (
                float(-(-batch // stages)),
                batch / stages,
                "pipeline bubbles" if batch < stages else None,
            )
        else:
            rows, tokens = (count(batch, stages, accuracy, drop) for count in (rows_per_tick, tokens_per_tick))
            parts[0], limit = (
                f"SP {stages}" + f" dropping {drop:g}" * bool(drop),
                "rejected drafts" if tokens < 0.75 * rows else None,
            )
            flags += f" --adapter {self._adapter[0]} --drop-ratio {drop:g}" if self._adapter else ""
        if shards > 1 and tick(rows) > 1.5 * self._step(rows) / (stages * shards):
            limit = "communication"
        name = " × ".join(parts) or "plain decoding"
        return self._predict(
            name,
            flags,
            replicas,
            stages * shards,
            batch,
            tokens / tick(rows),
            rows,
            "KV memory" if short else limit,
            notes,
        )

    def _speculating(self, replicas: int, stages: int, shards: int) -> Iterator[Prediction | None]:
        if (
            not self._adapter
            or self._adapter[1].stages != stages
            or not (measured := self._adapter[1].report.get("held out"))
        ):
            return
        yield self.split(replicas, stages, shards, 0.0, measured["accuracy"])
        kept = measured["accuracy after dropping the least confident"].items()
        selective = [
            self.split(replicas, stages, shards, int(drop.rstrip("%")) / 100, accuracy) for drop, accuracy in kept
        ]
        yield max(filter(None, selective), key=lambda each: each.decode_rate, default=None)

    def _drafting(self, devices: int) -> Iterator[Prediction]:
        if not self._draft:
            return
        costs, notes = (
            (CostCurve(self._profile.ticks["draft"]), self._step),
            [f"acceptance {self._workload.acceptance:g} assumed"],
        )
        gains = {depth: tokens_per_round(self._workload.acceptance, depth) for depth in _DEPTHS}
        batch, short = self._batch(devices, 1, [self._config, self._draft])
        if batch >= 1:
            rate, depth = max(
                (batch * gains[depth] / sum(stage_seconds(costs, (batch, batch), depth)), depth) for depth in _DEPTHS
            )
            flags = f" --draft-model {self._draft.name} --num-speculative-tokens {depth}"
            yield self._predict(
                "draft model",
                flags,
                devices,
                1,
                batch,
                rate,
                batch * (depth + 1),
                "KV memory" if short else None,
                notes,
            )
        for drafts in range(1, devices):
            workers, requests = (drafts, devices - drafts), self._workload.concurrency
            # Each worker holds two banks.
            limits = [min(self._batch(1, 1, [model])[0], requests) // 2 or 1 for model in (self._draft, self._config)]
            if self._batch(1, 1, [self._config])[0] < 1:
                return
            rate, depth = max(
                (gains[depth] * rounds_per_second(costs, limits, workers, requests, depth), depth) for depth in _DEPTHS
            )
            sizes = [min(limit, max(1, requests // devices)) for limit in limits]
            seconds = stage_seconds(costs, sizes, depth)
            slower = "draft" if drafts * sizes[0] / seconds[0] < workers[1] * sizes[1] / seconds[1] else "target"
            flags = f" --draft-model {self._draft.name} --num-speculative-tokens {depth}"
            flags += f" --draft-workers {drafts} --target-workers {workers[1]}"
            name = f"pool {drafts}+{workers[1]}"
            yield self._predict(
                name,
                flags,
                1,
                workers[1],
                sizes[1],
                rate,
                sizes[1] * (depth + 1),
                f"{slower} workers",
                [*notes, "layout not profiled"],
            )

    def rank(self, devices: int) -> list[Prediction]:
        """Every layout of `devices` that fits, fastest first."""
        found: list[Prediction | None] = [*self._drafting(devices)]
        for replicas in (count for count in range(1, devices + 1) if devices % count == 0):
            for stages, shards in allowed_splits(self._config, devices // replicas):
                found += [self.split(replicas, stages, shards), *self._speculating(replicas, stages, shards)]
        if (points := self._profile.ticks.get("all cores")) and devices == self._profile.devices:
            batch, short = self._batch(1, devices, [self._config])
            found.append(
                self._predict(
                    "plain decoding on all cores",
                    "",
                    1,
                    devices,
                    batch,
                    batch / CostCurve(points)(batch),
                    batch,
                    "KV memory" if short else None,
                    [],
                )
            )
        return sorted(filter(None, found), key=lambda each: -each.tokens_per_second(self._workload))
