"""All that decides a job's results, which resuming must find unchanged. Devices, modes and batch sizes do not."""

import argparse
import hashlib
from dataclasses import asdict
from typing import Any

from runtime.api.frontend import Frontend
from runtime.api.jobs.rows import Rules
from runtime.engine.options import EngineOptions
from runtime.engine.params import SamplingParams
from runtime.engine.startup import config_for
from runtime.model.fingerprint import fingerprint

CHAT_MAX_TOKENS = "max_tokens of OpenAI chat rows"
_SEPARATE_REASONING = "separate_reasoning of OpenAI chat rows"


def is_version_1(recorded: dict[str, Any]) -> bool:
    return bool(recorded) and CHAT_MAX_TOKENS not in recorded


def rules_of(recorded: dict[str, Any]) -> Rules:
    return Rules(is_version_1(recorded), recorded.get(_SEPARATE_REASONING, not recorded))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def describe_job(
    arguments: argparse.Namespace, options: EngineOptions, sampling: dict[str, Any], recorded: dict[str, Any]
) -> dict[str, Any]:
    """`recorded` is the description of the job being resumed, if any. What version 1 lacks is not compared."""
    config = config_for(options)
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
    job = {"chat": arguments.chat, "chat_template_kwargs": arguments.chat_template_kwargs, "shard": arguments.shard}
    job["prompt_template"] = arguments.prompt_template
    settings = config.sampling_defaults | sampling
    params = SamplingParams(**settings)
    # In version 1, chat rows had the same default as any other.
    chat_max_tokens = params.max_tokens if is_version_1(recorded) else settings.get("max_tokens")
    of_chat_rows = {CHAT_MAX_TOKENS: chat_max_tokens, _SEPARATE_REASONING: rules_of(recorded).separate_reasoning}
    return model | job | asdict(params) | of_chat_rows


def describe_text(frontend: Frontend) -> dict[str, Any]:
    """The part that is known once the tokenizer has loaded."""
    template = frontend.intake.chat_template.source if frontend.intake.chat_template else ""
    vocabulary = frontend.intake.tokenizer.vocabulary() if frontend.intake.tokenizer else {}
    return {
        "vocabulary": _digest("\n".join(sorted(vocabulary, key=vocabulary.__getitem__))),
        "chat template": _digest(template),
        "end tokens": frontend.intake.eos_tokens,
    }
