"""Reads the file of figures that describes a card."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runtime.costs import CostCurve
from runtime.executor.memory import GB
from runtime.model.config import ModelConfig
from runtime.stored import Format, check_types

FORMAT = Format("outrider-card", version=1)
_BUNDLED = Path(__file__).parent / "cards"


@dataclass(frozen=True)
class Card:
    name: str
    curves: Mapping[tuple[int, int], CostCurve]  # a whole forward's measured seconds by rows; by (layers, hidden size)
    memory_gb: float
    memory_gb_s: float
    memory_share: float  # the share of that rate that kernels reach
    tflops: float
    tflops_share: float
    launch_us: float  # what each kernel's launch costs the card
    eager_launch_us: float  # what each launch costs the host, outside a graph
    link_gb_s: float  # the rate to other cards
    link_us: float
    host_link_gb_s: float
    host_link_both_gb_s: float  # the total rate with copies both ways at once
    host_link_us: float
    host_memory_gb: float
    slowdown: float = 1.0  # Everything lasts this many times as long, so that few cores can carry many cards.

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gb * GB)

    @property
    def host_bytes(self) -> int:
        return int(self.host_memory_gb * GB)

    def curve_of(self, config: ModelConfig) -> CostCurve | None:
        """The model's measured curve, if the card has one. A quantised model has none, since they are for floats."""
        is_quantised = config.weight_type or config.kv_cache_dtype != "auto"
        return None if is_quantised else self.curves.get((config.layers, config.hidden_size))

    def kernel_seconds(self, bytes_moved: float, operations: float = 0) -> float:
        moving = bytes_moved / (self.memory_gb_s * self.memory_share * 1e9)
        return max(moving, operations / (self.tflops * self.tflops_share * 1e12)) + self.launch_us / 1e6

    def link_seconds(self, size: float) -> float:
        return self.link_us / 1e6 + size / (self.link_gb_s * 1e9)

    def host_link_seconds(self, size: float, both_ways: bool = False) -> float:
        rate = min(self.host_link_gb_s, self.host_link_both_gb_s / (2 if both_ways else 1))
        return self.host_link_us / 1e6 + size / (rate * 1e9)


_FIGURES = {name: kind for name, kind in Card.__annotations__.items() if kind is float}


def path_of(card: str) -> Path:
    """The path of a card, which is given as a bundled card's name or as a file."""
    bundled = {path.stem: path for path in _BUNDLED.glob("*.json")}
    if card not in bundled and not Path(card).expanduser().is_file():
        raise ValueError(f"there is no emulated card {card!r}: give a card's file, or {', '.join(sorted(bundled))}")
    return bundled.get(card) or Path(card).expanduser()


def _figure(name: str, stored: Any, path: Path) -> float:
    if name not in _FIGURES:
        raise ValueError(f"{path} is not valid: a card has no figure {name!r}")
    if not isinstance(stored, dict) or stored.keys() != {"value", "source"}:
        raise ValueError(f"{path} is not valid: {name} must have a value and a source")
    if type(value := stored["value"]) not in (int, float) or not 0 < value < float("inf"):
        raise ValueError(f"{path} is not valid: {name} must be a number above 0, not {json.dumps(value)[:60]}")
    return value


def read_card(card: str) -> Card:
    stored: dict[str, Any] = {"curves": []} | FORMAT.read(path := path_of(card))
    check_types(stored, {"name": str, "figures": dict[str, Any], "curves": list[dict[str, Any]]}, path, required=True)
    values = {"slowdown": 1.0} | {name: _figure(name, each, path) for name, each in stored["figures"].items()}
    check_types(values, _FIGURES, path, required=True)
    curves = {}
    for curve in stored["curves"]:
        kinds = {"layers": int, "hidden_size": int, "seconds": list[list[float]], "source": str}
        check_types(curve, kinds, path, required=True)
        try:
            curves[curve["layers"], curve["hidden_size"]] = CostCurve.checked(curve["seconds"])
        except ValueError as error:
            raise ValueError(f"{path} is not valid: {error}") from error
    return Card(stored["name"], curves, **values)
