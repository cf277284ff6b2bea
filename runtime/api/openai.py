"""OpenAI's completion and chat formats, for the HTTP server and for batch files."""

import codecs
from collections import defaultdict
from dataclasses import dataclass, fields
from typing import Any

from runtime.api.outputs import CompletionOutput, Logprob, RequestOutput
from runtime.engine.params import CHAT_FLAGS, SamplingParams, check_flag, check_integer, shown

CHAT_URL, COMPLETION_URL = "/v1/chat/completions", "/v1/completions"
RESERVED = ("response_format", "structured_outputs", "tools")
MAX_PROMPTS = 2048
_SAMPLING = {option.name for option in fields(SamplingParams)} - {"logprobs", "prompt_logprobs"}
_LABELS = {"model", "user", "metadata", "safety_identifier", "prompt_cache_key"}  # they do not change the reply
# Parameters that cannot be honoured, but for the value that asks for nothing.
_NEUTRAL: dict[str, Any] = {
    "echo": False,
    "best_of": 1,
    "suffix": "",
    "logit_bias": {},
    "tools": [],
    "tool_choice": "none",
    "store": False,
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "service_tier": "auto",
}


@dataclass
class Call:
    chat: bool
    model: str | None
    prompts: list[dict[str, Any]]
    sampling: dict[str, Any]
    stream: bool
    stream_usage: bool


def parse_call(url: Any, body: Any) -> Call:
    """A parameter that would have to be ignored is an error."""
    if f"/v1{url}" in (CHAT_URL, COMPLETION_URL):  # as Azure writes it
        url = f"/v1{url}"
    if url not in (CHAT_URL, COMPLETION_URL):
        raise ValueError(f"url must be {CHAT_URL} or {COMPLETION_URL}, not {shown(url)}")
    if not isinstance(body, dict):
        raise ValueError(f"the body must be a JSON object, not {shown(body)}")
    chat, left = url == CHAT_URL, {name: value for name, value in body.items() if value is not None}
    sampling = {name: left.pop(name) for name in _SAMPLING & left.keys()}
    if chat:
        if "messages" not in left:
            raise ValueError("messages is missing")
        prompts = [{name: left.pop(name) for name in ("messages", "chat_template_kwargs", *CHAT_FLAGS) if name in left}]
        if "max_completion_tokens" in left:
            limit = left.pop("max_completion_tokens")
            if sampling.setdefault("max_tokens", limit) != limit:
                raise ValueError("max_tokens and max_completion_tokens differ; give only one")
        if check_flag("logprobs", left.pop("logprobs", False)):
            sampling["logprobs"] = check_integer("top_logprobs", left.pop("top_logprobs", 0), 0)
        elif left.pop("top_logprobs", 0):
            raise ValueError("top_logprobs needs logprobs to be true")
    else:
        prompts = _completion_prompts(left.pop("prompt", None))
        if "logprobs" in left:
            sampling["logprobs"] = left.pop("logprobs")
    stream, options = check_flag("stream", left.pop("stream", False)), left.pop("stream_options", {})
    if not isinstance(options, dict) or any(value for name, value in options.items() if name != "include_usage"):
        raise ValueError(f"stream_options can only set include_usage, not {shown(options)}")
    stream_usage = check_flag("include_usage", options.get("include_usage") or False)
    if stream_usage and not stream:
        raise ValueError("stream_options needs stream to be true")
    if not isinstance(left.get("model", ""), str):
        raise ValueError(f"model must be a name, not {shown(left['model'])}")
    for name in left.keys() - _LABELS:
        if name not in _NEUTRAL or left[name] != _NEUTRAL[name]:
            raise ValueError(f"the parameter {shown(name)} is not supported")
    return Call(chat, left.get("model"), prompts, sampling, stream, stream_usage)


def _completion_prompts(prompt: Any) -> list[dict[str, Any]]:
    if prompt is None:
        raise ValueError("prompt is missing")
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    if several and len(prompt) > MAX_PROMPTS:
        raise ValueError(f"prompt has {len(prompt)} entries; the limit is {MAX_PROMPTS}")
    return [
        {"prompt_token_ids" if isinstance(each, list) else "prompt": each} for each in (prompt if several else [prompt])
    ]


def error_body(message: str, kind: str = "invalid_request_error", code: str | None = None) -> dict[str, Any]:
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def usage(prompt_tokens: int, completion_tokens: int, cached_tokens: int | None = None) -> dict[str, Any]:
    counts = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
    return counts if cached_tokens is None else {**counts, "prompt_tokens_details": {"cached_tokens": cached_tokens}}


