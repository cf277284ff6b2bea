"""Describes an EAGLE-3 checkpoint, in its authors' layout, which SpecForge also writes, or in that of `speculators`.

Each setting is read as vLLM or SGLang reads it.
"""

from dataclasses import replace
from typing import Any

from runtime.model.config import ModelConfig
from runtime.model.drafters.head_config import HeadCheckpoint
from runtime.model.families import FAMILIES

_SPECULATORS_FAMILIES = ("llama", "qwen3")
_TARGET_TYPES = {"mistral3", "llava", *FAMILIES, *(name.removesuffix("_text") for name in FAMILIES)}
_TAPS = "eagle_aux_hidden_state_layer_ids"
_SWITCHES = ("norm_before_fc", "fc_norm", "use_aux_norm", "norm_before_residual", "norm_output", "bias")
_FIELD_TYPES = dict.fromkeys(_SWITCHES, bool | None) | {"eagle_config": dict[str, Any] | None, _TAPS: list[int] | None}
_EAGLE_CONFIG_TYPES = {
    "norm_before_fc": bool | None,
    "use_aux_hidden_state": bool,
    "layer_ids": list[int] | None,
    _TAPS: list[int] | None,
}


def describe_eagle(head: HeadCheckpoint) -> ModelConfig:
    fields = head.fields
    head.check_types(fields, _FIELD_TYPES)
    nested = fields.get("eagle_config") or {}
    head.check_types(nested, _EAGLE_CONFIG_TYPES)
    config = _describe_layers(head)
    taps = _taps(fields, nested, head.target.layers) if nested.get("use_aux_hidden_state", True) else None
    recipe = head.recipe("eagle3", config, taps)._replace(
        norm_all_taps=bool(nested.get("norm_before_fc", fields.get("norm_before_fc"))),
        norm_each_tap=bool(fields.get("fc_norm") or fields.get("use_aux_norm")),
        norm_before_residual=bool(fields.get("norm_before_residual", "speculators_model_type" in fields)),
        norm_output=bool(fields.get("norm_output")),
        fusion_bias=bool(fields.get("bias")) and "model.fc.bias" in head.stored,
    )
    own_tensors = ["layers.0.hidden_norm.weight"]
    if recipe.fuses:
        if recipe.fusion_bias:
            own_tensors.append("fc.bias")
        if recipe.norm_all_taps:
            own_tensors.append("input_norm.weight")
        if recipe.norm_each_tap:
            own_tensors += [f"fc_norm.{tap}.weight" for tap in range(len(recipe.taps))]
    return head.completed(config, recipe, own_tensors)


def _layer_family(head: HeadCheckpoint) -> str:
    supported = ", ".join(_SPECULATORS_FAMILIES)
    if "transformer_layer_config" in head.fields:
        if (family := str(head.layer_fields.get("model_type", "qwen3"))) not in _SPECULATORS_FAMILIES:
            raise ValueError(f"{head.name} has {family!r} layers; supported are {supported}")
        return family
    # SpecForge leaves the target's model_type in the config, but its layers are Llama's whatever that is.
    if (model_type := str(head.fields.get("model_type", "llama"))) not in _TARGET_TYPES:
        raise ValueError(f"{head.name} has {model_type!r} layers; supported are {supported}")
    return "qwen3" if "model.layers.0.self_attn.q_norm.weight" in head.stored else "llama"


def _describe_layers(head: HeadCheckpoint) -> ModelConfig:
    family = _layer_family(head)
    given = dict(head.layer_fields)
    if family == "qwen3":
        return head.describe_layers(given, family)

    # A Llama has no windows in transformers. In vLLM, a head's Llama layers have those that layer_types gives them.
    head.check_types(given, {"layer_types": list[str] | None, "sliding_window": int | None})
    layer_types = given.pop("layer_types", None) or []
    config = head.describe_layers(given, family)
    is_turned_off = str(given.get("model_type")).startswith("qwen") and not given.get("use_sliding_window")
    window = given.get("sliding_window") or 0
    if is_turned_off or not 0 < window < config.context:
        return config
    sliding = [layer for layer, layer_type in enumerate(layer_types) if layer_type == "sliding_attention"]
    kinds = [kind._replace(window=window) if layer in sliding else kind for layer, kind in enumerate(config.kinds)]
    return replace(config, kinds=kinds)


def _taps(fields: dict[str, Any], nested: dict[str, Any], target_layers: int) -> list[int]:
    """The target's layers whose inputs the head reads. SGLang's field in `eagle_config` lists outputs instead."""
    after_outputs = [layer + 1 for layer in nested.get(_TAPS) or ()]
    return fields.get(_TAPS) or after_outputs or nested.get("layer_ids") or [2, target_layers // 2, target_layers - 3]
