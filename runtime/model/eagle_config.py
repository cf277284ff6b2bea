"""Describes an EAGLE-3 checkpoint, in its authors' layout or in that of the `speculators` package."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from runtime.model.checkpoint import TABLES
from runtime.model.config import FeatureRecipe, ModelConfig
from runtime.model.describe import describe
from runtime.stored import check_types

TOKEN_OFFSETS = "model.d2t"  # what to add to each of the head's outputs, to get its token
_LAYER_FAMILIES = ("llama", "qwen3")
_TAPS = "eagle_aux_hidden_state_layer_ids"
_SWITCHES = {
    "norm_before_fc": "norm_all_taps",
    "fc_norm": "norm_each_tap",
    "norm_before_residual": "norm_before_residual",
    "norm_output": "norm_output",
}
_FIELD_TYPES = dict.fromkeys(_SWITCHES, bool | None) | {
    "transformer_layer_config": dict[str, Any],
    "eagle_config": dict[str, Any] | None,
    "draft_vocab_size": int | None,
    "target_hidden_size": int | None,
    _TAPS: list[int] | None,
}


def describe_eagle(
    name: str, folder: Path, fields: dict[str, Any], target: ModelConfig, load_format: str
) -> ModelConfig:
    """It takes its target's dtype, context and type of KV."""
    path = folder / "config.json"
    if (kind := fields.get("speculators_model_type", "eagle3")) != "eagle3":
        raise ValueError(f"{name} is a {kind!r} speculator; only eagle3 is supported")
    check_types(fields, _FIELD_TYPES, path)
    check_types(fields.get("eagle_config") or {}, {_TAPS: list[int] | None}, path)
    config = describe(name, folder, _layer_fields(name, fields, target), None, target.context, target.kv_cache_dtype)
    if config.scheme or fields.get("quantization_config"):
        raise ValueError(f"{name} is quantised; give an EAGLE-3 head as floats, and use draft_quantization")
    config = replace(config, dtype_name=target.dtype_name, eos_token_ids=target.eos_token_ids)
    recipe = FeatureRecipe(
        kind="eagle3",
        taps=_taps(fields, target.layers),
        tap_size=fields.get("target_hidden_size") or config.hidden_size,
        head_outputs=fields.get("draft_vocab_size") or config.vocab_size,
        borrowed_tables=[] if load_format != "dummy" and TABLES[0] in config.checkpoint() else [TABLES[0]],
        **{ours: bool(fields.get(theirs)) for theirs, ours in _SWITCHES.items()},
    )
    config = replace(config, features=recipe)
    if mismatch := _mismatch(config, recipe, target):
        raise ValueError(f"{name} was not made for {target.name}: {mismatch}")
    if load_format != "dummy" and recipe.head_outputs < config.vocab_size:
        _check_tokens(config)
    return config


def _layer_fields(name: str, fields: dict[str, Any], target: ModelConfig) -> dict[str, Any]:
    layers = {"model_type": "qwen3"} | fields.get("transformer_layer_config", fields)
    if layers["model_type"] not in _LAYER_FAMILIES:
        raise ValueError(f"{name} has {layers['model_type']!r} layers; supported are {', '.join(_LAYER_FAMILIES)}")
    # Its positions are often only those of its training.
    trained = layers.get("max_position_embeddings")
    positions = max(trained, target.context) if isinstance(trained, int) else target.context
    return layers | {"architectures": None, "tie_word_embeddings": False, "max_position_embeddings": positions}


def _taps(fields: dict[str, Any], target_layers: int) -> list[int]:
    """`speculators` names the layers whose inputs are read, and an `eagle_config` those whose outputs are."""
    outputs = (fields.get("eagle_config") or {}).get(_TAPS) or ()
    return fields.get(_TAPS) or [layer + 1 for layer in outputs] or [2, target_layers // 2, target_layers - 3]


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
        return f"it has no embedding, and needs one of size {config.hidden_size}"
    return None


def _check_tokens(config: ModelConfig) -> None:
    offsets = config.checkpoint().whole(TOKEN_OFFSETS)
    outputs = config.head_outputs
    if offsets.shape == (outputs,):
        tokens = torch.arange(outputs) + offsets.long()
        if tokens.min() >= 0 and tokens.max() < config.vocab_size and len(tokens.unique()) == outputs:
            return
    raise ValueError(f"d2t of {config.name} does not give each of its {outputs} outputs a token of its own")
