"""What one input record asks for. Any record gives a row, with an error if need be."""

import hashlib
import json
from dataclasses import dataclass, field, fields
from typing import Any

from runtime.api import openai
from runtime.api.jobs.reading import MAX_LINE_CHARACTERS, Record
from runtime.api.nesting import TOO_DEEP, nests_too_deeply
from runtime.engine.params import PROMPT_FIELDS, SamplingParams, shown

SAMPLING_FIELDS = tuple(option.name for option in fields(SamplingParams))
_OTHER_NAMES = {"max_completion_tokens": "max_tokens", "max_new_tokens": "max_tokens"}
# Settings of OpenAI's, vLLM's and transformers' that cannot be honoured. As metadata they would be silently ignored.
_UNSUPPORTED = {
    *openai.RESERVED, "tool_choice", "function_call", "logit_bias", "top_logprobs", "best_of", "reasoning_effort",
    "guided_json", "guided_choice", "guided_regex", "guided_grammar", "guided_decoding", "structural_tag",
    "allowed_token_ids", "bad_words", "bad_words_ids", "truncate_prompt_tokens", "use_beam_search", "chat_template",
    "sampling_params", "generation_config", "extra_body", "do_sample", "num_beams", "num_return_sequences",
    "min_new_tokens", "typical_p", "length_penalty", "no_repeat_ngram_size", "stop_sequences", "stop_strings",
}  # fmt: skip
_NEUTRAL = {
    "best_of": 1, "num_beams": 1, "num_return_sequences": 1, "typical_p": 1, "length_penalty": 1, "do_sample": True,
    "top_logprobs": 0, "min_new_tokens": 0, "no_repeat_ngram_size": 0, "use_beam_search": False, "tool_choice": "none",
}  # fmt: skip
_NOT_METADATA = {*SAMPLING_FIELDS, *PROMPT_FIELDS, *_OTHER_NAMES, *_UNSUPPORTED, "id"}


@dataclass
class Row:
    line: int
    id: str | int | float
    error: str | None = None
    refusal: str | None = None  # why it cannot start. An earlier release may have finished it all the same
    digest: str = ""  # of its content, however it was spaced or ordered
    prompt: dict[str, Any] = field(default_factory=dict)
    sampling: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    openai_format: bool = False
    call: openai.Call | None = None

    @property
    def key(self) -> str:
        """7 and "7" are one id."""
        return str(self.id)

    def fail(self, cause: object) -> "Row":
        self.error = f"line {self.line}: {cause}"
        return self


def _whole_numbers(value: Any) -> Any:
    """Data frames write 16 as 16.0 in a column that has gaps."""
    if isinstance(value, list):
        return [_whole_numbers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def parse_record(record: Record, chat: bool = False, template_kwargs: dict[str, Any] | None = None) -> Row:
    row = Row(record.line, record.number)
    try:
        _fill(row, record)
    except RecursionError:
        return row.fail(TOO_DEEP)
    except ValueError as error:
        return row.fail(error)
    if (
        chat
        and not row.openai_format
        and isinstance(text := row.prompt.get("prompt"), str)
        and text
        and "messages" not in row.prompt
    ):
        row.prompt["messages"] = [{"role": "user", "content": row.prompt.pop("prompt")}]
    if template_kwargs and isinstance(own := row.prompt.get("chat_template_kwargs", {}), dict):
        row.prompt["chat_template_kwargs"] = template_kwargs | own
    return row


def _decode(record: Record) -> dict[str, Any]:
    if record.text is None:
        raise ValueError(f"the line is longer than the limit of {MAX_LINE_CHARACTERS:,} characters")
    try:
        data = {"prompt": record.text} if record.plain_text else json.loads(record.text)
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}") from None
    if not isinstance(data, dict):
        raise ValueError(f"a row must be a JSON object, not {shown(data)}")
    return data


def _fill(row: Row, record: Record) -> None:
    data = _decode(record)
    row.openai_format = "custom_id" in data and ("body" in data or "url" in data)
    too_deep = nests_too_deeply(data)
    if not (row.openai_format or too_deep):
        row.metadata = {key: value for key, value in data.items() if key not in _NOT_METADATA}
    name = "custom_id" if row.openai_format else "id"
    if (given := _whole_numbers(data.get(name))) is not None:
        if type(given) not in (str, int, float) or given != given or given in (float("inf"), float("-inf")):
            raise ValueError(f"{name} must be a string or a number, not {shown(given)}")
        row.id = given.encode(errors="replace").decode() if isinstance(given, str) else given
    try:
        content = json.dumps(data, sort_keys=True, ensure_ascii=False, allow_nan=False).encode()
    except UnicodeEncodeError:
        raise ValueError("the line is not valid UTF-8") from None
    except ValueError:
        bad = next(key for key, value in data.items() if not is_writable({key: value}))
        raise ValueError(f"{shown(bad)} holds NaN, an infinity or bad UTF-8") from None
    row.digest = hashlib.blake2b(content, digest_size=8).hexdigest()
    if too_deep:
        row.refusal = TOO_DEEP
    elif row.openai_format:
        if (data.get("method") or "POST") != "POST":
            raise ValueError(f"method must be POST, not {shown(data['method'])}")
        row.call = call = openai.parse_call(data.get("url"), data.get("body"))
        if call.stream or len(call.prompts) != 1:
            raise ValueError("a batch row takes one prompt, and cannot stream")
        row.prompt, row.sampling = call.prompts[0], call.sampling
    else:
        _take_settings(row, {key: _whole_numbers(data[key]) for key in data if key in _NOT_METADATA})


def _take_settings(row: Row, settings: dict[str, Any]) -> None:
    for key, value in settings.items():
        if value is None or key == "id":
            continue
        if key in PROMPT_FIELDS:
            row.prompt[key] = value
        elif key in _UNSUPPORTED:
            if value not in ([], {}, "", _NEUTRAL.get(key)):
                row.refusal = f"{key} is not supported"
        elif row.sampling.setdefault(_OTHER_NAMES.get(key, key), value) != value:
            row.refusal = f"max_tokens is given under two names ({', '.join(_OTHER_NAMES)}), with different values"


def is_writable(value: Any) -> bool:
    """Whether it can be written as JSON in UTF-8."""
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        return False
    return True
