"""What an executor is to load, and where each of its ranks stands."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from runtime.executor.processes.records import message
from runtime.model.config import ModelConfig


@dataclass(frozen=True)
class Limits:
    """The engine options that size a rank. Those of the same names say what they mean."""

    block_size: int
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_cache_tokens: int | None
    gpu_memory_utilization: float
    sharing_replicas: int = 1  # that divide the device's memory equally


class AdapterSpec(NamedTuple):
    weights_file: str
    like_layer: int
    predicts_length: bool
    draft_vocab_size: int  # the most tokens that its head covers, on each shard


@dataclass(frozen=True)
class ExecutorSpec:
    model: ModelConfig
    limits: Limits
    stage_layers: list[int]  # how many each stage has
    shards: int = 1
    load_format: str = "safetensors"
    enforce_eager: bool = False
    max_depth: int = 0
    draft: ModelConfig | None = None  # whole, on the first rank
    draw_below: int | None = None  # if `model` is itself a draft: the target's vocabulary size
    adapter: AdapterSpec | None = None
    host_tokens: int = 0  # in a host store. Each rank has one for its own layers and heads
    dma_placement: str | None = None
    tapped_layer: int | None = None  # the stream that enters it comes back with each run
    scripted_acceptance: float | None = None  # on an emulated card
    kv_tokens: int | None = None  # by default, as many as fit every rank
    round_depths: Sequence[int] = ()  # of the whole rounds that it should have, if its device has graphs

    @property
    def stages(self) -> int:
        return len(self.stage_layers)

    @property
    def ranks(self) -> int:
        return self.stages * self.shards

    @property
    def fds(self) -> list[int]:
        """The descriptors that a rank needs to load its weights."""
        return self.model.fds + (self.draft.fds if self.draft else [])

    def layers_of(self, stage: int) -> range:
        return range(sum(self.stage_layers[:stage]), sum(self.stage_layers[: stage + 1]))


class RankPlacement(NamedTuple):
    """One rank's place."""

    device: str
    rank: int = 0  # stage * shards + shard
    neighbours: tuple[int, ...] = ()  # the weight bytes of other executors' ranks on its device
    host_fd: int | None = None  # a host store that it shares with other executors. Its moves then run beside compute
    store_fd: int | None = None  # the file in which one machine's ranks meet
    store_name: str | None = None  # or else their part of torchrun's store


@message
class RankSpec(NamedTuple):
    spec: ExecutorSpec
    placement: RankPlacement
