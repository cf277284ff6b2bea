"""Parses a call's body. Each step pops its fields from `unread`, and a field that would be ignored is an error."""

import json
import secrets
from dataclasses import dataclass, field, fields
from typing import Any

from runtime.api.text.media import refuse_media
from runtime.checks import check_flag, check_integer, shown
from runtime.model.sampling.params import CHAT_FIELDS, MAX_LOGPROBS, SCHEDULING_FIELDS, SamplingParams

_MAX_PROMPTS = 2048
# These are other names for `structured_outputs`: OpenAI's, and those of earlier vLLMs.
STRUCTURE_NAMES = ("response_format", "guided_json", "guided_regex", "guided_choice", "guided_grammar")
_SAMPLING = {option.name for option in fields(SamplingParams)} - {"logprobs"}
_SCHEMA_FIELDS = ("schema", "name", "description", "strict")
# These label a call, or say how to serve it faster. They do not change the reply.
_LABELS = {
    "model", "user", "metadata", "request_id", "safety_identifier", "prediction", "prompt_cache_key",
    "prompt_cache_retention",
}  # fmt: skip
# OpenAI lets any call state these preferences, with these values. They have no effect here.
_HINTS: dict[str, tuple[Any, ...]] = {
    "service_tier": ("auto", "default", "flex", "scale", "priority", "fast"),
    "store": (True, False),
    "verbosity": ("low", "medium", "high"),
}
# These parameters cannot be honoured, so only their default values, listed here, and empty values are taken.
_DEFAULTS_ONLY: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "include_reasoning": (True,),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "parallel_tool_calls": (True, False),
    "return_tokens_as_token_ids": (False,),
    "spaces_between_special_tokens": (True,),
    "tool_choice": ("none", "auto"),
    "top_logprobs": (0,),
    "use_beam_search": (False,),
}
_EMPTY: tuple[Any, ...] = ("", [], {})

Body = dict[str, Any]


@dataclass
class Call:
    """What a call asks for. Every API's body is parsed into this."""

    chat: bool
    model: str | None
    prompts: list[dict[str, Any]]
    sampling: dict[str, Any]
    echo: bool = False
    shows_prompt_logprobs: int | None = None  # the number of alternatives, if vLLM's form is asked for
    shows_service_tier: bool = False
    shows_token_ids: bool = False
    stream: bool = False
    final_usage: bool = False  # whether a stream's last chunk has the usage
    continuous_usage: bool = False  # whether every other chunk has the usage too
    obfuscates: bool = False  # whether chunks are padded, so that their size does not tell a token's length
    repeated: Body = field(default_factory=dict)  # the settings that a reply of the Responses API repeats


def structure_of(name: str, value: Any) -> dict[str, Any]:
    """The sampling fields that one of STRUCTURE_NAMES stands for."""
    structure = _response_format(value) if name == "response_format" else {name.removeprefix("guided_"): value}
    return {"structured_outputs": structure} if structure else {}


def _response_format(value: Any) -> dict[str, Any]:
    """The structured outputs that a `response_format` means. Its schema is in `json_schema`, or beside its type."""
    if not isinstance(value, dict) or value.get("type") not in ("text", "json_object", "json_schema"):
        raise ValueError(f"response_format must have the type text, json_object or json_schema, not {shown(value)}")
    outer = set_fields("response_format", value, ("type", "json_schema", *_SCHEMA_FIELDS))
    inner = set_fields("response_format.json_schema", outer.get("json_schema", {}), _SCHEMA_FIELDS)
    schemas = [each["schema"] for each in (outer, inner) if "schema" in each]
    if len(schemas) == 2 and schemas[0] != schemas[1]:
        raise ValueError("response_format has two schemas; give only one")
    if value["type"] != "text":
        return {"json": schemas[0]} if schemas else {"json_object": True}
    if schemas:
        raise ValueError("response_format has a schema, so its type must be json_schema, not text")
    return {}


