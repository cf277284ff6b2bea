"""Tensor parallelism, applied from outside the decoder: it is given a narrower model and slices of the weights."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.kernels import Kernels, Matrix
from runtime.model.config import ModelConfig
from runtime.model.decoder import EMBEDDING, HEAD, Stage
from runtime.model.weights import WHOLE, Part, Weights
from runtime.pipeline.links import Group


def shard_config(config: ModelConfig, shards: int) -> ModelConfig:
    return replace(
        config,
        heads=config.heads // shards,
        kv_heads=max(1, config.kv_heads // shards),
        intermediate_size=config.intermediate_size // shards,
        vocab_size=-(-config.vocab_size // shards),
    )


class ShardedWeights:
    """Answers for a shard's shapes by reading only that slice of the whole model's tensors."""

    def __init__(self, whole: Weights, config: ModelConfig, shard: int, shards: int) -> None:
        self._whole, self._config, self._shard, self._shards = whole, config, shard, shards

    def read(self, name: str, shape: tuple[int, ...], part: Part = WHOLE) -> Tensor:
        config, module = self._config, name.rpartition(".")[0]
        kind, rows = module.rpartition(".")[2], shape[0]
        if module in (EMBEDDING, HEAD):  # the last shard is padded
            own = self._whole.read(
                name, (config.vocab_size, shape[1]), (slice(self._shard * rows, (self._shard + 1) * rows),)
            )
            return F.pad(own, (0, 0, 0, rows - len(own))) if len(own) < rows else own
        if kind in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"):
            pieces = min(self._shards, config.kv_heads) if kind in ("k_proj", "v_proj") else self._shards
            piece = self._shard * pieces // self._shards
            return self._whole.read(name, (rows * pieces, *shape[1:]), (slice(piece * rows, (piece + 1) * rows),))
        if kind in ("o_proj", "down_proj") and len(shape) == 2:
            columns = slice(self._shard * shape[1], (self._shard + 1) * shape[1])
            return self._whole.read(name, (rows, shape[1] * self._shards), (slice(None), columns))
        if kind in ("o_proj", "down_proj"):  # a bias must enter the sum once
            return self._whole.read(name, shape) * (self._shard == 0)
        return self._whole.read(name, shape)


class ShardedStage(Stage):
    def __init__(
        self, config: ModelConfig, weights: Weights, kernels: Kernels, layers: range, with_head: bool, group: Group
    ) -> None:
        sharded = ShardedWeights(weights, config, group.rank, group.size)
        super().__init__(shard_config(config, group.size), sharded, kernels, layers, with_head)
        self._group, self._whole_vocab = group, config.vocab_size

    def embed(self, tokens: Tensor) -> Tensor:
        own = tokens - self._group.rank * self.config.vocab_size
        held = (own >= 0) & (own < self.config.vocab_size)
        return self._group.sum(super().embed(own * held) * held[:, None])

    def _fuse(self) -> None:
        """Shards meet twice in every layer."""

    def _project(self, x: Tensor, matrix: Matrix, hidden: Tensor) -> None:
        hidden += self._group.sum(self.kernels.linear(x, matrix))

    def logits(self, hidden: Tensor) -> Tensor:
        return torch.cat(self._group.gather(super().logits(hidden)), dim=1)[:, : self._whole_vocab].contiguous()
