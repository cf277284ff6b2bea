"""Describes the drafter that `draft_model` names, with its quantisation and its draft vocabulary."""

from dataclasses import replace

from runtime.engine.config.options import EngineOptions
from runtime.engine.config.target import keeps_fp8
from runtime.model.config import ModelConfig
from runtime.model.drafters.eagle_config import describe_eagle
from runtime.model.drafters.mtp import describe_mtp
from runtime.model.loading.describe import load_config, read_fields, reads_features
from runtime.model.loading.formats import quantised_on_load
from runtime.model.loading.hub import locate
from runtime.model.loading.lora import PEFT_CONFIG

_LEAST_BYTES_TO_QUANTISE = 2**24  # Reading the weights is not what limits a smaller draft model.


def _described(options: EngineOptions, draft: str, target: ModelConfig) -> ModelConfig:
    if draft == "mtp":
        return describe_mtp(target, options.load_format)
    folder = locate(draft)
    if not (folder / PEFT_CONFIG).exists() and reads_features(fields := read_fields(draft, folder)):
        return describe_eagle(draft, folder, fields, target, options.load_format)
    return load_config(
        draft,
        options.dtype,
        longest=target.context,
        load_format=options.load_format,
        kv_cache_dtype=options.kv_cache_dtype,
        keeps_fp8=keeps_fp8(options),
    )


def _check_features(options: EngineOptions, draft: str, config: ModelConfig) -> None:
    if options.pooled or options.pipeline_parallel_size > 1:
        raise ValueError(f"{draft} reads the target's hidden states, so it cannot draft for a pipeline or in a pool")
    if options.emulated:
        raise ValueError(f"{draft} reads the target's hidden states, and an emulated card has none")
    if config.head_outputs < config.vocab_size and options.draft_vocab_size:
        raise ValueError(f"{draft} already has a head of {config.head_outputs} tokens; leave draft_vocab_size out")


def _quantised(config: ModelConfig, quantization: str) -> ModelConfig:
    """Applies `draft_quantization`. An MTP head may be floats in a quantised checkpoint; its tables are shared."""
    is_quantised = config.scheme is not None and not config.is_mtp
    if quantization == "auto":
        quantization = "none" if is_quantised or config.step_bytes < _LEAST_BYTES_TO_QUANTISE else "int8"
    elif quantization != "none" and is_quantised:
        raise ValueError(f"{config.name} is already quantised with {config.weight_type}; leave draft_quantization out")
    if quantization == "none":
        return config
    quantised = quantised_on_load(replace(config, scheme=None), quantization)
    return replace(quantised, scheme=config.scheme, table_formats=config.table_formats) if config.is_mtp else quantised


def draft_config_for(options: EngineOptions, draft: str, target: ModelConfig) -> ModelConfig:
    config = _described(options, draft, target)
    if config.features:
        _check_features(options, draft, config)
    if config.head_outputs == config.vocab_size:
        config = config.as_drafter(options.draft_vocab_size, config.layers)
    return _quantised(config, options.draft_quantization)


def keeping_what_features_need(
    target: ModelConfig, draft: ModelConfig | None
) -> tuple[ModelConfig, ModelConfig | None]:
    """The two configs, changed so that no window frees what a drafter that reads features may still read.

    Such a drafter computes a whole round's positions again, and may catch up on the features of any position. Those
    lie in the target's first cache group, which keeps them all unless every layer has a window.
    """
    if draft is None or draft.features is None:
        return target, draft
    all_have_windows = all(target.kinds[layer].window for layer in target.attention_layers)
    return replace(target, keeps_all_kv=all_have_windows), replace(draft, keeps_all_kv=True)


def describe_draft(draft: ModelConfig) -> str:
    name, weight_type = ("its own mtp head", draft.quantization) if draft.is_mtp else (draft.name, draft.weight_type)
    savings = [f"{weight_type} weights"] if weight_type else []
    savings += [f"a head of {draft.covered_tokens} tokens"] if draft.covered_tokens < draft.vocab_size else []
    return f"{name} ({', '.join(savings)})" if savings else name