def set_fields(name: str, value: Any, known: tuple[str, ...]) -> Body:
    """The fields of an object that are not null. One that is not `known` is an error."""
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be an object, not {shown(value)}")
    given = {key: item for key, item in value.items() if item is not None}
    if unknown := [key for key in given if key not in known]:
        raise ValueError(f"{name} has no field {shown(unknown[0])}; it takes {', '.join(known)}")
    return given


def fields_of(body: Any) -> Body:
    """The fields of a body that are not null. The caller pops each that it reads, and then calls `refuse_the_rest`."""
    if not isinstance(body, dict):
        raise ValueError(f"the body must be a JSON object, not {shown(body)}")
    if not isinstance(body.get("model") or "", str):
        raise ValueError(f"model must be a name, not {shown(body['model'])}")
    return {name: value for name, value in body.items() if value is not None}


def refuse_the_rest(unread: Body) -> None:
    """Refuses any field that nothing has read, unless ignoring it leaves the reply as the caller expects."""
    refuse_media(unread, "the call")
    for name in unread.keys() - _LABELS:
        value = unread[name]
        is_empty = value in _EMPTY and name != "web_search_options"  # {} asks for a search with default options.
        if is_empty or value in _DEFAULTS_ONLY.get(name, ()):
            continue
        if name not in _HINTS:
            raise ValueError(f"the parameter {shown(name)} is not supported")
        if value not in _HINTS[name]:
            raise ValueError(f"{name} must be one of {', '.join(map(json.dumps, _HINTS[name]))}, not {shown(value)}")


def conversation_of(unread: Body) -> dict[str, Any]:
    """Pops the fields that make up a chat's prompt."""
    if "messages" not in unread:
        raise ValueError("messages is missing")
    return {name: unread.pop(name) for name in ("messages", *CHAT_FIELDS, "reasoning_effort") if name in unread}


def parse_chat(body: Any, separate_reasoning: bool = True) -> Call:
    """`separate_reasoning` is the default for a chat with no tools or constraint."""
    unread = fields_of(body)
    call = Call(chat=True, model=unread.get("model"), prompts=[], sampling=_sampling(unread))
    separates = separate_reasoning or unread.get("tools") or call.sampling.get("structured_outputs")
    defaults = {"separate_reasoning": True} if separates else {}
    call.prompts = [defaults | conversation_of(unread)]
    _read_chat_logprobs(call, unread)
    _read_shared_fields(call, unread)
    return call


def parse_completion(body: Any) -> Call:
    unread = fields_of(body)
    prompts = _completion_prompts(unread.pop("prompt", None))
    call = Call(chat=False, model=unread.get("model"), prompts=prompts, sampling=_sampling(unread))
    call.echo = check_flag("echo", unread.pop("echo", False))
    _read_completion_logprobs(call, unread)
    _read_shared_fields(call, unread)
    return call


def _read_shared_fields(call: Call, unread: Body) -> None:
    """Reads the fields that chats and completions both have, and refuses any that are left."""
    call.shows_service_tier = "service_tier" in unread
    call.shows_token_ids = check_flag("return_token_ids", unread.pop("return_token_ids", False))
    scheduling = {name: unread.pop(name) for name in SCHEDULING_FIELDS if name in unread}
    call.prompts = [prompt | scheduling for prompt in call.prompts]
    _read_caching(call, unread)
    _read_streaming(call, unread)
    adds_special_tokens = not call.chat  # A chat template writes its own. A call may only ask for what happens anyway.
    if unread.get("add_special_tokens") is adds_special_tokens:
        del unread["add_special_tokens"]
    refuse_the_rest(unread)


