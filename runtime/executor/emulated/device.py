"""An emulated card as a `Device`. A rank loads its real stages there, but from shapes alone."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from runtime.executor.copier import Copier
from runtime.executor.devices.interface import Device
from runtime.executor.emulated.card import read_card
from runtime.executor.emulated.clock import Clock, EmulatedStopwatch
from runtime.executor.emulated.counting import CountingKernels
from runtime.executor.emulated.drafts import DraftRecord, DraftScript
from runtime.executor.emulated.heads import EmulatedAutoregressiveHead, EmulatedDFlash
from runtime.executor.emulated.stage import EmulatedRunner, EmulatedStage, ScriptedAdapter, adapter_stage
from runtime.executor.emulated.transfers import EmulatedCopier, EmulatedGroup
from runtime.executor.memory import MemoryInfo
from runtime.executor.spec import AdapterSpec, ExecutorSpec, RankPlacement
from runtime.executor.stopwatch import Stopwatch
from runtime.model.config import ModelConfig
from runtime.model.decoder import Stage
from runtime.model.drafters.adapter import Adapter
from runtime.model.drafters.dflash import DFlashStage
from runtime.model.drafters.features import FeatureStore, Fuse, Fusion
from runtime.model.drafters.head import AutoregressiveStage
from runtime.model.graphs import Recorder
from runtime.model.kv_cache import ADAPTER_LAYER, CacheLayout, KVCache
from runtime.model.loading.weights import Weights
from runtime.model.runner import Runner
from runtime.model.weight_shapes import WeightShapes
from runtime.paged_kv.cache import KVLayout
from runtime.paged_kv.host_store import HostStore

_STAND_INS: dict[type[Stage], Callable[..., EmulatedStage]] = {
    AutoregressiveStage: EmulatedAutoregressiveHead,
    DFlashStage: EmulatedDFlash,
    Stage: EmulatedStage,
}


class EmulatedDevice(Device):
    asynchronous = True

    def __init__(self, spec: ExecutorSpec, placement: RankPlacement, card: str) -> None:
        super().__init__(spec, torch.device("cpu"))
        self.identity = placement.device
        assert spec.emulation is not None
        acceptance, record, slowdown = spec.emulation
        self.clock = Clock(read_card(card), slowdown)
        self._script = DraftScript(DraftRecord.read(record), acceptance)
        self.kernels = kernels = CountingKernels(spec.shards, spec.numerics)
        row_bytes = spec.model.hidden_size * spec.model.dtype.itemsize
        self.new_process_group = partial(EmulatedGroup, self.clock, kernels, row_bytes)
        self._copies_beside_compute = placement.host_fd is not None

    def describe(self, transport: str) -> str:
        slowdown = self.clock.slowdown
        return self.memory().name + (f" slowed {slowdown:g} times" if slowdown != 1 else "")

    def recorder(self) -> Recorder:
        return lambda run: partial(self.clock.replay_graph, run)

    def memory(self) -> MemoryInfo:
        card = self.clock.card
        return MemoryInfo(f"an emulated {card.name}", card.memory_bytes, card.memory_bytes)

    def open_weights(self, config: ModelConfig) -> Weights:
        return WeightShapes(config)

    def _stand_in(self, stage: Stage, cache: KVCache) -> EmulatedStage:
        stand_in = next(stand_in for kind, stand_in in _STAND_INS.items() if isinstance(stage, kind))
        return stand_in(stage, cache, self.clock, self._script, self.spec.target.vocab_size)

    def new_runner(self, stage: Stage, cache: KVCache, tapped: Iterable[int] = (), most_rows: int = 0) -> Runner:
        return EmulatedRunner(self._stand_in(stage, cache), cache, tapped, most_rows)

    def fusing(self, fusion: Fusion, runner: Runner) -> Fuse:
        assert isinstance(runner, EmulatedRunner)
        cost = runner.stage.roofline.fusing(fusion)

        def fuse(taps: Sequence[Tensor]) -> Tensor:
            """Every tap has the same context, and the result is right only if all of them came."""
            self.clock.launch(cost(len(taps[0])))
            return sum(taps[1:], taps[0]) - (len(taps) - 1) * taps[-1]

        return fuse

    def feature_store(self, blocks: Tensor, layout: CacheLayout, head: ModelConfig) -> FeatureStore:
        return FeatureStore(blocks[:, 1:], size=2, dtype=torch.int64)

    def load_adapter(self, adapter: AdapterSpec, first: Stage, cache: KVCache) -> Adapter:
        stage = adapter_stage(first, adapter.like_layer, adapter.draft_vocab_size)
        return ScriptedAdapter(self._stand_in(stage, cache), cache)

    def stored_block(self, layout: CacheLayout) -> KVLayout:
        """A block has two integers a position for all its stage's layers, and two for an adapter or features."""
        has_more = layout.place_of(ADAPTER_LAYER) is not None or layout.features.stop > layout.features.start
        return KVLayout(1 + has_more, 1, 1, torch.int64, layout.block.block_size)

    def new_copier(self, store: HostStore, num_blocks: int, layout: CacheLayout) -> Copier:
        timing = self.clock, layout.block.token_bytes, self._copies_beside_compute
        return EmulatedCopier(store, num_blocks, self.spec.dma_placement, *timing)

    def stopwatch(self) -> Stopwatch:
        return EmulatedStopwatch(self.clock)
