"""Reads a checkpoint's configuration into a `ModelConfig`, and refuses what the decoder cannot run."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from runtime.errors import warn_once
from runtime.model.config import DTYPES, LayerKind, ModelConfig
from runtime.model.families import FAMILIES, OTHER_NAMES, Names, Settings
from runtime.model.layers import GATES, UNGATED
from runtime.model.loading.checkpoint import Checkpoint, has_weights
from runtime.model.loading.config_classes import config_class
from runtime.model.loading.formats import quantised_as_stored, quantised_on_load
from runtime.model.loading.generation import generation_settings, sampling_defaults
from runtime.model.loading.hub import is_folder, locate, refuse_gguf
from runtime.model.loading.lora import PEFT_CONFIG, base_model_of, with_lora
from runtime.model.loading.schemes import Scheme, scheme_of
from runtime.model.loading.tensors import is_stacked, model_shapes, outer_shapes, stored_shape
from runtime.model.roles import KV_ROLES
from runtime.model.rope import Rope, positions_of, rope_for
from runtime.stored import check_types, read_json

# Every family reads these fields of config.json. `Family.sizes` names each one's others.
_SIZES = (
    "num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size",
    "max_position_embeddings",
)  # fmt: skip
_OTHER_ATTENTION = {"index_topk": "sparse attention", "kv_lora_rank": "latent attention"}  # by a field that shows it


class LoadRules(NamedTuple):
    """How a checkpoint is read. Only a job that an earlier release began, without these rules, turns them off."""

    own_adapter: bool = True  # An adapter that lies beside a model is merged into it, unless `lora` takes its place.
    avoids_overflow: bool = True  # As in vLLM, a model that overflows its stored float16 runs in bfloat16.
    refuses_unread_tensors: bool = True


USUAL_RULES = LoadRules()


def load_config(
    model: str,
    dtype: str = "auto",
    max_model_len: int | None = None,
    longest: int = 2**31,
    load_format: str = "dummy",
    lora: str | None = None,
    quantization: str | None = None,
    kv_cache_dtype: str = "auto",
    revision: str | None = None,
    rules: LoadRules = USUAL_RULES,
    keeps_fp8: bool = False,
) -> ModelConfig:
    """Describes a model in a folder or on the hub. Unless `load_format` is dummy, stored weights overrule config.json.

    A `max_model_len` beyond the model's context is an error, while `longest` only caps the default context.
    FP8 weights are rounded again to int8, unless `keeps_fp8`.
    """
    folder = locate(model, revision)
    lora_folder = None
    if (folder / PEFT_CONFIG).exists():
        has_a_model = (folder / "config.json").exists() and (not is_folder(model) or has_weights(folder))
        if lora and not has_a_model:
            raise ValueError(f"{model} is itself a PEFT adapter; give lora a base model")
        if not has_a_model or (rules.own_adapter and not lora):
            lora, lora_folder = model, folder
            # As in transformers, only a local model counts as the base. On the hub it may have the adapter merged in.
            if not (has_a_model and is_folder(model)):
                model = base_model_of(folder)
                folder = locate(model)
    fields = read_fields(model, folder)
    if head_kind(fields):
        raise ValueError(f"{model} only drafts, from another model's hidden states; give it as draft_model")
    config = describe(model, folder, fields, max_model_len, longest, kv_cache_dtype, load_format)
    if load_format != "dummy" and rules.refuses_unread_tensors:
        _refuse_unread_tensors(config)
    if dtype != "auto":
        config = replace(config, dtype_name=dtype)
    elif config.dtype_name == "float16" and config.overflows_float16 and rules.avoids_overflow:
        config = replace(config, dtype_name="bfloat16")
    config = with_lora(config, lora, lora_folder or locate(lora)) if lora else config
    if quantization in ("int8", "int4"):
        return quantised_on_load(config, quantization)
    if quantization and not (config.scheme and quantization.startswith(config.scheme.name)):
        stored = f"quantised with {config.scheme.name}" if config.scheme else "floats, which can become int8 or int4"
        raise ValueError(f"quantization is {quantization}, but the weights of {model} are {stored}")
    return quantised_as_stored(config, load_format, keeps_fp8) if config.scheme else config


def read_fields(model: str, folder: Path) -> dict[str, Any]:
    if not (path := folder / "config.json").exists():
        refuse_gguf(model)
    return read_json(path)


def head_kind(fields: dict[str, Any]) -> str | None:
    """The kind of head that a config.json's `fields` describe, as `speculators` calls it; None for a whole model."""
    if "speculators_model_type" in fields:
        return str(fields["speculators_model_type"])
    architectures = str(fields.get("architectures")).lower()
    for kind in ("dspark", "dflash2", "dflash", "eagle3"):
        if kind in architectures:
            return kind
    if "dflash_config" in fields:
        return "dflash"
    return "eagle3" if "draft_vocab_size" in fields else None


