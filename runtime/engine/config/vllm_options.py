"""vLLM's keywords that Outrider lacks or spells otherwise. Each is translated, asks for nothing, or is refused."""

from collections.abc import Callable, Mapping
from typing import Any

from runtime.checks import shown
from runtime.model.sampling.params import MAX_LOGPROBS

Keywords = dict[str, Any]


def _anything(value: Any, keywords: Keywords) -> bool:
    return True


def _one_of(*harmless: Any) -> Callable[[Any, Keywords], bool]:
    return lambda value, keywords: value in harmless


def _is_own_launcher(value: Any, keywords: Keywords) -> bool:
    """With `external_launcher`, every shard's process runs the whole script. Here only the first does."""
    is_whole = all(keywords.get(f"{kind}_parallel_size") in (None, 1) for kind in ("tensor", "pipeline"))
    return value in ("mp", "uni") or (value == "external_launcher" and is_whole)


# Whether a value asks for nothing but what is done anyway.
_HARMLESS: dict[str, Callable[[Any, Keywords], bool]] = {
    "trust_remote_code": _anything,  # a model that needs its own code is refused as unsupported
    "disable_log_stats": _anything,
    "use_tqdm_on_load": _anything,
    "enable_sleep_mode": _anything,
    "disable_custom_all_reduce": _anything,
    "swap_space": _anything,  # which vLLM no longer uses either
    "max_lora_rank": _anything,  # which says nothing without enable_lora
    "language_model_only": _anything,
    "tokenizer_mode": _one_of("auto", "hf"),
    "model_impl": _one_of("auto", "vllm"),
    "runner": _one_of("auto", "generate"),
    "task": _one_of("auto", "generate"),
    "generation_config": _one_of("auto"),
    "logprobs_mode": _one_of("raw_logprobs"),
    "enable_chunked_prefill": _one_of(True),
    "enable_lora": _one_of(False),
    "enable_expert_parallel": _one_of(False),
    "skip_tokenizer_init": _one_of(False),
    "cpu_offload_gb": _one_of(0),
    "worker_extension_cls": _one_of(""),
    "download_dir": _one_of(),
    "compilation_config": _one_of({}),
    "hf_overrides": _one_of({}),
    "override_generation_config": _one_of({}),
    "mm_processor_kwargs": _one_of({}),
    "limit_mm_per_prompt": lambda value, _: isinstance(value, Mapping) and not any(value.values()),
    "max_logprobs": lambda value, _: isinstance(value, int) and 0 <= value <= MAX_LOGPROBS,
    "tokenizer_revision": lambda value, keywords: value == keywords.get("revision") and not keywords.get("tokenizer"),
    "distributed_executor_backend": _is_own_launcher,
}
_INSTEAD = {
    "enable_lora": "give lora, which merges one adapter",
    "worker_extension_cls": "update_weights needs none",
    "download_dir": "set HF_HUB_CACHE",
    "logprobs_mode": "logprobs are the model's raw ones",
}
_OWN_HEADS = ("mtp", "qwen3_5_mtp", "qwen3_next_mtp")


def _speculation(config: Any) -> Keywords:
    """The engine options for a `speculative_config`. Lookup chooses its own lengths of match."""
    if not isinstance(config, Mapping):
        raise ValueError(f"speculative_config must be a mapping, not {shown(config)}")
    given = {
        name: value for name, value in config.items() if value is not None and not name.startswith("prompt_lookup")
    }
    method = given.pop("method", None)
    model = given.pop("model", None)
    if method in ("ngram", *_OWN_HEADS):
        model = "ngram" if method == "ngram" else "mtp"
    elif method not in (None, "draft_model", "eagle3"):
        raise ValueError(f"speculative_config's method must be draft_model, ngram, eagle3 or mtp, not {shown(method)}")
    if model is None:
        raise ValueError("speculative_config needs a model, or the method ngram or mtp")
    options = {"draft_model": model, "num_speculative_tokens": given.pop("num_speculative_tokens", "auto")}
    for name, value in given.items():
        if (name, value) != ("draft_tensor_parallel_size", 1):
            raise ValueError(f"speculative_config's {name} is not supported")
    return options


def own_keywords(keywords: Keywords) -> Keywords:
    own = {}
    for name, value in keywords.items():
        if name not in _HARMLESS:
            own[name] = value
        elif value is not None and not _HARMLESS[name](value, keywords):
            advice = f"; {_INSTEAD[name]}" if name in _INSTEAD else ""
            raise ValueError(f"vLLM's {name}={shown(value)} is not supported{advice}")
    if (config := own.pop("speculative_config", None)) is None:
        return own
    if own.get("draft_model") or own.get("num_speculative_tokens"):
        raise ValueError("give either speculative_config, or draft_model and num_speculative_tokens")
    return own | _speculation(config)
