"""What a request may ask for."""

import copy
import difflib
import json
from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass, fields, replace
from functools import cache, partial
from typing import Any, Self, cast

from runtime.checks import (
    SEED,
    check_fields,
    check_flag,
    check_integer,
    check_list,
    check_number,
    described,
    integer,
    number,
    shown,
)

MAX_SAMPLES = 4096
MAX_LOGPROBS = 256
MAX_STOPS = 256
MAX_STOP_LENGTH = 4096
MAX_BIASES = 1024
MAX_ALLOWED_TOKENS = 2**20
MAX_CONSTRAINT_LENGTH = 2**18  # characters
PROMPT_KINDS = ("prompt", "messages", "prompt_token_ids")
CHAT_FLAGS = ("continue_final_message", "add_generation_prompt")
TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")
CHAT_FIELDS = ("chat_template_kwargs", *CHAT_FLAGS, *TOOL_FIELDS, "separate_reasoning")
PROMPT_FIELDS = (*PROMPT_KINDS, *CHAT_FIELDS, "cache_salt")
SCHEDULING_FIELDS = ("priority", "deadline")  # A prompt may have these too. They change no token.


def check_constraint_text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} must be text, not {shown(value)}")
    if len(value) > MAX_CONSTRAINT_LENGTH:
        raise ValueError(f"{name} has {len(value):,} characters; the limit is {MAX_CONSTRAINT_LENGTH:,}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{name} is not valid Unicode") from None
    return value


def check_schema(name: str, value: Any) -> str:
    """Returns a JSON schema, or its text, as compact text. The order of its properties is kept."""
    try:
        schema = json.loads(value) if isinstance(value, str) else value
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise ValueError(f"{name} must be a JSON schema, which is an object, not {shown(schema)}")
    return check_constraint_text(name, text)


def _check_choices(name: str, value: Any) -> tuple[str, ...]:
    choices = check_list(name, value, MAX_CONSTRAINT_LENGTH)
    if not choices or not all(isinstance(choice, str) for choice in choices):
        raise ValueError(f"{name} must be a list of one or more strings, not {shown(value)}")
    check_constraint_text(name, "|".join(choices))
    return choices


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """The form that the output must have. Give exactly one."""

    json: str | dict[str, Any] | None = None  # a JSON schema, which is kept as text
    json_object: bool | None = None  # any JSON object
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # Lark or GBNF

    def __post_init__(self) -> None:
        if self.json_object is not None and not check_flag("json_object", self.json_object):
            object.__setattr__(self, "json_object", None)
        checks = {"json": check_schema, "json_object": check_flag, "choice": _check_choices}
        given = [name for name in _STRUCTURES if getattr(self, name) is not None]
        if len(given) != 1:
            found = " and ".join(given) or "none"
            raise ValueError(f"structured_outputs needs exactly one of {', '.join(_STRUCTURES)}; found {found}")
        (name,) = given
        object.__setattr__(self, name, checks.get(name, check_constraint_text)(name, getattr(self, name)))


_STRUCTURES = [option.name for option in fields(StructuredOutputsParams)]


def _check_strings(name: str, value: Any) -> tuple[str, ...]:
    strings = check_list(name, [value] if isinstance(value, str) else value, MAX_STOPS)
    for string in strings:
        if not isinstance(string, str) or not 0 < len(string) <= MAX_STOP_LENGTH:
            kind = "a stop string" if name == "stop" else f"each of {name}"
            raise ValueError(f"{kind} must be text of 1 to {MAX_STOP_LENGTH} characters, not {shown(string)}")
    return strings


def _check_tokens(name: str, value: Any, most: int) -> tuple[int, ...]:
    """A list may be very long, so `check_integer` sees only what is not plainly a token id."""
    tokens = check_list(name, value, most)
    return tuple(
        each if type(each) is int and each >= 0 else check_integer(f"each of {name}", each, 0) for each in tokens
    )


def _check_allowed_tokens(name: str, value: Any) -> tuple[int, ...]:
    if not (tokens := _check_tokens(name, value, MAX_ALLOWED_TOKENS)):
        raise ValueError(f"{name} is empty, so no token could be drawn")
    return tokens


def _check_biases(name: str, value: Any) -> dict[int, float] | None:
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must map token ids to numbers, not {shown(value)}")
    keys = [int(key) if isinstance(key, str) and key.isdecimal() else key for key in value]  # JSON's keys are text.
    biases = (check_number(f"each value of {name}", bias, -100, 100) for bias in value.values())
    return dict(zip(_check_tokens(f"the keys of {name}", keys, MAX_BIASES), biases, strict=True)) or None


def _check_structure(name: str, value: Any) -> StructuredOutputsParams | None:
    if isinstance(value, StructuredOutputsParams):
        return value
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must be a StructuredOutputsParams or a mapping, not {shown(value)}")
    # vLLM's switches, such as disable_fallback, are accepted when they are off.
    given = {key: item for key, item in value.items() if item is not None and (item is not False or key == "json")}
    if unknown := [key for key in given if key not in _STRUCTURES]:
        raise ValueError(f"{name} has no field {shown(unknown[0])}; it takes one of {', '.join(_STRUCTURES)}")
    return StructuredOutputsParams(**given) if given else None


