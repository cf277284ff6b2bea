"""What describing any head's checkpoint takes: its layers, its tables, and the checks that it suits its target.

A head that is run wrongly would only draft badly, which nobody might notice. So a stored tensor that the settings leave
unread is an error.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from runtime.model.config import FeatureRecipe, ModelConfig
from runtime.model.drafters.head import TOKEN_OFFSETS
from runtime.model.loading.checkpoint import EMBEDDING, HEAD, Checkpoint
from runtime.model.loading.describe import describe
from runtime.model.loading.files import Files
from runtime.model.loading.tensors import model_shapes
from runtime.stored import check_types

_ONLY_FOR_TRAINING = ("model.t2d", "model.verifier_norm.weight", "model.verifier_lm_head.weight")
_FIELD_TYPES = {
    "transformer_layer_config": dict[str, Any],
    "draft_vocab_size": int | None,
    "target_hidden_size": int | None,
    "logit_scale": float | None,
}


class HeadCheckpoint(NamedTuple):
    name: str
    folder: Path
    fields: dict[str, Any]  # the contents of config.json
    stored: frozenset[str]  # the names of the stored tensors, of which dummy weights have none
    target: ModelConfig

    @classmethod
    def open(
        cls, name: str, folder: Path, fields: dict[str, Any], target: ModelConfig, load_format: str
    ) -> "HeadCheckpoint":
        check_types(fields, _FIELD_TYPES, folder / "config.json")
        if fields.get("quantization_config"):
            raise _not_floats(name)
        stored = () if load_format == "dummy" else Checkpoint(name, folder, False, Files()).names
        return cls(name, folder, fields, frozenset(stored), target)

    @property
    def layer_fields(self) -> dict[str, Any]:
        """The layers' config, which `speculators` nests."""
        fields: dict[str, Any] = self.fields.get("transformer_layer_config", self.fields)
        return fields

    def check_types(self, fields: dict[str, Any], types: dict[str, Any]) -> None:
        check_types(fields, types, self.folder / "config.json")

    def describe_layers(self, fields: dict[str, Any], family: str) -> ModelConfig:
        """A head takes its target's dtype, context and KV dtype. Its config often lists only its trained positions."""
        target = self.target
        trained = fields.get("max_position_embeddings")
        positions = max(trained, target.context) if isinstance(trained, int) else target.context
        fields = fields | {"model_type": family, "max_position_embeddings": positions}
        fields |= {"architectures": None, "tie_word_embeddings": False}
        config = describe(self.name, self.folder, fields, None, target.context, target.kv_cache_dtype)
        if config.scheme:
            raise _not_floats(self.name)
        return replace(config, dtype_name=target.dtype_name, eos_token_ids=target.eos_token_ids)

    def recipe(self, kind: str, config: ModelConfig, taps: list[int] | None) -> FeatureRecipe:
        """With no `taps`, the head fuses nothing. It borrows the tables that it does not store."""
        head_outputs = self.fields.get("draft_vocab_size") or config.vocab_size
        may_borrow = [EMBEDDING, HEAD] if head_outputs == config.vocab_size else [EMBEDDING]
        return FeatureRecipe(
            kind,
            taps=taps or [self.target.layers],
            tap_size=(taps and self.fields.get("target_hidden_size")) or config.hidden_size,
            head_outputs=head_outputs,
            borrowed_tables=[name for name in may_borrow if name not in self.stored],
            has_token_offsets=bool(self.stored) and head_outputs < config.vocab_size,
            fuses=bool(taps),
        )

    def check_factors(self, fields: dict[str, Any], names: Iterable[str]) -> None:
        for name in names:
            if fields.get(name) is not None and not 0 < fields[name] < math.inf:
                raise ValueError(f"the {name} of {self.name} must be above 0 and finite, not {fields[name]}")

    def completed(self, config: ModelConfig, recipe: FeatureRecipe, own_tensors: Iterable[str]) -> ModelConfig:
        """The head's config, once it is checked. It reads its `own_tensors` beside a decoder's and the fusion's."""
        target = self.target
        self.check_factors(self.fields, ["logit_scale"])
        scale = target.logit_scale if HEAD in recipe.borrowed_tables else self.fields.get("logit_scale") or 1.0
        config = replace(config, features=recipe, logit_scale=scale)
        if mismatch := _mismatch(config, recipe, target):
            raise ValueError(f"{self.name} was not made for {target.name}: {mismatch}")
        own = [*own_tensors, "fc.weight"]  # A head that fuses nothing may still store an unused `fc`.
        read = {TOKEN_OFFSETS, *_ONLY_FOR_TRAINING, *model_shapes(config), *(f"model.{name}" for name in own)}
        for name in sorted(self.stored - read):
            if not name.endswith(".inv_freq"):
                unread = name.removeprefix("model.")
                raise ValueError(f"{self.name} stores {unread}, which nothing in its config.json uses")
        if recipe.has_token_offsets or TOKEN_OFFSETS in self.stored:
            _check_tokens(config)
        return config


def _not_floats(name: str) -> ValueError:
    return ValueError(f"{name} is quantised; give a head as floats, and use draft_quantization")


def _mismatch(config: ModelConfig, recipe: FeatureRecipe, target: ModelConfig) -> str | None:
    if recipe.tap_size != target.hidden_size:
        return f"it reads hidden states of size {recipe.tap_size}, not {target.hidden_size}"
    if config.vocab_size != target.vocab_size:
        return f"its vocabulary has {config.vocab_size} tokens, not {target.vocab_size}"
    if not 0 < recipe.head_outputs <= target.vocab_size:
        return f"its draft_vocab_size is {recipe.head_outputs}, for a vocabulary of {target.vocab_size}"
    if not all(0 <= tap <= target.layers for tap in recipe.taps):
        return f"it reads the layers {recipe.taps}, of {target.layers}"
    if recipe.borrowed_tables and config.hidden_size != target.hidden_size:
        missing = "embedding" if EMBEDDING in recipe.borrowed_tables else "lm_head"
        return f"it has no {missing}, and needs one of size {config.hidden_size}"
    return None


def _check_tokens(config: ModelConfig) -> None:
    """Checks that `d2t` maps the LM head's outputs to distinct tokens."""
    offsets = config.checkpoint().whole(TOKEN_OFFSETS)
    outputs = config.head_outputs
    if outputs == config.vocab_size:
        if offsets.any():
            raise ValueError(f"d2t of {config.name} reorders a whole vocabulary, which is not supported")
        return
    if offsets.shape == (outputs,):
        tokens = torch.arange(outputs) + offsets.long()
        if tokens.min() >= 0 and tokens.max() < config.vocab_size and len(tokens.unique()) == outputs:
            return
    raise ValueError(f"d2t of {config.name} does not give each of its {outputs} outputs a token of its own")
