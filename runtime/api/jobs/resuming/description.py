"""All that decides a job's results, which resuming must find unchanged. Devices, modes and batch sizes do not.

Throughout, `recorded` is the description in the job file of the job that is resumed. A new job's is empty.
"""

import argparse
import hashlib
import json
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from runtime.api.frontend import Frontend
from runtime.api.jobs.columns import Columns
from runtime.api.jobs.settings import Rules, rules_for
from runtime.checks import shown
from runtime.engine.config.options import EngineOptions
from runtime.engine.config.target import config_for, default_params_of
from runtime.model.config import ModelConfig
from runtime.model.loading.describe import LoadRules
from runtime.model.loading.fingerprint import fingerprint
from runtime.model.sampling.params import SamplingParams

Description = dict[str, Any]
_CHAT_MAX_TOKENS = "max_tokens of OpenAI chat rows"


class CheckpointRules(NamedTuple):
    """How a job reads its checkpoint. Only a job from an older release has other values than these."""

    own_adapter: bool = True  # The first three fields are those of `LoadRules`.
    avoids_overflow: bool = True
    refuses_unread_tensors: bool = True
    tekken_pattern: bool = True  # `ModelConfig` has a field of this name.
    unused_defaults: list[str] = []  # noqa: RUF012 (never changed). The fields of generation_config.json to ignore.


class RowDefaults(NamedTuple):
    params: SamplingParams
    chat_max_tokens: int | None  # A chat row in OpenAI's format has this in place of `params.max_tokens`.


def rules_of(arguments: argparse.Namespace, columns: Columns, recorded: Description) -> Rules:
    """The rules for the job's rows. A resumed job keeps its own, and refuses a flag that contradicts them."""
    asked = rules_for(columns, arguments.setting_columns, arguments.metadata_columns, arguments.tsv_quotes)
    if not recorded:
        return asked
    rules = Rules(*(recorded["row rules"][name] for name in Rules._fields))
    for name in (*arguments.setting_columns, *arguments.metadata_columns):
        if rules.is_setting(name) != asked.is_setting(name):
            role = "a setting" if rules.is_setting(name) else "data"
            raise _refusal_to_resume(arguments, f"the column {shown(name)} as {role}")
    return rules if asked.tsv_quotes is None else rules._replace(tsv_quotes=asked.tsv_quotes)


def config_of(options: EngineOptions, recorded: Description) -> ModelConfig:
    """The model's config. A resumed job reads its checkpoint as it did when it began."""
    rules = recorded.get("checkpoint rules", CheckpointRules()._asdict())
    config = config_for(options, rules=LoadRules(*(rules[name] for name in LoadRules._fields)))
    defaults = {name: value for name, value in config.sampling_defaults.items() if name not in rules["unused_defaults"]}
    return replace(config, sampling_defaults=defaults, tekken_pattern=rules["tekken_pattern"])


def defaults_of(config: ModelConfig, sampling_flags: dict[str, Any], recorded: Description) -> RowDefaults:
    params = default_params_of(config).overridden(**sampling_flags)
    chat_max_tokens = recorded.get(_CHAT_MAX_TOKENS, config.sampling_defaults.get("max_tokens"))
    return RowDefaults(params, sampling_flags.get("max_tokens", chat_max_tokens))


def describe_model(options: EngineOptions, config: ModelConfig, recorded: Description) -> Description:
    weights = fingerprint(config, options.load_format, like=recorded.get("model weights"))
    return {
        "model weights": "emulated" if options.emulated else weights,
        "dtype": config.dtype_name,
        "quantization": config.quantization,
        "kv_cache_dtype": config.kv_cache_dtype,
        "logprobs_mode": options.logprobs_mode,
        "max_model_len": config.context,
        "rotary embeddings": [kind.rope and kind.rope.parameters for kind in config.kinds],
        "windows": [kind.window for kind in config.kinds],
        "norm epsilon": config.norm_eps,
    }


def describe_flags(arguments: argparse.Namespace, defaults: RowDefaults) -> Description:
    flags = {
        name: getattr(arguments, name)
        for name in ("chat", "chat_template_kwargs", "shard", "prompt_template", "id_column")
    }
    flags |= {name: sorted(set(getattr(arguments, name))) for name in ("setting_columns", "metadata_columns")}
    return flags | asdict(defaults.params) | {_CHAT_MAX_TOKENS: defaults.chat_max_tokens}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def describe_tokenizer(frontend: Frontend) -> Description:
    template = frontend.intake.chat_template.source if frontend.intake.chat_template else ""
    tokenizer = frontend.intake.tokenizer
    vocabulary = tokenizer.vocabulary() if tokenizer else {}
    return {
        "vocabulary": _digest("\n".join(sorted(vocabulary, key=vocabulary.__getitem__))),
        "tekken pattern": tokenizer and tokenizer.tekken_pattern,
        "chat template": _digest(template),
        "end tokens": frontend.intake.eos_tokens,
    }


def describe_rules(rules: Rules) -> Description:
    """The part of the description that a resumed job takes from its job file, and so does not compare."""
    return {"row rules": rules._asdict(), "checkpoint rules": CheckpointRules()._asdict()}


def _refusal_to_resume(arguments: argparse.Namespace, was: str) -> ValueError:
    return ValueError(f"cannot resume {arguments.output}: it was started with {was}; --overwrite starts again")


def check_same_job(arguments: argparse.Namespace, description: Description, recorded: Description) -> None:
    """Refuses a description that differs from the recorded one. What was not recorded is not compared."""
    as_stored = json.loads(json.dumps(description))
    for name, value in as_stored.items():
        if recorded.get(name, value) != value:
            raise _refusal_to_resume(arguments, f"{name} {recorded[name]!r:.200}, not {value!r:.200}")
