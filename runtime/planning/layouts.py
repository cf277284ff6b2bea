"""The ways to run a model on some devices."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from runtime.kernels.interface import CELL_POSITIONS
from runtime.model.config import ModelConfig
from runtime.model.sharding import undivided

_MOST_RANKS = 32  # A replica has at most this many ranks.
_MOST_POOL_DEVICES = 16  # A pool is on one machine.


class Layout(NamedTuple):
    devices: tuple[str, ...]  # the kind of each worker's device, in the order of the `device` option
    replicas: int = 1
    stages: int = 1
    shards: int = 1
    draft_model: str | None = None
    depth: int = 0
    adapter: str | None = None
    drop: float = 0.0
    draft_workers: int = 0
    target_workers: int = 0
    target_batch: int = 0  # in a pool, the most requests that a target verifies at once
    ahead: bool = False  # whether a pool drafts ahead
    on_all_cores: bool = False  # whether one process takes the cores that stand for all the devices of a CPU

    @property
    def split_name(self) -> str:
        parts = []
        if self.stages > 1:
            kind = "SP" if self.adapter else "PP"
            dropping = f" dropping {self.drop:g}" if self.drop > 0 else ""
            parts.append(f"{kind} {self.stages}{dropping}")
        if self.shards > 1:
            parts.append(f"TP {self.shards}")
        return " × ".join(parts)

    @property
    def name(self) -> str:
        drafting = "draft model" if self.draft_model else ""
        if self.draft_workers:
            drafting = f"pool {self.draft_workers}+{self.target_workers}" + (" ahead" if self.ahead else "")
        name = " × ".join(filter(None, [drafting, self.split_name])) or "plain decoding"
        if self.on_all_cores:
            name += " on all cores"
        return f"{name}, {self.replicas} replicas" if self.replicas > 1 else name

    @property
    def mode(self) -> str:
        """The family of layouts that this one is in, whatever its sizes."""
        if self.draft_workers:
            return "a pool drafting ahead" if self.ahead else "a pool"
        if self.stages > 1:
            return "SP" if self.adapter else "PP"
        split = "TP" if self.shards > 1 else "replicas"
        return f"{split} with a draft" if self.draft_model else split

    @property
    def options(self) -> dict[str, Any]:
        """The engine's keywords for this layout, but for `device`."""
        sizes = {
            "data_parallel_size": self.replicas,
            "pipeline_parallel_size": self.stages,
            "tensor_parallel_size": self.shards,
        }
        options: dict[str, Any] = {name: size for name, size in sizes.items() if size > 1}
        if self.draft_model:
            options |= {"draft_model": self.draft_model, "num_speculative_tokens": self.depth}
        if self.adapter:
            options |= {"adapter": self.adapter, "drop_ratio": self.drop}
        if self.draft_workers:
            options |= {"draft_workers": self.draft_workers, "target_workers": self.target_workers}
            options["draft_ahead"] = "on" if self.ahead else "off"
        return options

    def devices_by_replica(self) -> list[tuple[str, ...]]:
        each = len(self.devices) // self.replicas
        return [self.devices[first : first + each] for first in range(0, len(self.devices), each)]


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def why_not(config: ModelConfig, layout: Layout) -> str | None:
    """Why the model cannot be split in that way, whatever the devices."""
    if layout.stages > config.layers:
        return f"the model has only {config.layers} layers"
    if layout.adapter and config.delta and layout.stages > CELL_POSITIONS:
        return f"a recurrent model can speculate over at most {CELL_POSITIONS} stages"
    what = undivided(config, layout.shards)
    return what and f"{layout.shards} does not divide {what}"


def splits(devices: Sequence[str]) -> Iterator[Layout]:
    """Every replicas × stages × shards, the simplest first."""
    for ranks in (each for each in _divisors(len(devices)) if each <= _MOST_RANKS):
        for stages in _divisors(ranks):
            yield Layout(tuple(devices), len(devices) // ranks, stages, ranks // stages)


def _sides(devices: Sequence[str], replicas: int, drafting: int, verifying: int) -> Iterator[Sequence[str]]:
    """Each replica's draft side, and then its target side. The devices come fastest first, and the slowest draft."""
    of_targets = devices[: replicas * verifying]
    of_drafts = devices[replicas * verifying :]
    for replica in range(replicas):
        yield of_drafts[replica * drafting :][:drafting]
        yield of_targets[replica * verifying :][:verifying]


def pools(devices: Sequence[str]) -> Iterator[Layout]:
    """Every pool, and replicas of it. A pool keeps one cost model for each side, so a side has devices of one kind."""
    for replicas in _divisors(len(devices)):
        size = len(devices) // replicas
        if size > _MOST_POOL_DEVICES:
            continue
        for drafting in range(1, size):
            verifying = size - drafting
            sides = list(_sides(devices, replicas, drafting, verifying))
            if any(len(set(side)) > 1 for side in sides):
                continue
            ordered = tuple(device for side in sides for device in side)
            for shards in _divisors(verifying):
                yield Layout(ordered, replicas, 1, shards, draft_workers=drafting, target_workers=verifying // shards)
