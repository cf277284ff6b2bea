"""Reads a checkpoint's configuration into a `ModelConfig`, and refuses what the decoder cannot run."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from runtime.errors import warn_once
from runtime.garbage import no_collection
from runtime.model.config import DTYPES, LayerKind, ModelConfig
from runtime.model.families import FAMILIES, Names, Settings, expert_names
from runtime.model.layers import GATES
from runtime.model.loading.checkpoint import FINAL_NORM, TABLES, Checkpoint, has_weights
from runtime.model.loading.formats import quantised_as_stored, quantised_on_load
from runtime.model.loading.generation import generation_settings, sampling_defaults
from runtime.model.loading.hub import is_folder, locate, refuse_gguf
from runtime.model.loading.lora import PEFT_CONFIG, base_model_of, with_lora
from runtime.model.loading.schemes import Scheme, scheme_of
from runtime.model.loading.tensors import model_shapes
from runtime.model.rope import positions_of, rope_for
from runtime.stored import check_types, read_json

# Every family reads these fields of config.json. `Family.sizes` names each one's others.
_SIZES = (
    "num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size",
    "max_position_embeddings",
)  # fmt: skip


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
    named = str(fields.get("architectures")).lower()
    kinds = [kind for kind in ("dspark", "dflash2", "dflash", "eagle3") if kind in named]
    kinds += ["dflash"] * ("dflash_config" in fields) + ["eagle3"] * ("draft_vocab_size" in fields)
    return str(fields["speculators_model_type"]) if "speculators_model_type" in fields else next(iter(kinds), None)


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
    if kv_cache_dtype == "int8" and config.head_dim % 4:  # A head's float32 scales would not be aligned.
        raise ValueError(f"kv_cache_dtype int8 needs a head_dim that 4 divides; that of {model} is {config.head_dim}")
    config = replace(config, scheme=scheme, kv_cache_dtype=kv_cache_dtype)
    if load_format == "dummy":
        return config
    return _as_stored(config, may_be_tied=config.tied_head or getattr(whole, "tie_word_embeddings", False))


def _parse(model: str, raw: dict[str, Any], path: Path) -> tuple[Any, Any, Scheme | None]:
    """transformers' configs of the whole checkpoint and of its text model, and any quantisation scheme."""
    import transformers

    _check_fields(raw, path)
    model_type = raw.get("model_type")
    has_a_tower = raw.get("text_config") and "vision_config" in raw and model_type in transformers.CONFIG_MAPPING
    unsupported = f"{model} is a {model_type!r} model; the supported families are {', '.join(FAMILIES)}"
    if model_type not in FAMILIES and not has_a_tower:
        raise ValueError(unsupported)
    for name in raw.get("architectures") or ():
        # A base model's weights are a causal model's, if its head is tied.
        if "For" in name and not name.endswith(("ForCausalLM", "ForConditionalGeneration")):
            raise ValueError(f"{model} is a {name}, not a causal language model")
    try:
        with no_collection():  # The first config imports a thousand modules.
            whole = transformers.CONFIG_MAPPING[model_type].from_dict(raw)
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
    head_dim = getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
    usual = {"activation": getattr(hf, "hidden_act", None), "attention_scale": head_dim**-0.5}
    settings = usual | family.settings(hf)
    usual_layer = {"rope": hf.rope_parameters, "sparse": "experts" in settings}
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
        dtype_name=stored_dtype if stored_dtype in DTYPES else "float32",
        kinds=_kinds(layers, hf, head_dim, context),
        names=family.names,
        hidden_size=hf.hidden_size,
        intermediate_size=getattr(hf, "intermediate_size", None) or 0,
        heads=hf.num_attention_heads,
        kv_heads=hf.num_key_value_heads,
        head_dim=head_dim,
        vocab_size=hf.vocab_size,
        context=context,
        norm_eps=hf.rms_norm_eps,
        # A wrapper's default says nothing: Mistral Small's is true, and its head is not tied.
        tied_head=bool(fields.get("tie_word_embeddings") or getattr(hf, "tie_word_embeddings", False)),
        eos_token_ids=[token for token in ([eos] if isinstance(eos, int) else eos) if 0 <= token < hf.vocab_size],
        sampling_defaults=sampling_defaults(model, generation, hf.vocab_size),
        **settings,
    )
    _refuse_unsupported(config)
    return config


