"""EAGLE-3 (Li et al., 2025), a drafter that reads features.

features = fc([the target's hidden states at a low, a middle and a high layer])
x = features + attention([norm(embedding), norm(features)]);  x += mlp(norm(x));  logits = head(norm(x))
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from runtime.kernels.interface import Norm
from runtime.kernels.quantised import Quantised
from runtime.model.drafters.eagle_config import TOKEN_OFFSETS
from runtime.model.drafters.features import FeatureStage
from runtime.model.layers import norm_of
from runtime.model.loading.tensors import Tensors
from runtime.model.loading.weights import DummyWeights, Weights

_FIRST_LAYER = "model.layers.0"


class _Tensors(Tensors):
    """The first attention reads an embedding and features side by side, so its q, k and v have twice the inputs."""

    def matrices(self, prefix: str, role: str) -> Sequence[Tensor | Quantised]:
        if prefix != _FIRST_LAYER or role not in ("q", "k", "v"):
            return super().matrices(prefix, role)
        outputs, inputs = self.config.shape(role)
        return [self.weights.read(f"{prefix}.{self.config.names[role]}.weight", (outputs, 2 * inputs))]


class EagleStage(FeatureStage):
    def _load_own_weights(self, weights: Weights) -> None:
        config = self.config
        attention, feed_forward = self.layers[0]
        assert attention.norm
        self._embedding_norm = attention.norm
        self.layers[0] = (replace(attention, norm=None), feed_forward)
        self._feature_norm = self.load_norm(weights, f"{_FIRST_LAYER}.hidden_norm.weight")
        if config.head_outputs < config.vocab_size:
            self.head_tokens = torch.arange(config.head_outputs, device=self.device)
            if not isinstance(weights, DummyWeights):
                self.head_tokens += config.checkpoint().whole(TOKEN_OFFSETS).to(self.device, torch.int64)
        if self.recipe.fuses:
            self._load_fusion(weights)

    def _load_fusion(self, weights: Weights) -> None:
        recipe = self.recipe
        inputs = len(recipe.taps) * recipe.tap_size
        outputs = self.config.hidden_size

        def norm(name: str, size: int) -> Norm:
            return norm_of(self.config, weights.read(f"model.{name}.weight", (size,)))

        self._whole_norm = norm("input_norm", inputs) if recipe.norm_all_taps else None
        normed_taps = range(len(recipe.taps) if recipe.norm_each_tap else 0)
        self._tap_norms = [norm(f"fc_norm.{tap}", recipe.tap_size) for tap in normed_taps]
        bias = weights.read("model.fc.bias", (outputs,)) if recipe.fusion_bias else None
        self._fc = self.kernels.pack(weights.read("model.fc.weight", (outputs, inputs)), bias)

    def fuse(self, taps: Sequence[Tensor]) -> Tensor:
        if not self.recipe.fuses:
            return super().fuse(taps)
        joined = self._normed(torch.cat(list(taps), dim=1), self._whole_norm)
        for tap, norm in enumerate(self._tap_norms):
            joined = self.kernels.rms_norm_columns(joined, tap * self.recipe.tap_size, norm)
        return self.kernels.linear(joined, self._fc)

    def _tensors(self, weights: Weights) -> Tensors:
        return _Tensors(self.config, weights)

    def _layer_inputs(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        features = self.features[: len(hidden)]
        normed = self.kernels.rms_norm(features, self._feature_norm)
        both = torch.cat([self.kernels.rms_norm(hidden, self._embedding_norm), normed], dim=1)
        return normed if self.recipe.norm_before_residual else features, both
