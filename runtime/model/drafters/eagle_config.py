"""Describes an EAGLE-3 checkpoint, in its authors' layout, which SpecForge also writes, or in that of `speculators`.

Each setting is read as vLLM or SGLang reads it. A wrong reading would only lower the acceptance, which nobody might
notice, so a stored tensor that the settings leave unread is an error.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from runtime.model.config import FeatureRecipe, ModelConfig
from runtime.model.families import FAMILIES
from runtime.model.loading.checkpoint import EMBEDDING, HEAD, Checkpoint
from runtime.model.loading.describe import describe
from runtime.model.loading.files import Files
from runtime.model.loading.tensors import model_shapes
from runtime.stored import check_types

TOKEN_OFFSETS = "model.d2t"  # what to add to each of the head's outputs, to get its token
_SPECULATORS_FAMILIES = ("llama", "qwen3")
_TARGET_TYPES = {"mistral3", "llava", *FAMILIES, *(name.removesuffix("_text") for name in FAMILIES)}
_ONLY_FOR_TRAINING = ("model.t2d", "model.verifier_norm.weight", "model.verifier_lm_head.weight")
_TAPS = "eagle_aux_hidden_state_layer_ids"
_SWITCHES = ("norm_before_fc", "fc_norm", "use_aux_norm", "norm_before_residual", "norm_output", "bias")
_FIELD_TYPES = dict.fromkeys(_SWITCHES, bool | None) | {
    "transformer_layer_config": dict[str, Any],
    "eagle_config": dict[str, Any] | None,
    "draft_vocab_size": int | None,
    "target_hidden_size": int | None,
    "logit_scale": float | None,
    _TAPS: list[int] | None,
}
_EAGLE_CONFIG_TYPES = {
    "norm_before_fc": bool | None,
    "use_aux_hidden_state": bool,
    "layer_ids": list[int] | None,
    _TAPS: list[int] | None,
}


def describe_eagle(
    name: str, folder: Path, fields: dict[str, Any], target: ModelConfig, load_format: str
) -> ModelConfig:
    """Describes an EAGLE-3 head, which takes its target's dtype, context and KV dtype."""
    path = folder / "config.json"
    if (kind := fields.get("speculators_model_type", "eagle3")) != "eagle3":
        raise ValueError(f"{name} is a {kind!r} speculator; only eagle3 is supported")
    check_types(fields, _FIELD_TYPES, path)
    check_types(fields.get("eagle_config") or {}, _EAGLE_CONFIG_TYPES, path)
    stored = None if load_format == "dummy" else set(Checkpoint(name, folder, False, Files()).names)
    config = _describe_layers(name, folder, fields, stored, target)
    if config.scheme or fields.get("quantization_config"):
        raise ValueError(f"{name} is quantised; give an EAGLE-3 head as floats, and use draft_quantization")
    recipe = _recipe(fields, stored, config, target)
    logit_scale = target.logit_scale if HEAD in recipe.borrowed_tables else fields.get("logit_scale") or 1.0
    config = replace(config, dtype_name=target.dtype_name, eos_token_ids=target.eos_token_ids)
    config = replace(config, features=recipe, logit_scale=logit_scale)
    if mismatch := _mismatch(config, recipe, target):
        raise ValueError(f"{name} was not made for {target.name}: {mismatch}")
    if stored is not None:
        _refuse_unread_tensors(config, recipe, stored)
        if recipe.head_outputs < config.vocab_size or TOKEN_OFFSETS in stored:
            _check_tokens(config)
    return config


def _layer_family(name: str, fields: dict[str, Any], stored: set[str] | None) -> str:
    if "transformer_layer_config" in fields:
        family = fields["transformer_layer_config"].get("model_type", "qwen3")
        if family not in _SPECULATORS_FAMILIES:
            raise ValueError(f"{name} has {family!r} layers; supported are {', '.join(_SPECULATORS_FAMILIES)}")
        return family
    # SpecForge leaves the target's model_type in the config, but its layers are Llama's whatever that is.
    if (model_type := str(fields.get("model_type", "llama"))) not in _TARGET_TYPES:
        raise ValueError(f"{name} has {model_type!r} layers; supported are {', '.join(_SPECULATORS_FAMILIES)}")
    return "qwen3" if "model.layers.0.self_attn.q_norm.weight" in (stored or ()) else "llama"