def _kinds(layers: list[Settings], hf: Any, head_dim: int, context: int) -> list[LayerKind]:
    """The layers' kinds for that context: each RoPE is computed once, and a window that hides nothing is dropped."""
    parameters = {repr(layer["rope"]): layer["rope"] for layer in layers if layer["rope"]}
    ropes = {key: rope_for(each, hf, head_dim, context) for key, each in parameters.items()}
    kinds = (LayerKind(**layer)._replace(rope=ropes.get(repr(layer["rope"]))) for layer in layers)
    return [kind if 0 < kind.window < context else kind._replace(window=0) for kind in kinds]


def _refuse_unsupported(config: ModelConfig) -> None:
    if config.activation not in GATES:
        raise ValueError(f"{config.name} uses the activation {config.activation!r}; supported are {', '.join(GATES)}")
    if config.heads % config.kv_heads:
        raise ValueError(f"{config.name} has {config.heads} heads, not a multiple of its KV heads")
    if config.chosen_experts > config.experts:
        raise ValueError(f"{config.name} chooses {config.chosen_experts} experts, and has only {config.experts}")


def _as_stored(config: ModelConfig, may_be_tied: bool) -> ModelConfig:
    checkpoint = replace(config, tied_head=may_be_tied).checkpoint()
    is_tied = may_be_tied and not checkpoint.has_a_head_of_its_own()
    if config.tied_head and not is_tied:
        warn_once(f"{config.name} says that its head is tied, but stores another one, which is used")
    if (stored_layers := checkpoint.layers()) > config.layers:
        warn_once(f"{config.name} stores {stored_layers} layers, and its config.json uses only {config.layers}")
    return replace(config, tied_head=is_tied, names=config.names | stacked_expert_names(checkpoint, "model.layers"))


def _refuse_unread_tensors(config: ModelConfig) -> None:
    """Refuses a weight or a bias that a running layer would ignore: the config then describes another model.

    Tensors elsewhere, such as a value head's, do not change the logits. Nor do the biases of zero that GPTQ stores.
    """
    checkpoint = config.checkpoint()
    read = model_shapes(config).keys() - {FINAL_NORM, *TABLES}
    if any(name not in checkpoint and not checkpoint.is_quantised(name) for name in read):
        return  # The loader will name the missing tensor, which says more.
    for name in (name for name in checkpoint.names if name not in read):
        layer = re.fullmatch(r"model\.layers\.(\d+)\..*\.(weight|bias)", name)
        changes_logits = name == "lm_head.bias" or (layer and int(layer[1]) < config.layers)
        if changes_logits and (name.endswith(".weight") or checkpoint.whole(name).any()):
            raise ValueError(
                f"{config.name} stores {name}, which the model that its config.json describes does not have"
            )


def stacked_expert_names(checkpoint: Checkpoint, layers: str) -> Names:
    """The experts' names if they are saved as transformers holds them, stacked and renamed; otherwise nothing."""
    pattern = re.compile(rf"{re.escape(layers)}\.\d+\.(\w+)\.experts\.gate_up_proj\.weight")
    if not (stacked := next(filter(None, map(pattern.fullmatch, checkpoint.names)), None)):
        return {}
    block = stacked[1]
    router = "mlp.gate" if block == "mlp" else f"{block}.router"
    return expert_names(router, *(f"{block}.experts.{name}_proj" for name in ("gate_up", "gate_up", "down")))
