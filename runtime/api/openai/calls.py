"""What a call's body asks for. A parameter that would have to be ignored is an error."""

from dataclasses import dataclass, fields
from typing import Any

from runtime.engine.params import CHAT_FIELDS, MAX_LOGPROBS, SamplingParams, check_flag, check_integer, shown

CHAT_URL, COMPLETION_URL = "/v1/chat/completions", "/v1/completions"
MAX_PROMPTS = 2048
# Other names for `structured_outputs`: OpenAI's, and those of earlier vLLMs.
STRUCTURE_NAMES = ("response_format", "guided_json", "guided_regex", "guided_choice", "guided_grammar")
_SAMPLING = {option.name for option in fields(SamplingParams)} - {"logprobs"}
# These do not change the reply.
_LABELS = {"model", "user", "metadata", "request_id", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"}
# Parameters that cannot be honoured, each with the values that ask for nothing. An empty value never asks.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "include_reasoning": (True,),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "parallel_tool_calls": (True, False),
    "priority": (0,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "service_tier": ("auto", "default"),
    "spaces_between_special_tokens": (True,),
    "store": (False,),
    "tool_choice": ("none", "auto"),
    "top_logprobs": (0,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
}
_EMPTY: tuple[Any, ...] = ("", [], {})

Body = dict[str, Any]


@dataclass
class Call:
    chat: bool
    model: str | None
    prompts: list[dict[str, Any]]
    sampling: dict[str, Any]
    echo: bool = False
    shows_prompt_logprobs: int | None = None  # in vLLM's form, with this many alternatives
    stream: bool = False
    final_usage: bool = False  # in a stream's last chunk
    continuous_usage: bool = False  # and in every other


def structure_of(name: str, value: Any) -> dict[str, Any]:
    """The sampling fields that one of STRUCTURE_NAMES stands for."""
    match name, value:
        case "response_format", {"type": "text"}:
            return {}
        case "response_format", {"type": "json_object"}:
            structure: dict[str, Any] = {"json_object": True}
        case "response_format", {"type": "json_schema", "json_schema": {"schema": dict() as schema}}:
            structure = {"json": schema}
        case "response_format", _:
            kinds = "text, json_object, or json_schema with a schema"
            raise ValueError(f"response_format must have the type {kinds}, not {shown(value)}")
        case _:
            structure = {name.removeprefix("guided_"): value}
    return {"structured_outputs": structure}


def fields_of(body: Any) -> Body:
    """Those that are set. Whoever reads one takes it out, and `refuse_the_rest` follows."""
    if not isinstance(body, dict):
        raise ValueError(f"the body must be a JSON object, not {shown(body)}")
    if not isinstance(body.get("model") or "", str):
        raise ValueError(f"model must be a name, not {shown(body['model'])}")
    return {name: value for name, value in body.items() if value is not None}


def refuse_the_rest(left: Body) -> None:
    for name in left.keys() - _LABELS:
        if left[name] not in (*_NEUTRAL.get(name, ()), *_EMPTY):
            raise ValueError(f"the parameter {shown(name)} is not supported")


def conversation_of(left: Body) -> dict[str, Any]:
    if "messages" not in left:
        raise ValueError("messages is missing")
    return {name: left.pop(name) for name in ("messages", *CHAT_FIELDS) if name in left}


def parse_call(url: Any, body: Any, separate_reasoning: bool = True) -> Call:
    """`separate_reasoning` is for a plain chat that does not say."""
    if f"/v1{url}" in (CHAT_URL, COMPLETION_URL):  # as Azure writes it
        url = f"/v1{url}"
    if url not in (CHAT_URL, COMPLETION_URL):
        raise ValueError(f"url must be {CHAT_URL} or {COMPLETION_URL}, not {shown(url)}")
    left = fields_of(body)
    call = Call(url == CHAT_URL, left.get("model"), [], _sampling(left))
    if "prompt_logprobs" in call.sampling:
        call.shows_prompt_logprobs = check_integer("prompt_logprobs", call.sampling["prompt_logprobs"], 0, MAX_LOGPROBS)
    if call.chat:
        separates = separate_reasoning or left.get("tools") or call.sampling.get("structured_outputs")
        call.prompts = [({"separate_reasoning": True} if separates else {}) | conversation_of(left)]
        _read_chat_logprobs(call, left)
    else:
        _read_completion(call, left)
    if (cache_salt := left.pop("cache_salt", None)) is not None:
        call.prompts = [prompt | {"cache_salt": cache_salt} for prompt in call.prompts]
    _read_streaming(call, left)
    if left.get("add_special_tokens") is (not call.chat):  # a chat template writes its own
        del left["add_special_tokens"]
    refuse_the_rest(left)
    return call


def _sampling(left: Body) -> dict[str, Any]:
    sampling = {name: left.pop(name) for name in _SAMPLING & left.keys()}
    if sampling.get("stop") == "":
        del sampling["stop"]
    for name in [name for name in STRUCTURE_NAMES if name in left]:
        structure = structure_of(name, left.pop(name))
        if structure and sampling.get("structured_outputs"):
            raise ValueError(f"{name} and another constraint are both given; give only one")
        sampling |= structure
    if "best_of" in left and left["best_of"] == sampling.get("n"):
        del left["best_of"]
    if "max_completion_tokens" in left:
        limit = left.pop("max_completion_tokens")
        if sampling.setdefault("max_tokens", limit) != limit:
            raise ValueError("max_tokens and max_completion_tokens differ; give only one")
    return sampling


def _read_chat_logprobs(call: Call, left: Body) -> None:
    if check_flag("logprobs", left.pop("logprobs", False)):
        call.sampling["logprobs"] = check_integer("top_logprobs", left.pop("top_logprobs", 0), 0)
    elif left.pop("top_logprobs", 0):
        raise ValueError("top_logprobs needs logprobs to be true")


def _read_completion(call: Call, left: Body) -> None:
    call.prompts, call.echo = _completion_prompts(left.pop("prompt", None)), check_flag("echo", left.pop("echo", False))
    if (top := left.pop("logprobs", False)) is not False:
        call.sampling["logprobs"] = check_integer("logprobs", top, 0, MAX_LOGPROBS)
        if call.echo:
            call.sampling["prompt_logprobs"] = max(top, call.shows_prompt_logprobs or 0)


def _read_streaming(call: Call, left: Body) -> None:
    call.stream, options = check_flag("stream", left.pop("stream", False)), left.pop("stream_options", {})
    known = "include_usage", "continuous_usage_stats"
    if not isinstance(options, dict) or any(value for name, value in options.items() if name not in known):
        raise ValueError(f"stream_options can only set {' and '.join(known)}, not {shown(options)}")
    call.final_usage, call.continuous_usage = (check_flag(name, options.get(name) or False) for name in known)
    if (call.final_usage or call.continuous_usage) and not call.stream:
        raise ValueError("stream_options needs stream to be true")


def _completion_prompts(prompt: Any) -> list[dict[str, Any]]:
    if prompt is None:
        raise ValueError("prompt is missing")
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    if several and len(prompt) > MAX_PROMPTS:
        raise ValueError(f"prompt has {len(prompt)} entries; the limit is {MAX_PROMPTS}")
    return [
        {"prompt_token_ids" if isinstance(each, list) else "prompt": each} for each in (prompt if several else [prompt])
    ]
