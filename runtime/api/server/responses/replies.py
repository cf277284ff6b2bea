"""The reply to a call to `/v1/responses`, in which each block is an item of the output."""

import itertools
from typing import Any

from runtime.api.server.blocks import Block, BlockReply
from runtime.api.server.failures import Failure
from runtime.api.server.openai.replies import ChoicesReply
from runtime.api.server.reply import padding
from runtime.api.text.json_values import Json
from runtime.api.text.tokenizer import encode_with

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_TEXT_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


def _content_part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


class ResponsesReply(BlockReply):
    error_body = staticmethod(ChoicesReply.error_body)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._sequence_numbers = itertools.count()

    @property
    def _status(self) -> str:
        if self._finish_reason is None:
            return "in_progress"
        return "completed" if self._finish_reason == "stop" else "incomplete"

    def _body(self) -> Json:
        reason = "max_output_tokens" if self._finish_reason == "length" else self._stop_reason
        return {
            "id": f"resp_{self._identifier}",
            "object": "response",
            "created_at": self._created,
            **self._model_fields,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": reason} if self._status == "incomplete" else None,
            "output": [self._item(block) for block in self._blocks],
            "usage": self._usage() if self._finish_reason else None,
            "store": False,
            **self._call.repeated,
        }

    def _usage(self) -> Json:
        return {
            "input_tokens": self._prompt_tokens,
            "input_tokens_details": {"cached_tokens": self._cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self._new_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens()},
            "total_tokens": self._prompt_tokens + self._new_tokens,
        }

    def _reasoning_tokens(self) -> int:
        """The length of the reasoning when it is encoded again, since a reply is divided as text and not as tokens."""
        assert self._tokenizer is not None
        reasoning = "".join(block.text for block in self._blocks if block.kind == "reasoning")
        return min(self._new_tokens, len(encode_with(self._tokenizer.backend, reasoning))) if reasoning else 0

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._identifier}_{block.index}"

    def _item(self, block: Block) -> Json:
        is_cut_off = self._status == "incomplete" and block is self._blocks[-1] and block.kind != "call"
        status = "incomplete" if is_cut_off else "completed"
        item = {"id": self._item_id(block), "status": "in_progress" if block.is_open else status}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.function_name, "arguments": block.text}
            return item | {"type": "function_call", **call}
        content = [_content_part(block)] if block.pieces or not block.is_open else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": name, "sequence_number": next(self._sequence_numbers), **fields}

    def _item_event(self, stage: str, block: Block) -> Json:
        return self._event(f"response.output_item.{stage}", output_index=block.index, item=self._item(block))

    def _content_event(self, name: str, block: Block, /, **fields: Any) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        if block.kind != "call":
            place["content_index"] = 0
        return self._event(f"response.{name}", **place, **fields)

    def _part_events(self, stage: str, block: Block) -> list[Json]:
        if block.kind == "call":  # A call has its arguments in place of content parts.
            return []
        return [self._content_event(f"content_part.{stage}", block, part=_content_part(block))]

    def _text_event(self, stage: str, block: Block, **fields: Any) -> Json:
        if block.kind == "text":
            fields["logprobs"] = []
        return self._content_event(f"{_TEXT_EVENTS[block.kind]}.{stage}", block, **fields)

    def _opening_events(self) -> list[Json]:
        return [self._event(name, response=self._body()) for name in ("response.created", "response.in_progress")]

    def _start_events(self, block: Block) -> list[Json]:
        return [self._item_event("added", block), *self._part_events("added", block)]

    def _delta_event(self, block: Block, text: str) -> Json:
        event = self._text_event("delta", block, delta=text)
        return event | {"obfuscation": padding(event)} if self._call.obfuscates else event

    def _stop_events(self, block: Block) -> list[Json]:
        whole = {"name": block.function_name, "arguments": block.text} if block.kind == "call" else {"text": block.text}
        text_done = self._text_event("done", block, **whole)
        return [text_done, *self._part_events("done", block), self._item_event("done", block)]

    def closing_events(self) -> list[Json]:
        return [self._event(f"response.{self._status}", response=self._body())]

    def failure_events(self, failure: Failure) -> list[Json]:
        """The first event has the error at its top, as specified, and under `error`, which makes the SDK raise."""
        error = self._event("error", code=failure.code, message=failure.message, param=None) | self.error_body(failure)
        cause = {"code": "server_error" if failure.status >= 500 else "invalid_prompt", "message": failure.message}
        return [error, self._event("response.failed", response=self._body() | {"status": "failed", "error": cause})]
