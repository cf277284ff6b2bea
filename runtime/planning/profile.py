"""What a deployment's speed is predicted from: step times measured on real engines, kept in a versioned file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from runtime.costs import CostCurve
from runtime.model.config import ModelConfig
from runtime.stored import Format, check_types

_FORMAT = Format("outrider-profile", version=2)


@dataclass
class Profile:
    model: str
    shape: list[int]  # to tell whether it is for the model at hand
    hardware: str
    device_bytes: int
    devices: int  # that the machine had
    cpu_threads: int  # of one "device" on a CPU; 0 on GPUs
    context: int
    prefill_seconds: float  # a token, on one device
    draft_model: str | None = None
    # A tick's (rows, seconds), by `tick_name`; also "draft", and on a CPU "all cores".
    ticks: dict[str, list[tuple[float, float]]] = field(default_factory=dict)
    # Version 2 adds the rest.
    spreads: dict[str, float] = field(default_factory=dict)  # by tick: how far its passes were apart, as a share
    not_profiled: dict[str, str] = field(default_factory=dict)  # by tick: why
    key_seconds: dict[str, float] = field(default_factory=dict)  # by tick: a position of one row's context, if known
    # The host's share of a round of drafts, which cannot be planned ahead: for the batch, and for each request.
    round_host_seconds: tuple[float, float] = (0.0, 0.0)
    timed_layers: int = 0  # the most that ran on one device, if that is not all of them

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
