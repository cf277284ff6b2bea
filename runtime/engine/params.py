"""What a request may ask for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

MAX_SAMPLES = 4096
MAX_LOGPROBS = 256
MAX_STOPS = 256
MAX_STOP_LENGTH = 4096
PROMPT_KINDS = ("prompt", "messages", "prompt_token_ids")
CHAT_FLAGS = ("continue_final_message", "add_generation_prompt")
PROMPT_FIELDS = (*PROMPT_KINDS, "chat_template_kwargs", *CHAT_FLAGS)


def described(default: Any, help: str, **more: Any) -> Any:
    """A dataclass field that is also a command-line flag."""
    return field(default=default, metadata={"help": help, **more})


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


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to sample and when to stop. The meanings are vLLM's."""

    n: int = described(1, "samples for each prompt")
    temperature: float = described(1.0, "0 is greedy")
    top_p: float = described(1.0, "keep the likeliest tokens that reach this probability; 0 is greedy")
    top_k: int = described(0, "keep this many tokens; 0 or -1 keeps all")
    min_p: float = described(0.0, "drop tokens less likely than this share of the likeliest")
    seed: int | None = described(None, "the same tokens in every run, batch and mode (on a GPU, in float32)")
    max_tokens: int | None = described(256, "the most tokens to generate; none is up to the context limit")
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

    def __post_init__(self) -> None:
        def normalise(name: str, check: Any, *limits: float, optional: bool = False) -> None:
            if not (optional and getattr(self, name) is None):
                object.__setattr__(self, name, check(name, getattr(self, name), *limits))

        normalise("n", check_integer, 1, MAX_SAMPLES)
        normalise("temperature", check_number, 0, 1e6)
        normalise("top_p", check_number, 0, 1)
        normalise("top_k", check_integer, -1)
        normalise("min_p", check_number, 0, 1)
        normalise("seed", check_integer, -(2**63), 2**64 - 1, optional=True)
        normalise("max_tokens", check_integer, 1, optional=True)
        normalise("min_tokens", check_integer, 0, self.max_tokens or math.inf)
        normalise("presence_penalty", check_number, -2, 2)
        normalise("frequency_penalty", check_number, -2, 2)
        normalise("repetition_penalty", check_number, 1e-6, 1e6)
        normalise("logprobs", check_integer, 0, MAX_LOGPROBS, optional=True)
        normalise("prompt_logprobs", check_integer, 0, MAX_LOGPROBS, optional=True)
        normalise("stop", _check_stop_strings)
        normalise("stop_token_ids", _check_stop_tokens)
        for name in ("ignore_eos", "skip_special_tokens", "include_stop_str_in_output"):
            normalise(name, check_flag)


def _check_stop_list(name: str, value: Any) -> tuple[Any, ...]:
    if value is not None and not isinstance(value, list | tuple):
        raise ValueError(f"{name} must be a list, not {shown(value)}")
    if value and len(value) > MAX_STOPS:
        raise ValueError(f"{name} has {len(value)} entries; the limit is {MAX_STOPS}")
    return tuple(value or ())


def _check_stop_strings(name: str, value: Any) -> tuple[str, ...]:
    stops = _check_stop_list(name, [value] if isinstance(value, str) else value)
    for stop in stops:
        if not isinstance(stop, str) or not 0 < len(stop) <= MAX_STOP_LENGTH:
            raise ValueError(f"a stop string must be text of 1 to {MAX_STOP_LENGTH} characters, not {shown(stop)}")
    return stops


def _check_stop_tokens(name: str, value: Any) -> tuple[int, ...]:
    return tuple(check_integer(f"each of {name}", token, 0) for token in _check_stop_list(name, value))
