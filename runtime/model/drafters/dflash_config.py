"""Describes a DFlash checkpoint, in its authors' layout or in that of `speculators`.

Each setting is read as vLLM or SGLang reads it. One within `dflash_config` overrules one beside it.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from runtime.model.config import BlockRecipe, ModelConfig
from runtime.model.drafters.dflash import MASK_EMBEDDING
from runtime.model.drafters.head_config import HeadCheckpoint
from runtime.model.loading.hub import hub_has_file, is_folder

_USUAL_BLOCK = 16
_MOST_BLOCK = 64
_PICKLED_MASK = "mask_embedding.pt"
_SWITCHES = (
    "causal", "is_causal", "sliding_window_non_causal", "use_swa", "sample_from_anchor", "use_aux_hidden_state",
    "is_neox_style", "rope_is_neox_style",
)  # fmt: skip
_COUNTS = ("block_size", "mask_token_id", "num_target_layers", "swa_window_size", "sliding_window")
_CAP = "final_logit_softcapping"  # Unlike the other factors, the cap may be 0, which turns it off.
_FACTORS = ("attention_value_scale", "input_embedding_scale", "output_multiplier", _CAP)
_TAPS = ("aux_hidden_state_layer_ids", "eagle_aux_hidden_state_layer_ids", "target_layer_ids")
_TYPES: dict[str, Any] = {
    **dict.fromkeys(_SWITCHES, bool),
    **dict.fromkeys(_COUNTS, int),
    **dict.fromkeys(_FACTORS, float),
    **dict.fromkeys(_TAPS, list[int]),
    "mask_token": str,
    "layer_types": list[str],
}
# Each of these settings marks a relative of DFlash with further parts, which would change its drafts.
_RELATIVES = {
    "markov_rank": "DSpark's Markov head",
    "enable_confidence_head": "DSpark's confidence head",
    "conv_kernel_size": "DFlash 2's convolutions",
    "selector_rank": "DFlash 2's candidate selector",
    "projector_type": "a projector such as Domino's",
    "attention_sink_bias": "attention sinks",
    "add_swa_attention_sink_bias": "attention sinks",
}


def describe_dflash(head: HeadCheckpoint) -> ModelConfig:
    head.check_types(head.fields, {"dflash_config": dict[str, Any] | None})
    given = head.layer_fields | head.fields | (head.fields.get("dflash_config") or {})
    settings = {name: value for name, value in given.items() if value is not None}
    head.check_types(settings, _TYPES)
    _refuse_unsupported(head, settings)
    config = _describe_layers(head, settings)
    block = BlockRecipe(
        size=settings.get("block_size", _USUAL_BLOCK),
        mask_token=_mask_token(head, settings),
        first_row=0 if settings.get("sample_from_anchor") else 1,
        has_mask_embedding=MASK_EMBEDDING in head.stored,
        value_scale=settings.get("attention_value_scale", 1.0),
        interleaved_rope=not settings.get("rope_is_neox_style", settings.get("is_neox_style", True)),
    )
    if not 2 <= block.size <= _MOST_BLOCK:
        raise ValueError(f"the block_size of {head.name} must be from 2 to {_MOST_BLOCK}, not {block.size}")
    if not 0 <= block.mask_token < config.vocab_size:
        raise ValueError(f"the mask token of {head.name} is {block.mask_token}, in a vocabulary of {config.vocab_size}")
    taps = _taps(settings, config.layers, head.target.layers) if settings.get("use_aux_hidden_state", True) else None
    recipe = head.recipe("dflash", config, taps)._replace(norm_features=True, block=block)
    config = head.completed(config, recipe, ["hidden_norm.weight", "mask_embedding"])
    return replace(
        config,
        embedding_scale=settings.get("input_embedding_scale", 1.0),
        logit_scale=settings.get("output_multiplier", config.logit_scale),
        logit_cap=settings.get(_CAP, 0.0),
    )


def _refuse_unsupported(head: HeadCheckpoint, settings: dict[str, Any]) -> None:
    name, target = head.name, head.target
    head.check_factors({name: value for name, value in settings.items() if value or name != _CAP}, _FACTORS)
    for setting, part in _RELATIVES.items():
        if settings.get(setting):
            raise ValueError(f"{name} has {part} ({setting}), which is not supported; plain DFlash is")
    if (layers := settings.get("num_target_layers", target.layers)) != target.layers:
        raise ValueError(f"{name} was not made for {target.name}: its target has {layers} layers, not {target.layers}")
    if head.stored and MASK_EMBEDDING not in head.stored and _has_pickled_mask(head):
        raise ValueError(
            f"{name} has a pickle, {_PICKLED_MASK}, which is never read; "
            "if you trust it, add its tensor to the safetensors as mask_embedding"
        )


def _has_pickled_mask(head: HeadCheckpoint) -> bool:
    if is_folder(head.name):
        return (head.folder / _PICKLED_MASK).exists()
    return hub_has_file(head.name, head.folder, _PICKLED_MASK)


def _describe_qwen3(head: HeadCheckpoint) -> ModelConfig:
    """A head's config often copies its target's RoPE: one for each type of layer, or with a `rope_dim` of its own."""
    fields = head.layer_fields | {"layer_types": None, "use_sliding_window": False}
    name = "rope_parameters" if fields.get("rope_parameters") else "rope_scaling"
    head.check_types(fields, {name: dict[str, Any] | None})
    rope: dict[str, Any] = head.layer_fields.get(name) or {}
    head.check_types(rope, {"sliding_attention": dict[str, Any]})
    rope = dict(rope.get("sliding_attention", rope))
    head.check_types(rope, {"rope_dim": int})
    width = rope.pop("rope_dim", None)
    config = head.describe_layers(fields | {name: rope or None}, "qwen3")
    if not width:
        return config
    share = {"partial_rotary_factor": width / config.head_dim}
    return head.describe_layers(fields | share | {name: rope | share}, "qwen3")


def _describe_layers(head: HeadCheckpoint, settings: dict[str, Any]) -> ModelConfig:
    """The layers are Qwen3's, whatever `model_type` says. By default, only those with a window are causal."""
    config = _describe_qwen3(head)
    layer_types = settings.get("layer_types") or ["full_attention"] * config.layers
    if len(layer_types) < config.layers or not set(layer_types) <= {"full_attention", "sliding_attention"}:
        raise ValueError(f"{head.name} needs full_attention or sliding_attention in layer_types, for each layer")
    all_slide = settings.get("use_swa") and "sliding_attention" not in layer_types
    kinds = []
    for kind, layer_type in zip(config.kinds, layer_types, strict=False):
        is_listed = layer_type == "sliding_attention"
        slides = is_listed or all_slide
        window = settings.get("swa_window_size", settings.get("sliding_window", 0)) if slides else 0
        if slides and window < 1:
            raise ValueError(f"{head.name} has layers with a window, and no sliding_window")
        usually_causal = is_listed and not settings.get("sliding_window_non_causal")
        causal = settings.get("is_causal", settings.get("causal", usually_causal))
        kinds.append(kind._replace(window=window if window < config.context else 0, causal=causal))
    return replace(config, kinds=kinds)


def _taps(settings: dict[str, Any], layers: int, target_layers: int) -> list[int]:
    """The target's layers whose inputs the head reads. The authors list outputs, by default one for each own layer."""
    *of_inputs, of_outputs = (settings.get(name) for name in _TAPS)
    if listed := next(filter(None, of_inputs), None):
        return listed
    if layers > 1:
        spread = [round(1 + layer * (target_layers - 4) / (layers - 1)) for layer in range(layers)]
    else:
        spread = [target_layers // 2]
    return [layer + 1 for layer in of_outputs or spread]


def _mask_token(head: HeadCheckpoint, settings: dict[str, Any]) -> int:
    """With no id, the mask is named by its text. If the target's tokenizer lacks that, it is the next token to add."""
    if "mask_token_id" in settings:
        return int(settings["mask_token_id"])
    if not (path := Path(head.target.tokenizer_folder or head.target.folder, "tokenizer.json")).exists():
        raise ValueError(f"{head.name} has no mask_token_id")
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(path))
    found = tokenizer.token_to_id(settings.get("mask_token", "<|MASK|>"))
    return int(tokenizer.get_vocab_size() if found is None else found)
