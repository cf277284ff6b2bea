"""What an executor is to load, and where each of its ranks stands."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from runtime.executor.processes.records import message
from runtime.kernels.interface import Numerics
from runtime.model.config import ModelConfig


@dataclass(frozen=True)
class Limits:
    """The engine options that size a rank. `EngineOptions` describes them, under the same names."""

    block_size: int
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_cache_tokens: int | None
    gpu_memory_utilization: float
    sharing_replicas: int = 1  # the replicas that divide the device's memory equally


class AdapterSpec(NamedTuple):
    weights_file: str
    like_layer: int
    predicts_length: bool
    draft_vocab_size: int  # the most tokens that the adapter's head covers, on each shard


def numerics_of(model: ModelConfig, batch_invariant: bool = False) -> Numerics:
    return Numerics(batch_invariant, model.scheme is not None and model.scheme.has_fp8_activations)


class Emulation(NamedTuple):
    """What a run on emulated cards needs beside the cards' own files."""

    acceptance: float  # the chance that a draft is right
    record: str | None  # the file that says how drafts miss, unless it is the bundled one
    slowdown: float


class PoolTarget(NamedTuple):
    """What a pool's draft worker knows of the target workers."""

    model: ModelConfig
    shards: int
    host_tokens: int  # the size of their host store, from which a head reads its features


@dataclass(frozen=True)
class ExecutorSpec:
    model: ModelConfig
    limits: Limits
    stage_layers: list[int]  # the number of layers in each stage
    shards: int = 1
    load_format: str = "safetensors"
    enforce_eager: bool = False
    batch_invariant: bool = False
    max_depth: int = 0
    draft: ModelConfig | None = None  # a drafter, which the first rank holds whole
    head: ModelConfig | None = None  # a head, here or on other workers, for which the last stage makes features
    drafts_for: PoolTarget | None = None  # if `model` is itself a drafter
    adapter: AdapterSpec | None = None
    host_tokens: int = 0  # the size of the host store that each rank has for its own layers and heads
    dma_placement: str | None = None
    tapped_layer: int | None = None  # the layer whose input comes back with each run, for training
    emulation: Emulation | None = None
    resident_seqs: int = 0  # in a pool: the requests whose KV a worker may keep between their batches
    traced: bool = False  # whether answers carry spans
    kv_tokens: int | None = None  # the cache's size; by default, as many tokens as fit every rank
    round_depths: Sequence[int] = ()  # the depths at which to capture whole rounds, if the device has graphs

    @property
    def stages(self) -> int:
        return len(self.stage_layers)

    @property
    def ranks(self) -> int:
        return self.stages * self.shards

    @property
    def target(self) -> ModelConfig:
        return self.drafts_for.model if self.drafts_for else self.model

    @property
    def features_rank(self) -> int | None:
        """The rank that makes a head's features: the last stage's first shard."""
        return self.ranks - self.shards if self.head else None

    @property
    def numerics(self) -> Numerics:
        return numerics_of(self.model, self.batch_invariant)

    @property
    def fds(self) -> list[int]:
        """The descriptors that a rank needs to load its weights."""
        models = filter(None, (self.model, self.target, self.draft, self.head))
        return list(dict.fromkeys(fd for model in models for fd in model.fds))

    def layers_of(self, stage: int) -> range:
        return range(sum(self.stage_layers[:stage]), sum(self.stage_layers[: stage + 1]))

    def taps_of(self, rank: int) -> list[int]:
        """The layers whose inputs a rank has for a head. Each stage's first shard passes on all that it has."""
        stage, shard = divmod(rank, self.shards)
        if shard or not (self.head and self.head.features):
            return []
        is_last = stage == self.stages - 1  # The last layer's output is tapped as the input of one more.
        end = self.layers_of(stage).stop + is_last
        return sorted({layer for layer in self.head.features.taps if layer < end})


class RankPlacement(NamedTuple):
    device: str
    rank: int = 0  # stage * shards + shard
    neighbours: tuple[int, ...] = ()  # the weight bytes of other executors' ranks on its device
    host_fd: int | None = None  # a host store shared with other executors, whose copies run beside compute
    target_host_fd: int | None = None  # on a pool's draft worker: the first target shard's host store
    store_fd: int | None = None  # the file in which one machine's ranks meet
    store_name: str | None = None  # the ranks' prefix in torchrun's store, if they meet there
    store_prefix: str = ""  # keeps the processes that prove the collectives apart from the ranks, in either store


@message
class RankSpec(NamedTuple):
    spec: ExecutorSpec
    placement: RankPlacement
