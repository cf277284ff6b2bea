"""Loads a rank as its engine would, but quickly and in little memory: one layer stands in for all that are like it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from runtime.executor.devices.interface import Device
from runtime.executor.loading import LoadedModel
from runtime.executor.process_groups import ProcessGroup, RankGroups
from runtime.executor.spec import ExecutorSpec, RankPlacement
from runtime.kernels import cases
from runtime.kernels.dispatch import DispatchingKernels
from runtime.kernels.interface import Kernels
from runtime.kernels.quantised import Quantised
from runtime.model.config import LayerKind, ModelConfig
from runtime.model.graphs import Recorder
from runtime.model.kv_cache import CacheLayout
from runtime.model.loading.lora import lora_of
from runtime.model.loading.weights import AnyLayer, DummyWeights, Part, Weights
from runtime.model.runner import Runner, StageForward

# A proof's batch has at most this many requests, which have at most this many tokens together.
MOST_REQUESTS = 4
MOST_TOKENS = 2560


class _StandInWeights(DummyWeights):
    """Only quantised matrices are read, since their formats show nowhere else. Alike layers are loaded once."""

    def __init__(self, real: Weights, load_format: str) -> None:
        config = real.config
        super().__init__(config, real.device)
        self._real = real
        self._checkpoint = config.checkpoint() if config.scheme and load_format != "dummy" else None
        self._merged = lora.changes if self._checkpoint and (lora := lora_of(config)) else {}
        self._layers: dict[str, Any] = {}

    def read_matrix(self, name: str, shape: tuple[int, ...], part: Part) -> Tensor | Quantised:
        is_quantised = self._checkpoint and self._checkpoint.is_quantised(name)
        return self._real.read_matrix(name, shape, part) if is_quantised else self.read(name, shape, part)

    def layer(self, prefix: str, kind: LayerKind, load: Callable[[LayerKind], AnyLayer]) -> AnyLayer:
        """A quantised checkpoint's layers may differ in their stored bits and groups, and in what a LoRA changes."""
        merged = sorted(name.removeprefix(prefix) for name in self._merged if name.startswith(f"{prefix}."))
        key = repr((kind, self._checkpoint and self._checkpoint.shapes_under(prefix), merged))
        if key not in self._layers:
            self._layers[key] = load(kind)
        return self._layers[key]


class _AloneShard(ProcessGroup):
    """A shard without its peers. `collectives.py` proves what passes between them."""

    can_be_captured = True

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size

    def sum(self, tensor: Tensor) -> Tensor:
        return tensor

    def gather(self, tensor: Tensor) -> list[Tensor]:
        return [tensor] * self.size


class _StandInDevice(Device):
    asynchronous = True
    identity = ""

    def __init__(self, spec: ExecutorSpec, device: torch.device, kernels: Kernels, record: Recorder | None) -> None:
        super().__init__(spec, device)
        self.kernels = kernels
        self._record = record

    def describe(self, transport: str) -> str:
        return str(self.torch_device)

    def recorder(self) -> Recorder | None:
        return self._record

    def open_weights(self, config: ModelConfig) -> Weights:
        return _StandInWeights(super().open_weights(config), self.spec.load_format)

    def warm_up(self, runner: Runner, forward: StageForward | None = None) -> None:
        if isinstance(self.kernels, CaseCollector):
            runner.warm_up(self.spec.limits.max_num_batched_tokens, forward)


def load_stand_in(
    spec: ExecutorSpec, placement: RankPlacement, kernels: Kernels, record: Recorder | None
) -> LoadedModel:
    block_size = spec.limits.block_size
    models = filter(None, (spec.model, spec.draft))
    state_tokens = max(CacheLayout(model, block_size).groups.tokens_beside_kv(model.context) for model in models)
    kv_tokens = min(MOST_TOKENS, MOST_REQUESTS * spec.model.context) + MOST_REQUESTS * (state_tokens + block_size)
    spec = replace(spec, host_tokens=0, kv_tokens=kv_tokens)
    device = _StandInDevice(spec, torch.device(placement.device), kernels, record)
    groups = RankGroups(replace(spec, stage_layers=[spec.model.layers], shards=1), placement, device)
    groups.shards = _AloneShard(placement.rank % spec.shards, spec.shards) if spec.shards > 1 else None
    return LoadedModel(spec, placement, device, groups)


class CaseCollector(DispatchingKernels):
    """A back end that notes its cases, and computes nothing: each result only has the right shape."""

    name = "collecting"

    def __init__(self, real: Kernels) -> None:
        self.prefers_whole_prompts_eager = real.prefers_whole_prompts_eager
        self.cases: dict[cases.Case, None] = {}

    def operation_for(self, case: cases.Case) -> Callable[..., Any]:
        self.cases[case] = None
        match case:
            case cases.LinearCase(dtype=dtype, matrix=matrix):
                if case.has_norm:
                    self.cases[cases.NormCase(dtype, matrix.inputs)] = None
                outputs = matrix.outputs // (2 if case.gate else 1)
                return lambda x, *_: x.new_empty(len(x), outputs, dtype=torch.float32 if case.float_out else dtype)
            case cases.AttentionCase(heads=heads):
                return lambda *_: lambda qkv, *_: qkv.new_empty(len(qkv), heads.heads * heads.head_dim)
            case cases.DeltaCase(shape=shape):
                return lambda qkvz, *_: qkvz.new_empty(len(qkvz), shape.value_heads * shape.value_dim)
            case cases.SampleCase():
                return lambda logits, _: logits.new_zeros(len(logits), dtype=torch.int32)
        return lambda first, *_: first