def _sampling(unread: Body) -> dict[str, Any]:
    """Pops the sampling fields, and returns them under the names that `SamplingParams` has."""
    sampling = {name: unread.pop(name) for name in _SAMPLING & unread.keys()}
    if sampling.get("stop") == "":
        del sampling["stop"]
    for name in [name for name in STRUCTURE_NAMES if name in unread]:
        structure = structure_of(name, unread.pop(name))
        if structure and sampling.get("structured_outputs"):
            raise ValueError(f"{name} and another constraint are both given; give only one")
        sampling |= structure
    if "best_of" in unread and unread["best_of"] == sampling.get("n"):
        del unread["best_of"]
    if "max_completion_tokens" in unread:
        limit = unread.pop("max_completion_tokens")
        if sampling.setdefault("max_tokens", limit) != limit:
            raise ValueError("max_tokens and max_completion_tokens differ; give only one")
    return sampling


def _read_prompt_logprobs(call: Call) -> None:
    if "prompt_logprobs" in call.sampling:
        call.shows_prompt_logprobs = check_integer("prompt_logprobs", call.sampling["prompt_logprobs"], 0, MAX_LOGPROBS)


def _read_chat_logprobs(call: Call, unread: Body) -> None:
    _read_prompt_logprobs(call)
    if check_flag("logprobs", unread.pop("logprobs", False)):
        call.sampling["logprobs"] = check_integer("top_logprobs", unread.pop("top_logprobs", 0), 0)
    elif unread.pop("top_logprobs", 0):
        raise ValueError("top_logprobs needs logprobs to be true")


def _read_completion_logprobs(call: Call, unread: Body) -> None:
    _read_prompt_logprobs(call)
    if (top := unread.pop("logprobs", False)) is not False:
        call.sampling["logprobs"] = check_integer("logprobs", top, 0, MAX_LOGPROBS)
        if call.echo:
            call.sampling["prompt_logprobs"] = max(top, call.shows_prompt_logprobs or 0)


def _read_caching(call: Call, unread: Body) -> None:
    options = set_fields("prompt_cache_options", unread.pop("prompt_cache_options", {}), ("mode", "ttl"))
    mode = options.get("mode", "implicit")
    if mode not in ("implicit", "explicit"):
        raise ValueError(f"prompt_cache_options.mode must be implicit or explicit, not {shown(mode)}")
    cache_salt = unread.pop("cache_salt", None)
    if mode == "explicit" and not _has_cache_breakpoint(call.prompts[0].get("messages")):
        cache_salt = secrets.token_hex()  # The call asks for no caching, so it shares a salt with no other.
    if cache_salt is not None:
        call.prompts = [prompt | {"cache_salt": cache_salt} for prompt in call.prompts]


def _has_cache_breakpoint(value: Any) -> bool:
    """Whether a list of messages, a message or a part of its content marks the end of a prefix to cache."""
    if isinstance(value, list):
        return any(map(_has_cache_breakpoint, value))
    if isinstance(value, dict):
        return bool(value.get("prompt_cache_breakpoint")) or _has_cache_breakpoint(value.get("content"))
    return False


def _read_streaming(call: Call, unread: Body) -> None:
    call.stream = check_flag("stream", unread.pop("stream", False))
    options = unread.pop("stream_options", {})
    known = "include_usage", "continuous_usage_stats", "include_obfuscation"
    if not isinstance(options, dict) or any(value for name, value in options.items() if name not in known):
        raise ValueError(f"stream_options can only set {', '.join(known)}, not {shown(options)}")
    asked = [check_flag(name, options.get(name) or False) for name in known]
    call.final_usage, call.continuous_usage, call.obfuscates = asked
    if any(asked) and not call.stream:
        raise ValueError("stream_options needs stream to be true")


def _completion_prompts(prompt: Any) -> list[dict[str, Any]]:
    if prompt is None:
        raise ValueError("prompt is missing")
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    if several and len(prompt) > _MAX_PROMPTS:
        raise ValueError(f"prompt has {len(prompt)} entries; the limit is {_MAX_PROMPTS}")
    prompts = prompt if several else [prompt]
    return [{"prompt_token_ids": each} if isinstance(each, list) else {"prompt": each} for each in prompts]
