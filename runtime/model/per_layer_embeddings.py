"""Gemma's per-layer embeddings: a small vector of each token for each layer, which that layer gates and adds.

inputs = (norm(projection(embedding) / sqrt(hidden_size)) + table[token] sqrt(size)) / sqrt(2)
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from runtime.kernels.interface import Kernels, Matrix, Norm
from runtime.model.config import ModelConfig
from runtime.model.loading.checkpoint import PER_LAYER_NORM, PER_LAYER_PROJECTION, PER_LAYER_TABLE
from runtime.model.loading.quantising import fuse_and_quantise
from runtime.model.loading.tensors import outer_shapes
from runtime.model.loading.weights import Weights


@dataclass(frozen=True, slots=True)
class PerLayerEmbeddings:
    """The part that one stage's layers read. Every shard holds all of it."""

    table: Matrix
    table_scale: float
    projection: Matrix
    norm: Norm  # The gains have a row for each layer.

    @classmethod
    def load(cls, config: ModelConfig, weights: Weights, kernels: Kernels, layers: range) -> "PerLayerEmbeddings":
        size = config.per_layer_size
        shapes = outer_shapes(config)
        own = slice(layers.start * size, layers.stop * size)
        table = weights.read_matrix(PER_LAYER_TABLE, shapes[PER_LAYER_TABLE], (slice(None), own))
        projection = weights.read(PER_LAYER_PROJECTION, shapes[PER_LAYER_PROJECTION], (own,))
        gains = weights.read(PER_LAYER_NORM, shapes[PER_LAYER_NORM]).float()
        return cls(
            table=kernels.pack(fuse_and_quantise([table], config.table_formats.get(PER_LAYER_TABLE), kernels)),
            table_scale=torch.tensor(size**0.5, dtype=config.dtype).item(),  # transformers rounds the scale too.
            projection=kernels.pack(projection, scale=config.hidden_size**-0.5),
            norm=Norm(gains.repeat(len(layers), 1), config.norm_eps),
        )

    def inputs(self, kernels: Kernels, tokens: Tensor, embedded: Tensor) -> Tensor:
        """Each layer's input, [layers, tokens, size]."""
        looked_up = kernels.embed(tokens, self.table) * self.table_scale
        both = kernels.rms_norm(kernels.linear(embedded, self.projection), self.norm, add_to=looked_up) * 2**-0.5
        return both.unflatten(1, self.norm.gains.shape).transpose(0, 1).contiguous()