def _name(token: int, entry: Logprob) -> str:
    """Part of a character has no text, and is named by its bytes, as OpenAI does."""
    if entry.token_bytes is None:
        return f"token_id:{token}"
    try:
        return entry.token_bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.token_bytes)


def _by_name(entries: dict[int, Logprob]) -> dict[str, float]:
    """Of two tokens with the same text, the later is named by its id."""
    named: dict[str, float] = {}
    for token, entry in entries.items():
        name = _name(token, entry)
        named[f"token_id:{token}" if name in named else name] = entry.logprob
    return named


def _chat_entry(token: int, entry: Logprob) -> dict[str, Any]:
    spelled = None if entry.token_bytes is None else list(entry.token_bytes)
    return {"token": _name(token, entry), "logprob": entry.logprob, "bytes": spelled}


class _Offsets:
    """Where each of a choice's tokens begins in their text, in characters."""

    def __init__(self) -> None:
        self._utf8, self._characters = codecs.getincrementaldecoder("utf-8")("replace"), 0

    def advance(self, token: int, entry: Logprob) -> int:
        offset = self._characters
        spelled = _name(token, entry).encode() if entry.token_bytes is None else entry.token_bytes
        self._characters += len(self._utf8.decode(spelled))
        return offset


class Reply:
    """Builds the reply to one call, whole or as a stream of chunks."""

    def __init__(self, call: Call, identifier: str, model: str, created: int, emulated: bool) -> None:
        self._call = call
        kind = ("chat.completion.chunk" if call.stream else "chat.completion") if call.chat else "text_completion"
        self._header = {
            "id": ("chatcmpl-" if call.chat else "cmpl-") + identifier,
            "object": kind,
            "created": created,
            "model": model,
        } | ({"system_fingerprint": "emulated"} if emulated else {})
        self._offsets: dict[int, _Offsets] = defaultdict(_Offsets)
        self._begun: set[int] = set()
        self._ended: set[int] = set()

    def body(self, choices: list[dict[str, Any]], counts: dict[str, Any] | None = None) -> dict[str, Any]:
        return {**self._header, "choices": choices} | ({"usage": counts} if counts or self._call.stream_usage else {})

    def whole(self, results: list[RequestOutput], cached_tokens: int | None = None) -> dict[str, Any]:
        outputs = [output for result in results for output in result.outputs]
        counts = usage(
            sum(len(result.prompt_token_ids) for result in results),
            sum(len(output.token_ids) for output in outputs),
            cached_tokens,
        )
        return self.body([self.choice(index, output) for index, output in enumerate(outputs)], counts)

    def chunks(self, position: int, update: RequestOutput) -> list[dict[str, Any]]:
        """One for each sample that has something new in an update of the prompt at `position`."""
        chunks = []
        for index, output in enumerate(update.outputs, position * len(update.outputs)):
            if index not in self._ended and (output.token_ids or output.text or output.finish_reason):
                if self._call.chat and index not in self._begun:
                    self._begun.add(index)
                    role = {"role": "assistant", "content": ""}
                    chunks.append(self.body([{"index": index, "delta": role, "logprobs": None, "finish_reason": None}]))
                chunks.append(self.body([self.choice(index, output)]))
            if output.finish_reason:
                self._ended.add(index)
        return chunks

    def choice(self, index: int, output: CompletionOutput) -> dict[str, Any]:
        choice = {"index": index, "logprobs": self._logprobs(index, output), "finish_reason": output.finish_reason}
        if not self._call.chat:
            return choice | {"text": output.text}
        if self._call.stream:
            return choice | {"delta": {"content": output.text}}
        return choice | {"message": {"role": "assistant", "content": output.text, "refusal": None}}

    def _logprobs(self, index: int, output: CompletionOutput) -> dict[str, Any] | None:
        if output.logprobs is None:
            return None
        rows, top = list(zip(output.token_ids, output.logprobs, strict=True)), self._call.sampling.get("logprobs", 0)
        if self._call.chat:
            content = []
            for token, entries in rows:
                likeliest = sorted(entries.items(), key=lambda pair: pair[1].rank)[:top]
                content.append(
                    {**_chat_entry(token, entries[token]), "top_logprobs": [_chat_entry(*pair) for pair in likeliest]}
                )
            return {"content": content, "refusal": None}
        return {
            "tokens": [_name(token, entries[token]) for token, entries in rows],
            "token_logprobs": [entries[token].logprob for token, entries in rows],
            "top_logprobs": [_by_name(entries) for _, entries in rows],
            "text_offset": [self._offsets[index].advance(token, entries[token]) for token, entries in rows],
        }