def describe(
    model: str,
    folder: Path,
    fields: dict[str, Any],
    max_model_len: int | None,
    longest: int,
    kv_cache_dtype: str,
    load_format: str = "dummy",
) -> ModelConfig:
    """Describes a model by the `fields` of its config.json, and by its stored weights unless `load_format` is dummy."""
    path = folder / "config.json"
    whole, text, scheme = _parse(model, fields, path)
    try:
        config = _describe(model, folder, fields, whole, text, max_model_len, longest)
    except (LookupError, TypeError, ArithmeticError) as error:
        raise ValueError(f"{path} is not valid: {error!r}") from error
    for head_dim in (layer.head_dim for layer in config.distinct_layers):
        if kv_cache_dtype == "int8" and head_dim % 4:  # A head's float32 scales would not be aligned.
            raise ValueError(f"kv_cache_dtype int8 needs a head_dim that 4 divides; that of {model} is {head_dim}")
    if fields.get("vision_config"):
        warn_once(f"{model} has a vision tower, which is not loaded: the model runs as text")
    config = replace(config, scheme=scheme, kv_cache_dtype=kv_cache_dtype)
    if load_format == "dummy":
        return config
    may_be_tied = config.tied_head or any(getattr(each, "tie_word_embeddings", False) for each in (whole, text))
    return _as_stored(config, may_be_tied, mtp_layers=fields.get("num_nextn_predict_layers") or 0)


def _parse(model: str, raw: dict[str, Any], path: Path) -> tuple[Any, Any, Scheme | None]:
    """transformers' configs of the whole checkpoint and of its text model, and any quantisation scheme."""
    import transformers

    _check_fields(raw, path)
    model_type = raw.get("model_type")
    has_a_tower = raw.get("text_config") and "vision_config" in raw and model_type in transformers.CONFIG_MAPPING
    text_fields = raw.get("text_config") or raw
    with_attention = next((f" with {kind}" for name, kind in _OTHER_ATTENTION.items() if text_fields.get(name)), "")
    unsupported = f"{model} is a {model_type!r} model{with_attention}; the supported families are {', '.join(FAMILIES)}"
    if model_type not in FAMILIES and not has_a_tower:
        raise ValueError(unsupported)
    for name in raw.get("architectures") or ():
        # A base model's weights are a causal model's, if its head is tied.
        if "For" in name and not name.endswith(("ForCausalLM", "ForConditionalGeneration")):
            raise ValueError(f"{model} is a {name}, not a causal language model")
    try:
        config_type = config_class(raw["model_type"])
        whole = config_type.from_dict(config_type._decode_special_floats(raw))  # It saves infinity as an object.
    except Exception as error:  # transformers' validation raises several unrelated types.
        raise ValueError(f"{path} is not valid: {' '.join(str(error).split())}") from error
    text = whole.get_text_config()
    if text.model_type not in FAMILIES:
        raise ValueError(unsupported)
    return whole, text, scheme_of(model, raw, path)


def _check_fields(raw: dict[str, Any], path: Path) -> None:
    nested = dict.fromkeys(
        ("text_config", "quantization_config", "rope_scaling", "rope_parameters"), dict[str, Any] | None
    )
    check_types(raw, {"model_type": str, "architectures": list[str] | None} | nested, path)
    if family := FAMILIES.get(raw.get("model_type", "")):
        check_types(raw, dict.fromkeys((*_SIZES, *family.sizes), int | None), path)
        for name in (*_SIZES, *family.sizes):
            if raw.get(name) is not None and raw[name] < 1:
                raise ValueError(f"{path} is not valid: {name} must be at least 1, not {raw[name]}")
    numbers = dict.fromkeys(("factor", "rope_theta", "original_max_position_embeddings"), float | None)
    for name in ("rope_scaling", "rope_parameters"):
        check_types(raw.get(name) or {}, numbers, path)
    if raw.get("text_config"):
        _check_fields(raw["text_config"], path)


