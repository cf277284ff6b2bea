"""Turns a checkpoint's generation settings into defaults of `SamplingParams`."""

from pathlib import Path
from typing import Any

from runtime.errors import warn_once
from runtime.stored import check_types, read_json

_SAME_NAMES = (
    "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty",
    "skip_special_tokens",
)  # fmt: skip
# The field of SamplingParams for each of transformers' settings, and for those that vLLM also reads from this file.
_FIELDS = {name: name for name in _SAME_NAMES} | {"min_new_tokens": "min_tokens", "stop_strings": "stop"}
# The settings that the sampler has no counterpart of, each with the value that turns it off.
_UNSUPPORTED = {
    "num_beams": 1, "no_repeat_ngram_size": 0, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": 1,
    "penalty_alpha": 0, "guidance_scale": 1, "min_length": 0, "sequence_bias": None, "begin_suppress_tokens": None,
    "forced_bos_token_id": None, "forced_eos_token_id": None, "exponential_decay_length_penalty": None,
}  # fmt: skip
_TYPES = {
    "eos_token_id": int | list[int] | None,
    "min_new_tokens": int | None,
    "max_new_tokens": int | None,
    "suppress_tokens": list[int] | None,
    "bad_words_ids": list[list[int]] | None,
}
_BANNED = -100  # the lowest logit_bias


def generation_settings(folder: Path, config_fields: dict[str, Any]) -> dict[str, Any]:
    """The contents of generation_config.json. As in transformers, config.json stands in if that cannot be read."""
    path = folder / "generation_config.json"
    settings = None
    try:
        settings = read_json(path) if path.exists() else None
    except ValueError as error:
        warn_once(f"{error}; it is left out, as in transformers")
    if settings is None:
        path = folder / "config.json"
        given = {name: value for name, value in config_fields.items() if value is not None}
        settings = (config_fields.get("text_config") or {}) | given
    check_types(settings, _TYPES, path)
    return settings


def sampling_defaults(model: str, settings: dict[str, Any], vocab_size: int) -> dict[str, Any]:
    defaults = {field: settings[name] for name, field in _FIELDS.items() if settings.get(name) is not None}
    if settings.get("do_sample") is False:
        defaults["temperature"] = 0.0
    if most := settings.get("max_new_tokens"):
        defaults["max_tokens"] = most
        if defaults.get("min_tokens", 0) > most:
            defaults["min_tokens"] = most
    bad_words = settings.get("bad_words_ids") or []
    listed = [*(settings.get("suppress_tokens") or []), *(word[0] for word in bad_words if len(word) == 1)]
    if banned := [token for token in listed if 0 <= token < vocab_size]:  # The model cannot write any other.
        defaults["logit_bias"] = dict.fromkeys(map(str, banned), _BANNED)

    unsupported = [name for name, off in _UNSUPPORTED.items() if settings.get(name) and settings[name] != off]
    if any(len(word) > 1 for word in bad_words):
        unsupported.append("bad_words_ids of several tokens")
    if unsupported:
        warn_once(f"the generation settings of {model} have {', '.join(unsupported)}, which the sampler does not apply")
    return defaults
