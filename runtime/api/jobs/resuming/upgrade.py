"""Brings the description in an older job file up to date, so that the job goes on with the meaning that it began with.

The lists here say what each version did. They must not follow later changes.
"""

import json
from dataclasses import asdict
from typing import Any

from runtime.api.jobs.columns import Columns
from runtime.model.sampling.params import SamplingParams

_PROMPTS = ("prompt", "messages", "prompt_token_ids")
_SETTINGS_OF_VERSION_1 = (
    *_PROMPTS, "chat_template_kwargs", "n", "temperature", "top_p", "top_k", "min_p", "seed", "max_tokens",
    "min_tokens", "stop", "stop_token_ids", "ignore_eos", "presence_penalty", "frequency_penalty", "repetition_penalty",
    "logprobs", "prompt_logprobs", "skip_special_tokens", "include_stop_str_in_output",
    # Version 1 failed a row that had a constraint or tools. Such a row can now run.
    "response_format", "structured_outputs", "tools", "tool_choice", "parallel_tool_calls",
)  # fmt: skip
_SETTINGS_OF_VERSION_2 = (
    *_SETTINGS_OF_VERSION_1, "detokenize", "logit_bias", "allowed_token_ids", "bad_words", "continue_final_message",
    "add_generation_prompt", "separate_reasoning", "max_completion_tokens", "max_new_tokens", "max_output_tokens",
    "n_predict", "guided_json", "guided_regex", "guided_choice", "guided_grammar", "do_sample", "function_call",
    "structural_tag", "logits_processors", "bad_words_ids", "top_logprobs", "best_of", "use_beam_search", "num_beams",
    "num_return_sequences", "truncate_prompt_tokens", "min_new_tokens", "typical_p", "length_penalty",
    "no_repeat_ngram_size", "repeat_penalty", "stop_sequences", "stop_strings", "sampling_params", "extra_body",
    "guided_*",
)  # fmt: skip
# A job file that lacks one of these options was written before the option existed.
_DEFAULTS_OF_LATER_OPTIONS = {
    "quantization": None,
    "kv_cache_dtype": "auto",
    "prompt_template": None,
    "id_column": None,
    "logprobs_mode": "raw_logprobs",
}
_DEFAULT_PARAMS = json.loads(json.dumps(asdict(SamplingParams())))
# A job that recorded one of these values took no other from its checkpoint, although today's version might find one.
_BUILT_IN_DEFAULTS = {
    "temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "min_tokens": 0, "presence_penalty": 0,
    "frequency_penalty": 0, "repetition_penalty": 1, "max_tokens": 256, "stop": [], "logit_bias": None,
    "skip_special_tokens": True,
}  # fmt: skip
_DIGEST_OF_NOTHING = "e3b0c44298fc1c14"


def upgraded(job: dict[str, Any], version: int) -> dict[str, Any]:
    """The description as today's version has it. What cannot be inferred stays out, and so is not compared."""
    job = _DEFAULT_PARAMS | _DEFAULTS_OF_LATER_OPTIONS | job
    if version > 2:
        return job
    if version == 1:
        job = {"max_tokens of OpenAI chat rows": job["max_tokens"]} | job
    columns = Columns(job["prompt_template"])
    data = [] if columns.template is None else [*columns.in_template, *_PROMPTS]
    settings = _SETTINGS_OF_VERSION_1 if version == 1 else _SETTINGS_OF_VERSION_2
    rules = {
        "settings": [name for name in settings if name not in data],
        "data": data,
        "tsv_quotes": True,
        "keeps_artefacts": True,
        "null_as_text": "",
        "special_tokens_in_cells": True,
        "writes_parsed": False,
        "ignores_settings_beside_body": version == 1,
        "separate_reasoning": job.get("separate_reasoning of OpenAI chat rows", False),
    }
    unused_defaults = [name for name, default in _BUILT_IN_DEFAULTS.items() if job[name] == default]
    turned_off = dict.fromkeys(("own_adapter", "avoids_overflow", "refuses_unread_tensors", "tekken_pattern"), False)
    checkpoint_rules = turned_off | {"unused_defaults": unused_defaults}
    # A chat template or a tokenizer that was not found then may be found now. No finished row can depend on it.
    job = {name: value for name, value in job.items() if value != _DIGEST_OF_NOTHING}
    return job | {"output format": "jsonl", "row rules": rules, "checkpoint rules": checkpoint_rules}
