"""EAGLE-3 (Li et al., 2025), a head that makes one draft a forward.

features = fc([the target's hidden states at a low, a middle and a high layer])
x = features + attention([norm(embedding), norm(features)]);  x += mlp(norm(x));  logits = head(norm(x))
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from runtime.kernels.quantised import Quantised
from runtime.model.config import LayerKind
from runtime.model.drafters.head import AutoregressiveStage
from runtime.model.layers import Layer
from runtime.model.loading.tensors import Tensors
from runtime.model.loading.weights import Weights

_FIRST_LAYER = "model.layers.0"


class _Tensors(Tensors):
    """The first attention reads an embedding and features side by side, so its q, k and v have twice the inputs."""

    def matrices(self, prefix: str, role: str) -> Sequence[Tensor | Quantised]:
        if prefix != _FIRST_LAYER or role not in ("q", "k", "v"):
            return super().matrices(prefix, role)
        outputs, inputs = self.config.shape(role)
        return [self.weights.read(f"{prefix}.{self.config.names[role]}.weight", (outputs, 2 * inputs))]


class EagleStage(AutoregressiveStage):
    def load_layer(self, weights: Weights, prefix: str, kind: LayerKind) -> Layer:
        """The first layer has a shape of its own, so it must not stand in for the others."""
        load = self._load_layer if prefix == _FIRST_LAYER else super().load_layer
        return load(weights, prefix, kind)

    def _load_own_weights(self, weights: Weights) -> None:
        """The first attention's norm is for the embedding alone, so it moves out of the layer into `_layer_inputs`."""
        attention = self.layers[0].mixer
        assert attention and attention.norm
        self._embedding_norm = attention.norm
        self.layers[0] = replace(self.layers[0], mixer=replace(attention, norm=None))
        self._feature_norm = self.load_norm(weights, f"{_FIRST_LAYER}.hidden_norm.weight")

    def _tensors(self, weights: Weights) -> Tensors:
        return _Tensors(self.config, weights)

    def _layer_inputs(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        features = self.features[: len(hidden)]
        normed = self.kernels.rms_norm(features, self._feature_norm)
        both = torch.cat([self.kernels.rms_norm(hidden, self._embedding_norm), normed], dim=1)
        residual = normed if self.recipe.norm_before_residual else features
        return residual, both
