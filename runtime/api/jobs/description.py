"""All that decides a job's results, which resuming must find unchanged. Devices, modes and batch sizes do not."""

import argparse
import hashlib
import json
from dataclasses import asdict, replace
from typing import Any

from runtime.api.frontend import Frontend
from runtime.api.jobs.columns import Columns
from runtime.api.jobs.rules import CheckpointRules, Rules, rules_for
from runtime.engine.config.options import EngineOptions
from runtime.engine.startup import config_for
from runtime.model.config import ModelConfig
from runtime.model.loading.describe import LoadRules
from runtime.model.loading.fingerprint import fingerprint
from runtime.model.sampling.params import SamplingParams, shown

Description = dict[str, Any]
_CHAT_MAX_TOKENS = "max_tokens of OpenAI chat rows"


def rules_of(arguments: argparse.Namespace, columns: Columns, recorded: Description) -> Rules:
    """A job that is resumed keeps its recorded rules, and refuses a flag that contradicts them."""
    asked = rules_for(columns, arguments.setting_columns, arguments.metadata_columns, arguments.tsv_quotes)
    if not recorded:
        return asked
    rules = Rules(*(recorded["row rules"][name] for name in Rules._fields))
    for name in (*arguments.setting_columns, *arguments.metadata_columns):
        if rules.is_setting(name) != asked.is_setting(name):
            role = "a setting" if rules.is_setting(name) else "data"
            raise _changed(arguments, f"the column {shown(name)} as {role}")
    return rules if asked.tsv_quotes is None else rules._replace(tsv_quotes=asked.tsv_quotes)


def config_of(options: EngineOptions, recorded: Description) -> ModelConfig:
    """A job that is resumed reads its checkpoint as it did when it began."""
    rules = recorded.get("checkpoint rules", CheckpointRules()._asdict())
    config = config_for(options, rules=LoadRules(*(rules[name] for name in LoadRules._fields)))
    defaults = {name: value for name, value in config.sampling_defaults.items() if name not in rules["unused_defaults"]}
    return replace(config, sampling_defaults=defaults, tekken_pattern=rules["tekken_pattern"])


def sampling_of(config: ModelConfig, flags: dict[str, Any], recorded: Description) -> tuple[SamplingParams, int | None]:
    """The defaults of every row, and the default `max_tokens` of a chat row in OpenAI's format."""
    try:
        of_checkpoint = SamplingParams(**config.sampling_defaults)
    except ValueError as error:
        raise ValueError(f"the generation_config.json of {config.name} is unusable: {error}") from error
    chat_max_tokens = recorded.get(_CHAT_MAX_TOKENS, config.sampling_defaults.get("max_tokens"))
    return of_checkpoint.overridden(**flags), flags.get("max_tokens", chat_max_tokens)


def describe_job(
    arguments: argparse.Namespace,
    options: EngineOptions,
    config: ModelConfig,
    sampling: dict[str, Any],
    recorded: Description,
) -> Description:
    """The part that is known before the model loads. `recorded` describes the job being resumed, if any."""
    weights = fingerprint(config, options.load_format, like=recorded.get("model weights"))
    model = {
        "model weights": "emulated" if options.emulated else weights,
        "dtype": config.dtype_name,
        "quantization": config.quantization,
        "kv_cache_dtype": config.kv_cache_dtype,
        "max_model_len": config.context,
        "rotary embeddings": [kind.rope for kind in config.kinds],
        "windows": [kind.window for kind in config.kinds],
        "norm epsilon": config.norm_eps,
    }
    flags = {name: getattr(arguments, name) for name in ("chat", "chat_template_kwargs", "shard", "prompt_template")}
    flags |= {name: sorted(set(getattr(arguments, name))) for name in ("setting_columns", "metadata_columns")}
    params, chat_max_tokens = sampling_of(config, sampling, recorded)
    return model | flags | asdict(params) | {_CHAT_MAX_TOKENS: chat_max_tokens}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def describe_text(frontend: Frontend) -> Description:
    """The part that is known once the tokenizer has loaded."""
    template = frontend.intake.chat_template.source if frontend.intake.chat_template else ""
    tokenizer = frontend.intake.tokenizer
    vocabulary = tokenizer.vocabulary() if tokenizer else {}
    return {
        "vocabulary": _digest("\n".join(sorted(vocabulary, key=vocabulary.__getitem__))),
        "tekken pattern": tokenizer and tokenizer.tekken_pattern,
        "chat template": _digest(template),
        "end tokens": frontend.intake.eos_tokens,
    }


def describe_conventions(output_format: str, rules: Rules) -> Description:
    """The part that a resumed job takes from its job file, and so does not compare."""
    return {
        "output format": output_format,
        "row rules": rules._asdict(),
        "checkpoint rules": CheckpointRules()._asdict(),
    }


def _changed(arguments: argparse.Namespace, was: str) -> ValueError:
    return ValueError(f"cannot resume {arguments.output}: it was started with {was}; --overwrite starts again")


def check_same_job(arguments: argparse.Namespace, description: Description, recorded: Description) -> None:
    for name, value in json.loads(json.dumps(description)).items():
        if recorded.get(name, value) != value:
            raise _changed(arguments, f"{name} {recorded[name]!r:.200}, not {value!r:.200}")
