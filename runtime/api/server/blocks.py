"""A reply as a series of blocks of reasoning, text and tool calls, which is its form in Responses and in Messages."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any, Literal

from runtime.api.outputs import CompletionOutput, RequestOutput
from runtime.api.server.reply import Reply
from runtime.api.text.json_values import Json

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    call_id: str = ""
    function_name: str = ""
    pieces: list[str] = field(default_factory=list)
    is_open: bool = True

    @property
    def text(self) -> str:
        """The block's text so far. A call's text is its arguments, as JSON."""
        return "".join(self.pieces)


class BlockReply(Reply):
    """Divides the one sample of a call into blocks. A subclass writes the events of a block, and the whole body."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._blocks: list[Block] = []
        self._prompt_tokens = 0
        self._cached_tokens = 0
        self._new_tokens = 0
        self._finish_reason: str | None = None
        self._stop_reason: int | str | None = None

    @abstractmethod
    def _body(self) -> Json:
        """The reply as it stands."""

    @abstractmethod
    def _opening_events(self) -> list[Json]:
        """The events that precede the first block."""

    @abstractmethod
    def _start_events(self, block: Block) -> list[Json]:
        """The events that open a block, which is still empty."""

    @abstractmethod
    def _delta_event(self, block: Block, text: str) -> Json:
        """The event that adds text to a block."""

    @abstractmethod
    def _stop_events(self, block: Block) -> list[Json]:
        """The events that close a block."""

    def whole(self, results: list[RequestOutput], with_cached: bool) -> Json:
        (result,) = results
        self.events(0, result)  # A whole result is a stream of one update.
        if not with_cached:
            self._cached_tokens = 0
        return self._body()

    def events(self, position: int, update: RequestOutput) -> list[Json]:
        (output,) = update.outputs
        is_first = not self._prompt_tokens
        self._prompt_tokens = len(update.prompt_token_ids)
        self._cached_tokens = update.num_cached_tokens
        events = self._opening_events() if is_first else []
        self._new_tokens += len(output.token_ids)
        events += self._add_output(output)
        if update.finished:
            events += self._finish(output)
        return events

    def _add_output(self, output: CompletionOutput) -> list[Json]:
        events = self._add_prose("reasoning", output.reasoning) + self._add_prose("text", output.text)
        for call in output.tool_calls or ():  # A call arrives whole.
            events += self._open("call", call["id"], call["function"]["name"])
            events += self._write(call["function"]["arguments"])
            events += self._close()
        return events

    def _add_prose(self, kind: Kind, text: str | None) -> list[Json]:
        if not text:
            return []
        continues_a_block = self._blocks and self._blocks[-1].kind == kind
        events = [] if continues_a_block else self._open(kind)
        return events + self._write(text)

    def _finish(self, output: CompletionOutput) -> list[Json]:
        events = [] if self._blocks else self._open("text")  # Clients expect a reply to have a block.
        self._finish_reason = output.finish_reason
        self._stop_reason = output.stop_reason
        return events + self._close()

    def _open(self, kind: Kind, call_id: str = "", function_name: str = "") -> list[Json]:
        events = self._close()
        self._blocks.append(Block(kind, len(self._blocks), call_id, function_name))
        return events + self._start_events(self._blocks[-1])

    def _write(self, text: str) -> list[Json]:
        self._blocks[-1].pieces.append(text)
        return [self._delta_event(self._blocks[-1], text)]

    def _close(self) -> list[Json]:
        if not (self._blocks and self._blocks[-1].is_open):
            return []
        self._blocks[-1].is_open = False
        return self._stop_events(self._blocks[-1])
