"""The names of a row's settings, with those that people write for other runtimes."""

from dataclasses import fields
from typing import Any

from runtime.api.server.openai.calls import STRUCTURE_NAMES, structure_of
from runtime.model.sampling.params import PROMPT_FIELDS, SamplingParams, shown

SAMPLING_FIELDS = tuple(option.name for option in fields(SamplingParams))
SYSTEM_FIELDS = ("system", "system_prompt")
_MAX_TOKENS = ("max_completion_tokens", "max_new_tokens", "max_output_tokens", "n_predict")
# The settings that cannot be honoured, each with its default value, which is accepted.
_UNSUPPORTED: dict[str, Any] = {
    "function_call": "none", "structural_tag": None, "logits_processors": [], "bad_words_ids": [], "top_logprobs": 0,
    "best_of": 1, "use_beam_search": False, "num_beams": 1, "num_return_sequences": 1, "truncate_prompt_tokens": None,
    "min_new_tokens": 0, "typical_p": 1, "length_penalty": 1, "no_repeat_ngram_size": 0, "repeat_penalty": 1,
    "stop_sequences": [], "stop_strings": [], "sampling_params": {}, "extra_body": {}, "lora_request": None,
    "lora_path": None, "multi_modal_data": {}, "prompt_embeds": None,
}  # fmt: skip
TEMPLATE_VARIABLES = ("enable_thinking",)
OWN_SETTINGS = (*PROMPT_FIELDS, *SAMPLING_FIELDS, *SYSTEM_FIELDS, *TEMPLATE_VARIABLES)
SETTINGS = (*OWN_SETTINGS, *_MAX_TOKENS, *STRUCTURE_NAMES, "do_sample", *_UNSUPPORTED)
# vLLM's constraints have names of this form, so an unknown one is refused.
ANY_GUIDED = "guided_*"

# These settings have names that a data set may use for something else.
EVERYDAY_NAMES = ("temperature", "n", "seed", "stop", "system")
# SGLang and llama.cpp call constraints so, and data sets have such columns too. `--setting-columns` turns them on.
OPTIONAL_SETTINGS = {"json_schema": "json", "regex": "regex", "grammar": "grammar", "ebnf": "grammar"}
# Other runtimes have settings of these names, and data sets have such columns too. In a job they are metadata.
UNCLEAR_NAMES = (
    "functions", "echo", "suffix", "max_length", "generation_config", "reasoning_effort", "chat_template",
    "add_special_tokens", "eos_token_id",
)  # fmt: skip


def translate(name: str, value: Any) -> dict[str, Any]:
    """The sampling fields that mean the same as another runtime's setting."""
    if name in _MAX_TOKENS:
        return {"max_tokens": value}
    if name in STRUCTURE_NAMES:
        return structure_of(name, value)
    if name in OPTIONAL_SETTINGS:
        return {"structured_outputs": {OPTIONAL_SETTINGS[name]: value}}
    if name == "do_sample":
        return {} if value else {"temperature": 0}
    if value == _UNSUPPORTED.get(name):
        return {}
    raise ValueError(f"{shown(name)} is not supported")