def _describe_layers(
    name: str, folder: Path, fields: dict[str, Any], stored: set[str] | None, target: ModelConfig
) -> ModelConfig:
    family = _layer_family(name, fields, stored)
    given = fields.get("transformer_layer_config", fields)
    # A head's config often lists only the positions that it was trained on, and it runs on the target's.
    trained = given.get("max_position_embeddings")
    positions = max(trained, target.context) if isinstance(trained, int) else target.context
    layers = given | {"model_type": family, "max_position_embeddings": positions}
    layers |= {"architectures": None, "tie_word_embeddings": False}
    if family == "qwen3":
        return describe(name, folder, layers, None, target.context, target.kv_cache_dtype)

    # A Llama has no windows in transformers. In vLLM, a head's Llama layers have those that layer_types gives them.
    check_types(given, {"layer_types": list[str] | None, "sliding_window": int | None}, folder / "config.json")
    layer_types = layers.pop("layer_types", None) or []
    config = describe(name, folder, layers, None, target.context, target.kv_cache_dtype)
    is_turned_off = str(given.get("model_type")).startswith("qwen") and not given.get("use_sliding_window")
    window = given.get("sliding_window") or 0
    if is_turned_off or not 0 < window < config.context:
        return config
    sliding = [layer for layer, layer_type in enumerate(layer_types) if layer_type == "sliding_attention"]
    kinds = [kind._replace(window=window) if layer in sliding else kind for layer, kind in enumerate(config.kinds)]
    return replace(config, kinds=kinds)


def _recipe(fields: dict[str, Any], stored: set[str] | None, config: ModelConfig, target: ModelConfig) -> FeatureRecipe:
    nested = fields.get("eagle_config") or {}
    fuses = nested.get("use_aux_hidden_state", True)
    head_outputs = fields.get("draft_vocab_size") or config.vocab_size
    borrowed = [] if EMBEDDING in (stored or ()) else [EMBEDDING]
    if head_outputs == config.vocab_size and stored is not None and HEAD not in stored:
        borrowed.append(HEAD)
    return FeatureRecipe(
        kind="eagle3",
        taps=_taps(fields, nested, target.layers) if fuses else [target.layers],
        tap_size=(fuses and fields.get("target_hidden_size")) or config.hidden_size,
        head_outputs=head_outputs,
        borrowed_tables=borrowed,
        norm_all_taps=bool(nested.get("norm_before_fc", fields.get("norm_before_fc"))),
        norm_each_tap=bool(fields.get("fc_norm") or fields.get("use_aux_norm")),
        norm_before_residual=bool(fields.get("norm_before_residual", "speculators_model_type" in fields)),
        norm_output=bool(fields.get("norm_output")),
        fuses=fuses,
        fusion_bias=bool(fields.get("bias")) and "model.fc.bias" in (stored or ()),
    )


def _taps(fields: dict[str, Any], nested: dict[str, Any], target_layers: int) -> list[int]:
    """The target's layers whose inputs the head reads. SGLang's field in `eagle_config` lists outputs instead."""
    after_outputs = [layer + 1 for layer in nested.get(_TAPS) or ()]
    return fields.get(_TAPS) or after_outputs or nested.get("layer_ids") or [2, target_layers // 2, target_layers - 3]


def _refuse_unread_tensors(config: ModelConfig, recipe: FeatureRecipe, stored: set[str]) -> None:
    own = ["layers.0.hidden_norm.weight", "fc.weight"]  # A head that fuses nothing may still store an unused `fc`.
    if recipe.fuses:
        own += ["fc.bias"] * recipe.fusion_bias + ["input_norm.weight"] * recipe.norm_all_taps
        own += [f"fc_norm.{tap}.weight" for tap in range(len(recipe.taps)) if recipe.norm_each_tap]
    read = {TOKEN_OFFSETS, *model_shapes(config), *(f"model.{name}" for name in own)}
    unread = (name.removeprefix("model.") for name in sorted(stored - read - {*_ONLY_FOR_TRAINING}))
    for name in unread:
        if not name.endswith(".inv_freq"):
            raise ValueError(f"{config.name} stores {name}, which nothing in its config.json uses")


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
