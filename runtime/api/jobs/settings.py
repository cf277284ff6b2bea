"""The settings that people put in a row for other runtimes. None of them is silently taken for metadata."""

from typing import Any

from runtime.api.openai.calls import STRUCTURE_NAMES, structure_of

_MAX_TOKENS = ("max_completion_tokens", "max_new_tokens", "max_output_tokens", "n_predict")
# Those that cannot be honoured, each with any value that asks for nothing.
_UNSUPPORTED: dict[str, Any] = {
    "function_call": "none", "structural_tag": None, "logits_processors": [], "bad_words_ids": [], "top_logprobs": 0,
    "best_of": 1, "use_beam_search": False, "num_beams": 1, "num_return_sequences": 1, "truncate_prompt_tokens": None,
    "min_new_tokens": 0, "typical_p": 1, "length_penalty": 1, "no_repeat_ngram_size": 0, "repeat_penalty": 1,
    "stop_sequences": [], "stop_strings": [], "sampling_params": {}, "extra_body": {},
}  # fmt: skip
# A data set may as well have a column of such a name. So these stay metadata, with a warning.
MAYBE_SETTINGS = (
    "json_schema", "regex", "grammar", "ebnf", "functions", "echo", "suffix", "max_length", "generation_config",
    "reasoning_effort", "enable_thinking", "chat_template", "add_special_tokens", "eos_token_id",
)  # fmt: skip


def is_foreign_setting(name: str) -> bool:
    return name in _UNSUPPORTED or name in (*_MAX_TOKENS, *STRUCTURE_NAMES, "do_sample") or name.startswith("guided_")


def translate(name: str, value: Any) -> dict[str, Any]:
    """The sampling fields that mean the same."""
    if name in _MAX_TOKENS:
        return {"max_tokens": value}
    if name in STRUCTURE_NAMES:
        return structure_of(name, value)
    if name == "do_sample":
        return {} if value else {"temperature": 0}
    if value == _UNSUPPORTED.get(name):
        return {}
    raise ValueError(f"{name[:60]} is not supported")
