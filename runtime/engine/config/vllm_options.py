"""vLLM's keywords that Outrider lacks or spells otherwise. Each is translated, ignored or refused."""

from collections.abc import Mapping
from typing import Any

from runtime.checks import shown
from runtime.model.sampling.params import MAX_LOGPROBS

Keywords = dict[str, Any]

# These keywords are ignored whatever their values.
_IGNORED = {
    "trust_remote_code",  # A model that needs its own code is refused as unsupported.
    "disable_log_stats",
    "use_tqdm_on_load",
    "enable_sleep_mode",
    "disable_custom_all_reduce",
    "swap_space",  # vLLM no longer uses it either.
    "max_lora_rank",  # The rank means nothing without enable_lora.
    "language_model_only",
}
# These keywords are accepted only with the values that describe what Outrider does anyway.
_ACCEPTED: dict[str, list[Any]] = {
    "tokenizer_mode": ["auto", "hf"],
    "model_impl": ["auto", "vllm"],
    "runner": ["auto", "generate"],
    "task": ["auto", "generate"],
    "generation_config": ["auto"],
    "scheduling_policy": ["fcfs", "priority"],  # Requests that have no priority are served in order.
    "enable_chunked_prefill": [True],
    "enable_lora": [False],
    "enable_expert_parallel": [False],
    "skip_tokenizer_init": [False],
    "cpu_offload_gb": [0],
    "worker_extension_cls": [""],
    "download_dir": [],
    "compilation_config": [{}],
    "hf_overrides": [{}],
    "override_generation_config": [{}],
    "mm_processor_kwargs": [{}],
    "max_logprobs": list(range(MAX_LOGPROBS + 1)),
}
_INSTEAD = {
    "enable_lora": "give lora, which merges one adapter",
    "worker_extension_cls": "update_weights needs none",
    "download_dir": "set HF_HUB_CACHE",
}
_OWN_HEADS = ("mtp", "qwen3_5_mtp", "qwen3_next_mtp")


def _speculation(config: Any) -> Keywords:
    """Translates a `speculative_config`. Its prompt_lookup keys are ignored, since lookup chooses its lengths."""
    if not isinstance(config, Mapping):
        raise ValueError(f"speculative_config must be a mapping, not {shown(config)}")
    given = {
        name: value for name, value in config.items() if value is not None and not name.startswith("prompt_lookup")
    }
    method = given.pop("method", None)
    model = given.pop("model", None)
    if method in ("ngram", *_OWN_HEADS):
        model = "ngram" if method == "ngram" else "mtp"
    elif method not in (None, "draft_model", "eagle3", "dflash"):
        raise ValueError(
            f"speculative_config's method must be draft_model, ngram, eagle3, dflash or mtp, not {shown(method)}"
        )
    if model is None:
        raise ValueError("speculative_config needs a model, or the method ngram or mtp")
    options = {"draft_model": model, "num_speculative_tokens": given.pop("num_speculative_tokens", "auto")}
    for name, value in given.items():
        if (name, value) != ("draft_tensor_parallel_size", 1):
            raise ValueError(f"speculative_config's {name} is not supported")
    return options


def _accepted_values(keywords: Keywords) -> dict[str, list[Any]]:
    """Adds the keywords whose accepted values depend on others to `_ACCEPTED`."""
    limits = keywords.get("limit_mm_per_prompt")
    # With external_launcher, every shard's process runs the whole script. Here only the first does.
    is_one_rank = all(keywords.get(f"{kind}_parallel_size") in (None, 1) for kind in ("tensor", "pipeline"))
    return _ACCEPTED | {
        "limit_mm_per_prompt": [limits] if isinstance(limits, Mapping) and not any(limits.values()) else [],
        "tokenizer_revision": [] if keywords.get("tokenizer") else [keywords.get("revision")],
        "distributed_executor_backend": ["mp", "uni", "external_launcher"] if is_one_rank else ["mp", "uni"],
    }


def own_keywords(keywords: Keywords) -> Keywords:
    accepted = _accepted_values(keywords)
    own = {name: value for name, value in keywords.items() if name not in accepted and name not in _IGNORED}
    for name, value in keywords.items():
        if name in accepted and value is not None and value not in accepted[name]:
            advice = f"; {_INSTEAD[name]}" if name in _INSTEAD else ""
            raise ValueError(f"vLLM's {name}={shown(value)} is not supported{advice}")
    if (config := own.pop("speculative_config", None)) is None:
        return own
    if own.get("draft_model") or own.get("num_speculative_tokens"):
        raise ValueError("give either speculative_config, or draft_model and num_speculative_tokens")
    return own | _speculation(config)