@dataclass(unsafe_hash=True, kw_only=True)
class SamplingParams:
    """How to sample and when to stop, with vLLM's meanings. Assignments are checked, and a request takes a copy."""

    n: int = described(1, "samples for each prompt", integer(1, MAX_SAMPLES))
    temperature: float = described(1.0, "0 is greedy", number(0, 1e6))
    top_p: float = described(1.0, "keep the likeliest tokens that reach this probability; 0 is greedy", number(0, 1))
    top_k: int = described(0, "keep this many tokens; 0 or -1 keeps all", integer(-1))
    min_p: float = described(0.0, "drop tokens less likely than this share of the likeliest", number(0, 1))
    seed: int | None = described(None, "the same tokens in every run, batch and mode (see batch_invariant)", SEED)
    max_tokens: int | None = described(
        256, "the most tokens to generate; none is up to the context limit, and 0 only scores the prompt", integer(0)
    )
    min_tokens: int = described(0, "tokens to generate before anything can stop it", integer(0))
    stop: str | Sequence[str] | None = described(
        (), "stop at this text; repeatable", _check_strings, needs_tokenizer="stop strings"
    )
    stop_token_ids: Sequence[int] | None = described(
        (), "stop at this token; repeatable", partial(_check_tokens, most=MAX_STOPS), token_ids=True
    )
    ignore_eos: bool = described(False, "go on past end-of-sequence tokens", check_flag)
    presence_penalty: float = described(0.0, "subtracted from the logit of each token generated so far", number(-2, 2))
    frequency_penalty: float = described(0.0, "the same, times the token's count", number(-2, 2))
    repetition_penalty: float = described(
        1.0, "divides the logits of tokens in the prompt or the output", number(1e-6, 1e6)
    )
    logprobs: int | None = described(
        None, "return each token's logprob, and this many alternatives", integer(0, MAX_LOGPROBS)
    )
    prompt_logprobs: int | None = described(None, "the same for the prompt's tokens", integer(0, MAX_LOGPROBS))
    skip_special_tokens: bool = described(True, "leave special tokens out of the text", check_flag)
    include_stop_str_in_output: bool = described(False, "keep the stop string in the text", check_flag)
    detokenize: bool = described(True, "make text of the tokens", check_flag)
    logit_bias: Mapping[int, float] | None = described(
        None, "added to logits, by token id", _check_biases, hashed=False, json=True, token_ids=True
    )
    allowed_token_ids: Sequence[int] | None = described(
        None, "draw only these tokens; repeatable", _check_allowed_tokens, token_ids=True
    )
    bad_words: Sequence[str] | None = described(
        (), "never write this word's usual tokens; repeatable", _check_strings, needs_tokenizer="bad_words"
    )
    structured_outputs: StructuredOutputsParams | Mapping[str, Any] | None = described(  # noqa: RUF009 (a field)
        None,
        "one of json, json_object, regex, choice and grammar",
        _check_structure,
        json=True,
        needs_tokenizer="structured outputs",
    )
    # This field of vLLM's is accepted and ignored, since the tokenizer's own decoding decides.
    spaces_between_special_tokens: InitVar[bool] = True
    # These fields of vLLM's are accepted only when they are not set.
    truncate_prompt_tokens: InitVar[None] = None
    logits_processors: InitVar[None] = None

    def __setattr__(self, name: str, value: Any) -> None:
        """After `__init__`, an assignment is made on a copy first, so that it is checked with the other fields."""
        if "_is_checked" not in vars(self):
            object.__setattr__(self, name, value)
        elif name in self.__dataclass_fields__:
            vars(self).update(vars(replace(self, **{name: value})))
        else:
            hint = "".join(f"; did you mean {each}?" for each in difflib.get_close_matches(name, vars(self), 1))
            raise AttributeError(f"SamplingParams has no field {name!r}{hint}")

    def clone(self) -> Self:
        other = copy.copy(self)
        if self.logit_bias is not None:  # No other field can be changed in place.
            vars(other)["logit_bias"] = _check_biases("logit_bias", self.logit_bias)
        return other

    def overridden(self, **given: Any) -> Self:
        """A copy with a request's own settings. A default `min_tokens` gives way to a lower `max_tokens`."""
        if isinstance(most := given.get("max_tokens"), int) and 0 <= most < self.min_tokens:
            given = {"min_tokens": most} | given
        return replace(self, **given)

    def __post_init__(self, _spaces: bool, truncate_prompt_tokens: object, logits_processors: object) -> None:
        if logits_processors:
            raise ValueError("logits_processors is not supported")
        if truncate_prompt_tokens is not None:
            raise ValueError("truncate_prompt_tokens is not supported")
        check_fields(self)
        if self.max_tokens is not None:
            check_integer("min_tokens", self.min_tokens, 0, self.max_tokens)
        if self.stop and not self.detokenize:
            raise ValueError("stop strings need detokenize to be true")
        vars(self)["_is_checked"] = True


def wanted_structure(params: SamplingParams) -> StructuredOutputsParams | None:
    """Returns `structured_outputs` with the type that it has once it has been checked."""
    return cast(StructuredOutputsParams | None, params.structured_outputs)


@cache
def _fields_with(key: str) -> dict[str, Any]:
    """The metadata under `key`, by the name of each field of `SamplingParams` that has any."""
    return {each.name: each.metadata[key] for each in fields(SamplingParams) if key in each.metadata}


def check_token_ids(params: SamplingParams, vocab_size: int) -> None:
    for name in _fields_with("token_ids"):
        check_integer(f"each of {name}", max(getattr(params, name) or [0]), 0, vocab_size - 1)
    for name in ("logprobs", "prompt_logprobs"):
        check_integer(name, getattr(params, name) or 0, 0, vocab_size)


def uses_of_tokenizer(params: SamplingParams) -> list[str]:
    """The features in use that need a tokenizer, in words."""
    return [purpose for name, purpose in _fields_with("needs_tokenizer").items() if getattr(params, name)]
