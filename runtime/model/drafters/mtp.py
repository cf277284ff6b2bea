"""Qwen3.5's multi-token head, which makes one draft a forward. It is wired as in vLLM and SGLang:

features = final_norm(the target's last hidden states)
x = layer(fc([norm(embedding), norm(features)]));  the next features = norm(x);  logits = the target's head(norm(x))
"""

from dataclasses import replace

import torch
from torch import Tensor

from runtime.kernels.interface import Norm
from runtime.model.config import FeatureRecipe, LayerKind, ModelConfig
from runtime.model.drafters.head import AutoregressiveStage
from runtime.model.families import FAMILIES
from runtime.model.layers import Layer
from runtime.model.loading.checkpoint import TABLES
from runtime.model.loading.describe import names_as_stored
from runtime.model.loading.tensors import stored_tensors
from runtime.model.loading.weights import Weights

MTP_PREFIX = "model.mtp"


def describe_mtp(target: ModelConfig, load_format: str) -> ModelConfig:
    """The config of the head in the target's own checkpoint. If the head has several layers, the first drafts."""
    is_qwen3_5 = "gated_q" in target.names
    if not is_qwen3_5 or (load_format != "dummy" and f"{MTP_PREFIX}.norm.weight" not in target.checkpoint()):
        raise ValueError(f"draft_model mtp needs a Qwen3.5 checkpoint with its mtp tensors, and {target.name} has none")
    # The head's experts may be stored otherwise than the target's.
    names = FAMILIES["qwen3_5_moe_text" if target.experts else "qwen3_5_text"].names
    if load_format != "dummy":
        names = names_as_stored(names, target.checkpoint(), f"{MTP_PREFIX}.layers")
    recipe = FeatureRecipe(
        "mtp",
        taps=[target.layers],
        tap_size=target.hidden_size,
        head_outputs=target.vocab_size,
        borrowed_tables=list(TABLES),
        fuses=False,
        norm_output=True,
    )
    kind = target.kinds[-1]._replace(recurrent=False, formats={})
    return replace(target, kinds=[kind], names=names, features=recipe, quantization=None, lora=None, lora_folder=None)


def mtp_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """The shape of each of the head's tensors, by its canonical name."""
    hidden = config.hidden_size
    shapes = {f"layers.0.{name}": shape for name, shape in stored_tensors(config, config.kinds[0])}
    shapes |= {f"{name}.weight": (hidden,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    shapes["fc.weight"] = hidden, 2 * hidden
    return {f"{MTP_PREFIX}.{name}": shape for name, shape in shapes.items()}


class MtpStage(AutoregressiveStage):
    target_tensors = (*TABLES, MTP_PREFIX)

    def _load_own_weights(self, weights: Weights) -> None:
        size = self.config.hidden_size
        self.final_norm = self._own_norm(weights, "norm")
        self._embedding_norm = self._own_norm(weights, "pre_fc_norm_embedding")
        self._feature_norm = self._own_norm(weights, "pre_fc_norm_hidden")
        self._fc = self.kernels.pack(weights.read(f"{MTP_PREFIX}.fc.weight", (size, 2 * size)))
        self.from_the_target += [self.layers, self.final_norm, self._embedding_norm, self._feature_norm, self._fc]

    def _own_norm(self, weights: Weights, name: str) -> Norm:
        return self.load_norm(weights, f"{MTP_PREFIX}.{name}.weight")

    def load_layer(self, weights: Weights, prefix: str, kind: LayerKind) -> Layer:
        return super().load_layer(weights, f"{MTP_PREFIX}.layers.0", kind)

    def _layer_inputs(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        embedded = self.kernels.rms_norm(hidden, self._embedding_norm)
        features = self.kernels.rms_norm(self.features[: len(hidden)], self._feature_norm)
        fused = self.kernels.linear(torch.cat([embedded, features], dim=1), self._fc)
        return fused, fused
