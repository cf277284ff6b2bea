"""What a request may ask for."""

import copy
import difflib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any, Self, cast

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


def described(default: Any, help: str, hashed: bool = True, **more: Any) -> Any:
    """A dataclass field that is also a command-line flag."""
    return field(default=default, hash=hashed, metadata={"help": help, **more})


def shown(value: object) -> str:
    """A user's value, short enough for a one-line message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def check_integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ValueError(f"{name} must be an integer, not {shown(value)}")
    if not low <= int(value) <= high:
        limits = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise ValueError(f"{name} must be {limits}, not {shown(value)}")
    return int(value)


def check_number(name: str, value: Any, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or value < low or not value <= high:
        raise ValueError(f"{name} must be a number between {low:g} and {high:g}, not {shown(value)}")
    return float(value)


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be true or false, not {shown(value)}")
    return value


def as_list(value: Any) -> Any:
    """Of an array or a tensor. Anything else stays as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def check_list(name: str, value: Any, most: int) -> tuple[Any, ...]:
    value = as_list(value)
    if value is not None and not isinstance(value, list | tuple):
        raise ValueError(f"{name} must be a list, not {shown(value)}")
    if value and len(value) > most:
        raise ValueError(f"{name} has {len(value)} entries; the limit is {most}")
    return tuple(value or ())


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
    """A JSON schema, or its text, as compact text. The order of its properties is that of the output."""
    try:
        schema = json.loads(value) if isinstance(value, str) else value
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise ValueError(f"{name} must be a JSON schema, which is an object, not {shown(schema)}")
    return check_constraint_text(name, text)


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """The form that the output must have. Give exactly one."""

    json: str | dict[str, Any] | None = None  # a JSON schema. It is kept as text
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


@dataclass(unsafe_hash=True, kw_only=True)
class SamplingParams:
    """How to sample and when to stop, with vLLM's meanings. What is assigned is checked; a request takes a copy."""

    n: int = described(1, "samples for each prompt")
    temperature: float = described(1.0, "0 is greedy")
    top_p: float = described(1.0, "keep the likeliest tokens that reach this probability; 0 is greedy")
    top_k: int = described(0, "keep this many tokens; 0 or -1 keeps all")
    min_p: float = described(0.0, "drop tokens less likely than this share of the likeliest")
    seed: int | None = described(None, "the same tokens in every run, batch and mode (on a GPU, in float32)")
    max_tokens: int | None = described(
        256, "the most tokens to generate; none is up to the context limit, and 0 only scores the prompt"
    )
    min_tokens: int = described(0, "tokens to generate before anything can stop it")
    stop: str | Sequence[str] | None = described((), "stop at this text; repeatable")
    stop_token_ids: Sequence[int] | None = described((), "stop at this token; repeatable")
    ignore_eos: bool = described(False, "go on past end-of-sequence tokens")
    presence_penalty: float = described(0.0, "subtracted from the logit of each token generated so far")
    frequency_penalty: float = described(0.0, "the same, times the token's count")
    repetition_penalty: float = described(1.0, "divides the logits of tokens in the prompt or the output")
    logprobs: int | None = described(None, "return each token's logprob, and this many alternatives")
    prompt_logprobs: int | None = described(None, "the same for the prompt's tokens")
    skip_special_tokens: bool = described(True, "leave special tokens out of the text")
    include_stop_str_in_output: bool = described(False, "keep the stop string in the text")
    detokenize: bool = described(True, "make text of the tokens")
    logit_bias: Mapping[int, float] | None = described(None, "added to logits, by token id", hashed=False, json=True)
    allowed_token_ids: Sequence[int] | None = described(None, "draw only these tokens; repeatable")
    bad_words: Sequence[str] | None = described((), "never write this word's usual tokens; repeatable")
    structured_outputs: StructuredOutputsParams | Mapping[str, Any] | None = described(  # noqa: RUF009 (a field)
        None, "one of json, json_object, regex, choice and grammar", json=True
    )
    # vLLM's, which are taken where they ask for nothing.
    spaces_between_special_tokens: InitVar[bool] = True  # the tokenizer's own decoding decides, as in vLLM's fast path
    truncate_prompt_tokens: InitVar[None] = None
    logits_processors: InitVar[None] = None

    def __setattr__(self, name: str, value: Any) -> None:
        if "_is_checked" not in vars(self):
            object.__setattr__(self, name, value)
        elif name in self.__dataclass_fields__:
            vars(self).update(vars(replace(self, **{name: value})))
        else:
            hint = "".join(f"; did you mean {each}?" for each in difflib.get_close_matches(name, vars(self), 1))
            raise AttributeError(f"SamplingParams has no field {name!r}{hint}")

    def clone(self) -> Self:
        other = copy.copy(self)
        if self.logit_bias is not None:  # the one field that can change in place
            vars(other)["logit_bias"] = _check_biases("logit_bias", self.logit_bias)
        return other

    def overridden(self, **given: Any) -> Self:
        """These defaults under a request's own settings. A default `min_tokens` gives way to a lower `max_tokens`."""
        if isinstance(most := given.get("max_tokens"), int) and 0 <= most < self.min_tokens:
            given = {"min_tokens": most} | given
        return replace(self, **given)

    def __post_init__(self, _spaces: bool, truncate_prompt_tokens: object, logits_processors: object) -> None:
        if truncate_prompt_tokens is not None or logits_processors:
            raise ValueError(
                f"{'logits_processors' if logits_processors else 'truncate_prompt_tokens'} is not supported"
            )

        def normalise(name: str, check: Any, *limits: float, optional: bool = False) -> None:
            if not (optional and getattr(self, name) is None):
                object.__setattr__(self, name, check(name, getattr(self, name), *limits))

        normalise("n", check_integer, 1, MAX_SAMPLES)
        normalise("temperature", check_number, 0, 1e6)
        normalise("top_p", check_number, 0, 1)
        normalise("top_k", check_integer, -1)
        normalise("min_p", check_number, 0, 1)
        normalise("seed", check_integer, -(2**63), 2**64 - 1, optional=True)
        normalise("max_tokens", check_integer, 0, optional=True)
        normalise("min_tokens", check_integer, 0, math.inf if self.max_tokens is None else self.max_tokens)
        normalise("presence_penalty", check_number, -2, 2)
        normalise("frequency_penalty", check_number, -2, 2)
        normalise("repetition_penalty", check_number, 1e-6, 1e6)
        normalise("logprobs", check_integer, 0, MAX_LOGPROBS, optional=True)
        normalise("prompt_logprobs", check_integer, 0, MAX_LOGPROBS, optional=True)
        normalise("stop", _check_strings)
        normalise("stop_token_ids", _check_tokens, MAX_STOPS)
        normalise("logit_bias", _check_biases, optional=True)
        normalise("allowed_token_ids", _check_allowed_tokens, optional=True)
        normalise("bad_words", _check_strings)
        normalise("structured_outputs", _check_structure, optional=True)
        for name in ("ignore_eos", "skip_special_tokens", "include_stop_str_in_output", "detokenize"):
            normalise(name, check_flag)
        if self.stop and not self.detokenize:
            raise ValueError("stop strings need detokenize to be true")
        vars(self)["_is_checked"] = True


