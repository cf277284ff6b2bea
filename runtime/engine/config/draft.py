"""Describes the drafter that `draft_model` names, with its quantisation and its draft vocabulary."""

from dataclasses import replace

from runtime.engine.config.groups import MAX_DEPTH, SpeculationOptions
from runtime.engine.config.options import EngineOptions
from runtime.engine.config.target import keeps_fp8
from runtime.kernels.quantised import WeightFormat
from runtime.model.config import ModelConfig
from runtime.model.drafters.dflash_config import describe_dflash
from runtime.model.drafters.eagle_config import describe_eagle
from runtime.model.drafters.head_config import HeadCheckpoint
from runtime.model.drafters.mtp import describe_mtp
from runtime.model.loading.checkpoint import HEAD
from runtime.model.loading.describe import head_kind, load_config, read_fields
from runtime.model.loading.formats import quantised_on_load
from runtime.model.loading.hub import locate
from runtime.model.loading.lora import PEFT_CONFIG

HEADS = {"eagle3": describe_eagle, "dflash": describe_dflash}  # The keys are what `head_kind` returns.
_AUTO_DEPTH = 7
_LEAST_BYTES_TO_QUANTISE = 2**24  # Reading the weights is not what limits a smaller draft model.


def _load_draft_config(options: EngineOptions, draft: str, target: ModelConfig) -> ModelConfig:
    if draft == "mtp":
        return describe_mtp(target, options.load_format)
    folder = locate(draft)
    if not (folder / PEFT_CONFIG).exists():
        fields = read_fields(draft, folder)
        if kind := head_kind(fields):
            if kind not in HEADS:
                raise ValueError(f"{draft} is a {kind!r} drafter, which is not supported; {' and '.join(HEADS)} are")
            return HEADS[kind](HeadCheckpoint.open(draft, folder, fields, target, options.load_format))
    return load_config(
        draft,
        options.dtype,
        longest=target.context,
        load_format=options.load_format,
        kv_cache_dtype=options.kv_cache_dtype,
        keeps_fp8=keeps_fp8(options),
    )


def _check_head(options: EngineOptions, draft: str, config: ModelConfig) -> None:
    if options.draft_ahead == "on":
        raise ValueError(f"{draft} cannot draft ahead: it reads hidden states that the target has yet to compute")
    if config.head_outputs < config.vocab_size and options.draft_vocab_size:
        raise ValueError(f"{draft} already has a head of {config.head_outputs} tokens; leave draft_vocab_size out")
    if config.draft_block and max_depth_of(options, config) > config.block_drafts:
        raise ValueError(
            f"num_speculative_tokens can be at most {config.block_drafts}, the drafts in a block of {draft}"
        )


def auto_depth(draft: ModelConfig | None) -> int:
    """The greatest depth that `auto` considers: all of a block drafter's block, since that costs no more to draft."""
    return min(draft.block_drafts, MAX_DEPTH) if draft and draft.draft_block else _AUTO_DEPTH


def max_depth_of(options: SpeculationOptions, draft: ModelConfig | None) -> int:
    """The most drafts that a round can have."""
    if options.num_speculative_tokens != "auto":
        return int(options.num_speculative_tokens)
    return auto_depth(draft) if options.draft_model else 0


def _quantised(config: ModelConfig, quantization: str, target: ModelConfig) -> ModelConfig:
    """Applies `draft_quantization`. An MTP head may be floats in a quantised checkpoint."""
    is_quantised = config.scheme is not None and not config.is_mtp
    if quantization == "auto":
        quantization = "none" if is_quantised or config.step_bytes < _LEAST_BYTES_TO_QUANTISE else "int8"
    elif quantization != "none" and is_quantised:
        raise ValueError(f"{config.name} is already quantised with {config.weight_type}; leave draft_quantization out")
    if quantization != "none":
        as_floats = replace(config, scheme=None)
        config = replace(quantised_on_load(as_floats, quantization), scheme=config.scheme)
    formats: dict[str, WeightFormat | None] = dict(config.table_formats)
    borrowed_tables = config.features.borrowed_tables if config.features else ()
    for name in borrowed_tables:  # A table that a head borrows stays in the target's format.
        formats[name] = target.table_formats.get(target.head_name if name == HEAD else name)
    return replace(config, table_formats={name: format for name, format in formats.items() if format})


def draft_config_for(options: EngineOptions, draft: str, target: ModelConfig) -> ModelConfig:
    config = _load_draft_config(options, draft, target)
    if config.features:
        _check_head(options, draft, config)
    if config.head_outputs == config.vocab_size:
        config = config.as_drafter(options.draft_vocab_size, config.layers)
    return _quantised(config, options.draft_quantization, target)


def keeping_what_features_need(
    target: ModelConfig, draft: ModelConfig | None
) -> tuple[ModelConfig, ModelConfig | None]:
    """The two configs, changed so that no window frees what a head may still read.

    A head computes a whole round's positions again, and may catch up on the features of any position. Those
    lie in the target's first cache group, which keeps them all unless every layer has a window.
    """
    if draft is None or draft.features is None:
        return target, draft
    all_have_windows = all(target.kinds[layer].window for layer in target.attention_layers)
    return replace(target, keeps_all_kv=all_have_windows), replace(draft, keeps_all_kv=True)


def describe_draft(draft: ModelConfig) -> str:
    name, weight_type = ("its own mtp head", draft.quantization) if draft.is_mtp else (draft.name, draft.weight_type)
    savings = [f"{weight_type} weights"] if weight_type else []
    if draft.covered_tokens < draft.vocab_size:
        savings.append(f"a head of {draft.covered_tokens} tokens")
    return f"{name} ({', '.join(savings)})" if savings else name
