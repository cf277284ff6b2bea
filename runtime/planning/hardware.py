"""All that a plan asks of the devices that it is for. Emulated cards and a measured profile each answer it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from runtime.model.config import ModelConfig
from runtime.planning.layouts import Layout

CARDS_A_MACHINE = 8


class Step(NamedTuple):
    """One forward of a typical batch, with its sampling. Its counts are means, and need not be whole."""

    requests: float  # the requests that decode
    context: float
    query_len: float = 1
    prefill_rows: float = 0.0
    prompt_len: int = 1


class Model(Protocol):
    """A model on the stages × shards of one executor."""

    assumptions: Sequence[str]  # what its times rest on, beyond what was measured
    error: float  # the share by which a prediction from those times may be out
    kv_tokens: int  # the tokens that its cache holds
    most_requests: int  # the engine's default batch limits
    most_rows: int
    config: ModelConfig

    def stage_seconds(self, step: Step) -> Sequence[float]: ...

    def all_reduce_seconds(self, step: Step) -> float:
        """The part of the slowest stage's time in which its shards sum."""

    def send_seconds(self, rows: float) -> float:
        """The time to send hidden states to the next stage, unless `stage_seconds` includes it."""

    def copy_seconds(self, tokens: float) -> float:
        """The time to restore that much KV from the host."""


class HostCosts(NamedTuple):
    """The seconds of the engine's own Python, each for a batch and for every request in it."""

    step: tuple[float, float] = (0.0, 0.0)  # scheduling a forward, which overlaps the one before
    round: tuple[float, float] = (0.0, 0.0)  # a speculative round in parts, during which the device idles
    hand_over: float = 0.0  # from one process's result to the start of another's work
    # A whole round works on its integers on the device. That takes these seconds for the round, and for each draft.
    whole_round: tuple[float, float] | None = None


class Hardware(Protocol):
    devices: Sequence[str]  # the kind of each, the fastest first
    host: HostCosts
    host_bytes: int  # the machine's memory

    @property
    def description(self) -> str: ...

    def target(self, layout: Layout, devices: Sequence[str]) -> Model:
        """The model on one executor's devices. Raises ValueError if it does not fit them."""

    def draft(self, layout: Layout, device: str) -> Model:
        """The draft model, beside the target or on a pool's worker."""

    def further_layouts(self) -> list[Layout]:
        """The layouts that only these devices have."""

    def doubts(self, layout: Layout, rows: float) -> list[str]:
        """What a prediction assumes about this layout, at forwards of that many rows."""