def wanted_structure(params: SamplingParams) -> StructuredOutputsParams | None:
    """`structured_outputs`, with the type that it has once it has been checked."""
    return cast(StructuredOutputsParams | None, params.structured_outputs)


def _check_strings(name: str, value: Any) -> tuple[str, ...]:
    strings = check_list(name, [value] if isinstance(value, str) else value, MAX_STOPS)
    for string in strings:
        if not isinstance(string, str) or not 0 < len(string) <= MAX_STOP_LENGTH:
            kind = "a stop string" if name == "stop" else f"each of {name}"
            raise ValueError(f"{kind} must be text of 1 to {MAX_STOP_LENGTH} characters, not {shown(string)}")
    return strings


def _check_tokens(name: str, value: Any, most: int) -> tuple[int, ...]:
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
    keys = [int(key) if isinstance(key, str) and key.isdecimal() else key for key in value]  # as JSON has them
    biases = (check_number(f"each value of {name}", bias, -100, 100) for bias in value.values())
    return dict(zip(_check_tokens(f"the keys of {name}", keys, MAX_BIASES), biases, strict=True)) or None


def _check_choices(name: str, value: Any) -> tuple[str, ...]:
    choices = check_list(name, value, MAX_CONSTRAINT_LENGTH)
    if not choices or not all(isinstance(choice, str) for choice in choices):
        raise ValueError(f"{name} must be a list of one or more strings, not {shown(value)}")
    check_constraint_text(name, "|".join(choices))
    return choices


def _check_structure(name: str, value: Any) -> StructuredOutputsParams | None:
    if isinstance(value, StructuredOutputsParams):
        return value
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must be a StructuredOutputsParams or a mapping, not {shown(value)}")
    # vLLM's switches, such as disable_fallback, are taken when they are off.
    given = {key: item for key, item in value.items() if item is not None and (item is not False or key == "json")}
    for key in given.keys() - _STRUCTURES:
        raise ValueError(f"{name} has no field {shown(key)}; it takes one of {', '.join(_STRUCTURES)}")
    return StructuredOutputsParams(**given) if given else None
