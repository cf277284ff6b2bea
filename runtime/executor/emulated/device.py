"""An emulated card as a `Device`. A rank loads its real stages there, but from shapes alone."""

from functools import partial

import torch

from runtime.executor.copier import Copier
from runtime.executor.devices.interface import Device
from runtime.executor.emulated.card import read_card
from runtime.executor.emulated.clock import Clock, EmulatedStopwatch
from runtime.executor.emulated.counting import CountingKernels
from runtime.executor.emulated.drafts import DraftRecord, DraftScript
from runtime.executor.emulated.stage import EmulatedRunner, EmulatedStage, ScriptedAdapter, adapter_stage
from runtime.executor.emulated.transfers import EmulatedCopier, EmulatedGroup
from runtime.executor.memory import MemoryInfo
from runtime.executor.spec import AdapterSpec, ExecutorSpec, RankPlacement
from runtime.executor.stopwatch import Stopwatch
from runtime.model.config import ModelConfig
from runtime.model.decoder import Stage
from runtime.model.drafters.adapter import Adapter
from runtime.model.graphs import Recorder
from runtime.model.kv_cache import ADAPTER_LAYER, CacheLayout, KVCache
from runtime.model.loading.weights import Weights
from runtime.model.runner import Runner
from runtime.model.weight_shapes import WeightShapes
from runtime.paged_kv.cache import KVLayout
from runtime.paged_kv.host_store import HostStore


class EmulatedDevice(Device):
    asynchronous = True

    def __init__(self, spec: ExecutorSpec, placement: RankPlacement, card: str) -> None:
        super().__init__(spec, torch.device("cpu"))
        self.identity = placement.device
        assert spec.emulation is not None
        acceptance, record, slowdown = spec.emulation
        self.clock = Clock(read_card(card), slowdown)
        script = DraftScript(DraftRecord.read(record), acceptance)
        self._stand_in = partial(EmulatedStage, clock=self.clock, script=script, vocab_size=spec.target_vocab_size)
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

    def new_runner(self, stage: Stage, cache: KVCache, *taps: object) -> Runner:
        """A runner of the stage's stand-in, which has no hidden states to tap."""
        return EmulatedRunner(self._stand_in(stage, cache), cache)

    def load_adapter(self, adapter: AdapterSpec, first: Stage, cache: KVCache) -> Adapter:
        stage = adapter_stage(first, adapter.like_layer, adapter.draft_vocab_size)
        return ScriptedAdapter(self._stand_in(stage, cache), cache)

    def stored_block(self, layout: CacheLayout) -> KVLayout:
        """A block has two integers a position for all the stage's layers together, and two more for an adapter."""
        return KVLayout(2 if ADAPTER_LAYER in layout.places else 1, 1, 1, torch.int64, layout.block.block_size)

    def new_copier(self, store: HostStore, num_blocks: int, layout: CacheLayout) -> Copier:
        timing = self.clock, layout.block.token_bytes, self._copies_beside_compute
        return EmulatedCopier(store, num_blocks, self.spec.dma_placement, *timing)

    def stopwatch(self) -> Stopwatch:
        return EmulatedStopwatch(self.clock)