def _describe(
    model: str, folder: Path, fields: dict[str, Any], whole: Any, hf: Any, max_model_len: int | None, longest: int
) -> ModelConfig:
    family = FAMILIES[hf.model_type]
    first = hf.per_layer_config[0] if getattr(hf, "is_heterogeneous", False) else hf  # Other layers' sizes may differ.
    head_dim = getattr(first, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
    usual = {
        "activation": getattr(hf, "hidden_act", None),
        "attention_scale": head_dim**-0.5,
        "intermediate_size": getattr(hf, "intermediate_size", None) or 0,
        "norm_eps": getattr(hf, "rms_norm_eps", None),
        "head_dim": head_dim,
        "kv_heads": first.num_key_value_heads,
    }
    settings = usual | family.settings(hf)
    usual_layer: Settings = {"rope": getattr(hf, "rope_parameters", None), "sparse": "experts" in settings}
    layers = [usual_layer | family.layer_settings(hf, layer) for layer in range(hf.num_hidden_layers)]
    usual_context, most = max(positions_of(layer["rope"], hf.max_position_embeddings) for layer in layers)
    if max_model_len is not None and max_model_len > most:
        raise ValueError(f"max_model_len {max_model_len} is beyond the {most} positions of {model}")
    context = max_model_len or min(usual_context, longest)
    generation = generation_settings(folder, fields)
    ends = (source.get("eos_token_id") for source in (generation, vars(whole), vars(hf)))
    eos: int | list[int] = next((ids for ids in ends if ids is not None), [])
    stored_dtype = str(whole.dtype or hf.dtype).removeprefix("torch.")
    config = ModelConfig(
        name=model,
        folder=str(folder.absolute()),
        dtype_name=stored_dtype if stored_dtype in DTYPES else family.dtype_name,
        kinds=_kinds(layers, first, settings, context),
        names=family.names,
        hidden_size=hf.hidden_size,
        heads=hf.num_attention_heads,
        vocab_size=hf.vocab_size,
        context=context,
        tied_head=_is_tied(fields, hf),
        eos_token_ids=[token for token in ([eos] if isinstance(eos, int) else eos) if 0 <= token < hf.vocab_size],
        sampling_defaults=sampling_defaults(model, generation, hf.vocab_size),
        **settings,
    )
    _refuse_unsupported(config)
    return config


def _is_tied(fields: dict[str, Any], hf: Any) -> bool:
    """What config.json says comes before the text model's default. A wrapper's own default says nothing."""
    said = [each.get("tie_word_embeddings") for each in (fields, fields.get("text_config") or {})]
    return any(said) if said != [None, None] else getattr(hf, "tie_word_embeddings", False)


def _kinds(layers: list[Settings], hf: Any, usual: Settings, context: int) -> list[LayerKind]:
    """The layers' kinds for that context: each RoPE is computed once, and a window that hides nothing is dropped."""
    ropes: dict[tuple[str, int], Rope] = {}
    kinds = []
    for layer in layers:
        sizes = {name: size for name, size in layer.get("sizes", {}).items() if size != usual[name]}
        head_dim = (usual | sizes)["head_dim"]
        if layer["rope"] and (repr(layer["rope"]), head_dim) not in ropes:
            ropes[repr(layer["rope"]), head_dim] = rope_for(layer["rope"], hf, head_dim, context)
        kind = LayerKind(**layer)._replace(rope=ropes.get((repr(layer["rope"]), head_dim)), sizes=sizes)
        kinds.append(kind if 0 < kind.window < context else kind._replace(window=0))
    return kinds


def _refuse_unsupported(config: ModelConfig) -> None:
    name = config.name
    activations = GATES if "gate" in config.names else UNGATED
    if config.activation not in activations:
        raise ValueError(f"{name} uses the activation {config.activation!r}; supported are {', '.join(activations)}")
    for layer in config.distinct_layers:
        if layer.heads % layer.kv_heads:
            raise ValueError(f"{name} has {layer.heads} heads, not a multiple of its KV heads, {layer.kv_heads}")
    if config.chosen_experts > config.experts:
        raise ValueError(f"{name} chooses {config.chosen_experts} experts, and has only {config.experts}")
    if (groups := config.expert_groups) > 1:
        size, left_over = divmod(config.experts, groups)
        if left_over or size < 2 or not config.chosen_experts <= config.chosen_groups * size <= config.experts:
            choice = f"{config.chosen_experts} of {config.experts} experts"
            raise ValueError(f"{name} cannot choose {choice} within {config.chosen_groups} of {groups} groups")


def _as_stored(config: ModelConfig, may_be_tied: bool, mtp_layers: int) -> ModelConfig:
    checkpoint = replace(config, tied_head=may_be_tied).checkpoint()
    is_tied = may_be_tied and not checkpoint.has_a_head_of_its_own()
    if config.tied_head and not is_tied:
        warn_once(f"{config.name} says that its head is tied, but stores another one, which is used")
    if (stored_layers := checkpoint.layers()) > config.layers + mtp_layers:
        warn_once(f"{config.name} stores {stored_layers} layers, and its config.json uses only {config.layers}")
    config = replace(config, tied_head=is_tied, names=names_as_stored(config.names, checkpoint, "model.layers"))
    return replace(config, transposes_experts=_transposes_experts(config, checkpoint))


def _transposes_experts(config: ModelConfig, checkpoint: Checkpoint) -> bool:
    """Whether stacked experts have their inputs before their outputs. Their two matrices cannot both be square."""
    layer = next((layer for layer, kind in enumerate(config.kinds) if kind.sparse), None)
    if layer is None or not is_stacked(config, "expert_down"):
        return False
    own = replace(config.of_layer(config.kinds[layer]), transposes_experts=False)
    for role in ("expert_up", "expert_down"):
        experts, outputs, inputs = stored_shape(own, role)
        name = f"model.layers.{layer}.{own.names[role]}.weight"
        if outputs != inputs and name in checkpoint and checkpoint.shape_of(name) == [experts, inputs, outputs]:
            return True
    return False


def _refuse_unread_tensors(config: ModelConfig) -> None:
    """Refuses a weight or a bias that a running layer would ignore: the config then describes another model.

    Tensors elsewhere, such as a value head's, do not change the logits. Nor do the biases of zero that GPTQ stores.
    """
    checkpoint = config.checkpoint()
    read = model_shapes(config).keys() - outer_shapes(config).keys()
    if any(name not in checkpoint and not checkpoint.is_quantised(name) for name in read):
        return  # The loader will name the missing tensor, which says more.
    # Layers that share an earlier one's KV may still store their own projections, which transformers drops too.
    sharing = (layer for layer, kind in enumerate(config.kinds) if kind.kv_from is not None)
    kv_names = [config.names[role] for role in KV_ROLES if role in config.names]
    read |= {
        f"model.layers.{layer}.{name}.{end}" for layer in sharing for name in kv_names for end in ("weight", "bias")
    }
    for name in (name for name in checkpoint.names if name not in read):
        layer = re.fullmatch(r"model\.layers\.(\d+)\..*\.(weight|bias)", name)
        changes_logits = name == "lm_head.bias" or (layer and int(layer[1]) < config.layers)
        if changes_logits and (name.endswith(".weight") or checkpoint.whole(name).any()):
            raise ValueError(
                f"{config.name} stores {name}, which the model that its config.json describes does not have"
            )


def names_as_stored(names: Names, checkpoint: Checkpoint, layers: str) -> Names:
    """A family's names, with those of its experts as this checkpoint spells them."""
    in_a_layer = (re.fullmatch(rf"{re.escape(layers)}\.\d+\.(.*)\.\w+", name) for name in checkpoint.names)
    modules = {found[1] for found in in_a_layer if found}

    def as_stored(role: str, usual: str) -> str:
        return next((name for name in (usual, *OTHER_NAMES.get(role, ())) if name.format(expert=0) in modules), usual)

    return {role: as_stored(role, name) for role, name in names.items()}
