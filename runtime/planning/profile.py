"""The step times from which a deployment's speed is predicted, and their versioned file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from runtime.costs import CostCurve, CostModel
from runtime.model.config import ModelConfig
from runtime.stored import Format, check_types

_FORMAT = Format("outrider-profile", version=2)
DRAFT = "draft"  # the name of the draft model's ticks
ALL_CORES = "all cores"  # the name of the ticks of one process on all of a CPU's cores


@dataclass
class Profile:
    model: str
    shape: list[int]  # from `shape_of`, to tell whether the profile is for the model at hand
    hardware: str
    device_bytes: int
    devices: int  # how many the machine had
    cpu_threads: int  # the threads of one "device" on a CPU; 0 on GPUs
    context: int  # each request's tokens while the ticks were timed
    prefill_seconds: float  # for one token, on one device
    draft_model: str | None = None
    # Each layout's (rows, seconds) for one tick. The keys are DRAFT, ALL_CORES and those from `tick_name`.
    ticks: dict[str, list[tuple[float, float]]] = field(default_factory=dict)
    # A file of version 1 lacks the remaining fields. The dictionaries have the same keys as `ticks`.
    spreads: dict[str, float] = field(default_factory=dict)  # how far repeated timings differed, as a share
    not_profiled: dict[str, str] = field(default_factory=dict)  # why a layout was not timed
    key_seconds: dict[str, float] = field(default_factory=dict)  # as `CostModel.key_seconds`, where it is known
    # The host's seconds in a speculative round, during which the device idles: for the batch, and for each request.
    round_host_seconds: tuple[float, float] = (0.0, 0.0)
    timed_layers: int = 0  # the most layers that ran on one device, if the whole model did not fit

    def cost(self, name: str) -> CostModel:
        """A layout's cost model. Each timed row read `context` keys, whose time the model keeps apart."""
        key_seconds = self.key_seconds.get(name, 0.0)
        by_rows = CostCurve((rows, seconds - rows * self.context * key_seconds) for rows, seconds in self.ticks[name])
        return CostModel(by_rows, key_seconds)

    def too_few_devices(self, needed: int) -> str | None:
        """Why the profiled machine could not time a layout of that many devices, if it could not."""
        if needed <= self.devices:
            return None
        return f"it needs {needed} devices, and the profiled machine has {self.devices}"

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(_FORMAT.stamp(asdict(self))) + "\n")

    @classmethod
    def read(cls, path: Path) -> "Profile":
        stored = _FORMAT.read(path)
        check_types(stored, cls.__annotations__, path)
        try:
            profile = cls(**stored)
            for points in (profile.ticks[tick_name(1, 1)], *profile.ticks.values()):
                CostCurve.checked(points)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a valid profile: {error!r}") from error
        return profile


def shape_of(config: ModelConfig) -> list[int]:
    kv_bytes = [] if config.kv_cache_dtype == "auto" else [config.kv_layout(1).token_bytes]
    return [config.layers, config.layer_bytes, config.head_bytes, *kv_bytes]


def tick_name(stages: int, shards: int, speculating: bool = False) -> str:
    return f"{'SP' if speculating else 'PP'}{stages} TP{shards}"
