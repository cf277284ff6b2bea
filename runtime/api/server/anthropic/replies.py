"""The reply to a call to `/v1/messages`."""

import json

from runtime.api.server.blocks import Block, BlockReply
from runtime.api.server.failures import Failure
from runtime.api.text.json_values import Json
from runtime.errors import ContextLengthError

# Each kind of block has a type of delta, and a field that holds the delta's text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
NO_THREADS = "thread_unsupported_request"  # On this code, the SDK's tool runner sends the whole history instead.
_SIGNATURE = "unsigned"  # Clients send thinking back only if it has a signature. This server checks none.


def _content_block(block: Block) -> Json:
    if block.kind == "call":
        arguments = json.loads(block.text or "{}")
        return {"type": "tool_use", "id": block.call_id, "name": block.function_name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": "" if block.is_open else _SIGNATURE}
    return {"type": "text", "text": block.text}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


class MessagesReply(BlockReply):
    @staticmethod
    def error_body(failure: Failure) -> Json:
        kind = _ERROR_TYPES.get(failure.status, "api_error" if failure.status >= 500 else "invalid_request_error")
        # Clients that see Anthropic's words for this error shorten the history and try again.
        opening = "prompt is too long: " if failure.code == ContextLengthError.code else ""
        error: Json = {"type": kind, "message": opening + failure.message}
        if failure.code == NO_THREADS:
            error["details"] = {"error_code": NO_THREADS}
        return {"type": "error", "error": error}

    def _body(self) -> Json:
        return {
            "id": f"msg_{self._identifier}",
            "type": "message",
            "role": "assistant",
            **self._model_fields,
            "content": [_content_block(block) for block in self._blocks],
            **self._ending(),
            "usage": self._usage(),
        }

    def _ending(self) -> Json:
        reason = self._reason_for_ending()
        return {"stop_reason": reason, "stop_sequence": self._stop_reason if reason == "stop_sequence" else None}

    def _reason_for_ending(self) -> int | str | None:
        if self._finish_reason == "length":
            reached_its_limit = self._new_tokens >= self._call.sampling["max_tokens"]
            return "max_tokens" if reached_its_limit else "model_context_window_exceeded"
        if self._finish_reason != "stop":  # None of Anthropic's reasons is true of a deadline, so it keeps its name.
            return self._stop_reason
        if any(block.kind == "call" for block in self._blocks):
            return "tool_use"
        return "stop_sequence" if isinstance(self._stop_reason, str) else "end_turn"

    def _usage(self) -> Json:
        """In this API `input_tokens` leaves out the tokens that came from the cache."""
        return {
            "input_tokens": self._prompt_tokens - self._cached_tokens,
            "cache_read_input_tokens": self._cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._new_tokens,
        }

    def _opening_events(self) -> list[Json]:
        return [{"type": "message_start", "message": self._body()}]

    def _start_events(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _content_block(block)}]

    def _delta_event(self, block: Block, text: str) -> Json:
        kind, field = _DELTAS[block.kind]
        return _delta(block, {"type": kind, field: text})

    def _stop_events(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind == "reasoning":
            return [_delta(block, {"type": "signature_delta", "signature": _SIGNATURE}), stop]
        return [stop]

    def closing_events(self) -> list[Json]:
        return [{"type": "message_delta", "delta": self._ending(), "usage": self._usage()}, {"type": "message_stop"}]
