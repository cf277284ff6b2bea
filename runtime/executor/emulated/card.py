"""Reads the file of figures that describes a card, and prices its kernels and its transfers by them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from runtime.costs import CostCurve
from runtime.executor.memory import GB
from runtime.model.config import ModelConfig
from runtime.stored import Format, check_types

FORMAT = Format("outrider-card", version=2)
KERNEL_KINDS = MATMUL, FP8_MATMUL, DECODE_ATTENTION, PREFILL_ATTENTION, EXPERTS = (
    "matmul", "fp8_matmul", "decode_attention", "prefill_attention", "experts",
)  # fmt: skip
_BUNDLED = Path(__file__).parent / "cards"


class KernelFit(NamedTuple):
    """The figures of one kind of kernel. `bench.fit_cards` fits them, by calling these methods on arrays."""

    latency_us: float
    gb_s: float
    tflops: float
    step_ns: float  # for work that does not spread over the card: each input of a matmul, or each tile of attention

    def working_seconds(self, bytes_moved: float, operations: float, steps: float) -> float:
        """The three limits overlap, though not wholly. So their 3-norm is taken, which is a little over the longest."""
        moving = bytes_moved / (self.gb_s * 1e9)
        computing = operations / (self.tflops * 1e12)
        stepping = steps * self.step_ns / 1e9
        return (moving**3 + computing**3 + stepping**3) ** (1 / 3)

    def seconds(self, bytes_moved: float, operations: float, steps: float) -> float:
        return self.latency_us / 1e6 + self.working_seconds(bytes_moved, operations, steps)


@dataclass(frozen=True)
class Card:
    name: str
    kernels: Mapping[str, KernelFit]  # Each kind has its fit. `kernel_seconds` prices any other kernel.
    all_reduces: Mapping[int, CostCurve]  # the seconds by bytes, for each number of cards that was measured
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
    # A kernel that is timed alone follows itself, in a short burst. These two say what it loses within a model.
    kernel_gap_us: float = 0.0  # what each launch costs beyond that, after another kernel
    sustained_share: float = 1.0  # the share of its rate of arithmetic that it keeps under a lasting load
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

    def kernel_seconds(self, bytes_moved: float, operations: float = 0, launches: int = 1) -> float:
        """A kernel with no fit takes the longer of its bytes and its arithmetic, plus its launches."""
        moving = bytes_moved / (self.memory_gb_s * self.memory_share * 1e9)
        computing = operations / (self.tflops * self.tflops_share * self.sustained_share * 1e12)
        return max(moving, computing) + launches * (self.launch_us + self.kernel_gap_us) / 1e6

    def fitted_seconds(self, kind: str, work: Sequence[float], launches: int) -> float:
        """With no `launches`, this is only the work, which joins another kernel's launch."""
        fit = self.kernels[kind]
        bytes_moved, operations, steps = work
        working = fit.working_seconds(bytes_moved, operations / self.sustained_share, steps)
        return working + (fit.latency_us + launches * self.kernel_gap_us) / 1e6 if launches else working

    def link_seconds(self, size: float) -> float:
        return self.link_us / 1e6 + size / (self.link_gb_s * 1e9)

    def all_reduce_seconds(self, size: float, cards: int) -> float:
        """The measured time for the next number of cards up. With no measurement, it is a ring's over the link."""
        if not self.all_reduces:
            return self.link_seconds(2 * (cards - 1) / cards * size)
        measured = min((count for count in self.all_reduces if count >= cards), default=max(self.all_reduces))
        return self.all_reduces[measured](size) + self.kernel_gap_us / 1e6

    def host_link_seconds(self, size: float, both_ways: bool = False) -> float:
        rate = min(self.host_link_gb_s, self.host_link_both_gb_s / (2 if both_ways else 1))
        return self.host_link_us / 1e6 + size / (rate * 1e9)


_FIGURES = [name for name, kind in Card.__annotations__.items() if kind is float]  # Those with a default are optional.


def path_of(card: str) -> Path:
    """The path of a card, which is given as a bundled card's name or as a file."""
    bundled = {path.stem: path for path in _BUNDLED.glob("*.json")}
    if card not in bundled and not Path(card).expanduser().is_file():
        raise ValueError(f"there is no emulated card {card!r}: give a card's file, or {', '.join(sorted(bundled))}")
    return bundled.get(card) or Path(card).expanduser()


def _positive(name: str, value: Any, path: Path) -> float:
    if type(value) not in (int, float) or not 0 < value < float("inf"):
        raise ValueError(f"{path} is not valid: {name} must be a number above 0, not {json.dumps(value)[:60]}")
    return value


def _figure(name: str, stored: Any, path: Path) -> float:
    if name not in _FIGURES:
        raise ValueError(f"{path} is not valid: a card has no figure {name!r}")
    if not isinstance(stored, dict) or stored.keys() != {"value", "source"}:
        raise ValueError(f"{path} is not valid: {name} must have a value and a source")
    return _positive(name, stored["value"], path)


def _fit(kind: str, stored: dict[str, Any], path: Path) -> KernelFit:
    if kind not in KERNEL_KINDS:
        raise ValueError(f"{path} is not valid: the kinds of kernel are {', '.join(KERNEL_KINDS)}, not {kind!r}")
    check_types(stored, KernelFit.__annotations__ | {"source": str}, path, required=True)
    return KernelFit(*(_positive(f"{name} of {kind}", stored[name], path) for name in KernelFit._fields))


def _curves(entries: list[dict[str, Any]], keys: list[str], path: Path) -> Iterator[tuple[Any, CostCurve]]:
    """Each entry has its `seconds`, its source, and the integers named in `keys`, which say what it is for."""
    for entry in entries:
        kinds = dict.fromkeys(keys, int) | {"seconds": list[list[float]], "source": str}
        check_types(entry, kinds, path, required=True)
        try:
            yield tuple(entry[key] for key in keys), CostCurve.checked(entry["seconds"])
        except ValueError as error:
            raise ValueError(f"{path} is not valid: {error}") from error


def read_card(card: str) -> Card:
    """Version 1 is version 2 without `kernels` and `all_reduces`, which any card may leave out."""
    path = path_of(card)
    stored: dict[str, Any] = {"kernels": {}, "all_reduces": [], "curves": []} | FORMAT.read(path)
    tables = {"figures": dict[str, Any], "kernels": dict[str, dict[str, Any]]}
    lists = dict.fromkeys(("all_reduces", "curves"), list[dict[str, Any]])
    check_types(stored, {"name": str} | tables | lists, path, required=True)
    values = {name: _figure(name, each, path) for name, each in stored["figures"].items()}
    without_a_default = {name: float for name in _FIGURES if not hasattr(Card, name)}
    check_types(values, without_a_default, path, required=True)
    kernels = {kind: _fit(kind, each, path) for kind, each in stored["kernels"].items()}
    all_reduces = {cards: curve for (cards,), curve in _curves(stored["all_reduces"], ["cards"], path)}
    curves = dict(_curves(stored["curves"], ["layers", "hidden_size"], path))
    return Card(stored["name"], kernels, all_reduces, curves, **values)
