"""All that a rank asks of the device on which it computes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from runtime.executor.copier import Copier
from runtime.executor.memory import MemoryInfo, memory_of
from runtime.executor.process_groups import ProcessGroup, RankGroups
from runtime.executor.spec import AdapterSpec, ExecutorSpec, RankPlacement
from runtime.executor.stopwatch import Stopwatch
from runtime.kernels import kernels_for
from runtime.kernels.interface import Kernels
from runtime.model.config import ModelConfig
from runtime.model.decoder import Stage
from runtime.model.drafters.adapter import Adapter
from runtime.model.drafters.features import FeatureStore, Fuse, Fusion
from runtime.model.graphs import Recorder
from runtime.model.kv_cache import CacheLayout, KVCache
from runtime.model.loading.lora import open_weights
from runtime.model.loading.weights import SafetensorsWeights, Weights
from runtime.model.runner import Runner, StageForward
from runtime.paged_kv.cache import KVLayout
from runtime.paged_kv.host_store import HostStore


class Device(ABC):
    """A CPU, a GPU or an emulated card. The defaults suit any device on which torch really computes."""

    asynchronous: bool  # whether a launch returns before its work is done
    identity: str  # Ranks that share a device have the same identity. A GPU's begins with "gpu".
    has_whole_rounds = True  # whether whole rounds may be captured, if the device has graphs
    new_runner: Callable[..., Runner] = Runner  # takes a loaded stage and its cache, as `Runner` does
    new_process_group: Callable[..., ProcessGroup] = ProcessGroup

    def __init__(self, spec: ExecutorSpec, torch_device: torch.device) -> None:
        self.spec = spec
        self.torch_device = torch_device

    @abstractmethod
    def describe(self, transport: str) -> str:
        """Names the device for the start-up log. `transport` says how ranks communicate, as in " over NCCL"."""

    def prove(self, placement: RankPlacement, groups: RankGroups) -> None:  # noqa: B027
        """Finds out which kernels and features work on this device. All ranks call this together, before they load."""

    def recorder(self) -> Recorder | None:
        """A new recorder of graphs, which share one memory pool; or None if the device has no graphs."""
        return None

    @cached_property
    def kernels(self) -> Kernels:
        return kernels_for(self.torch_device, numerics=self.spec.numerics)

    def memory(self) -> MemoryInfo:
        return memory_of(self.torch_device)

    def open_weights(self, config: ModelConfig) -> Weights:
        return open_weights(config, self.spec.load_format, self.torch_device)

    def load_adapter(self, adapter: AdapterSpec, first: Stage, cache: KVCache) -> Adapter:
        weights = SafetensorsWeights(self.spec.model, self.torch_device, Path(adapter.weights_file).expanduser())
        return Adapter(first, cache, weights, adapter.like_layer, adapter.predicts_length, adapter.draft_vocab_size)

    def fusing(self, fusion: Fusion, runner: Runner) -> Fuse:
        """What makes a head's features from the runner's taps."""
        return fusion

    def feature_store(self, blocks: Tensor, layout: CacheLayout, head: ModelConfig) -> FeatureStore:
        """The features in the blocks of a cache or of a host store."""
        return FeatureStore(blocks[:, layout.features], head.hidden_size, head.dtype)

    def stored_block(self, layout: CacheLayout) -> KVLayout:
        """The shape in which a cache and its host store really keep one block."""
        return layout.block

    def new_copier(self, store: HostStore, num_blocks: int, layout: CacheLayout) -> Copier:
        return Copier(store, num_blocks, self.torch_device, self.spec.dma_placement)

    def stopwatch(self) -> Stopwatch:
        return Stopwatch(self.torch_device)

    def warm_up(self, runner: Runner, forward: StageForward | None = None) -> None:  # noqa: B027
        """Compiles the runner's kernels, if they are compiled on first use."""

    def use_side_stream(self) -> None:  # noqa: B027
        """Lets this thread's later transfers run beside the forwards, and not wait for them."""

    def release_memory(self) -> None:  # noqa: B027
        """Gives back the memory of a model that has been dropped."""
