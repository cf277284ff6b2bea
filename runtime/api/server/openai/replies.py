"""The reply to a completion or a chat, whole or as a stream of chunks."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from runtime.api.outputs import CompletionOutput, RequestOutput
from runtime.api.server.failures import Failure
from runtime.api.server.openai import logprobs
from runtime.api.server.reply import Reply, padding
from runtime.api.text.json_values import Json


def _prompt_scores(result: RequestOutput) -> list[logprobs.Scored]:
    return list(zip(result.prompt_token_ids, result.prompt_logprobs or (), strict=False))


@dataclass
class _Choice:
    """What has been sent of one choice."""

    logprobs: logprobs.CompletionLogprobs
    calls: int = 0
    ended: bool = False


class ChoicesReply(Reply):
    end_of_stream = b"data: [DONE]\n\n"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        call = self._call
        self._top = call.sampling.get("logprobs") or 0
        chat_kind = "chat.completion.chunk" if call.stream else "chat.completion"
        self._header = {
            "id": ("chatcmpl-" if call.chat else "cmpl-") + self._identifier,
            "object": chat_kind if call.chat else "text_completion",
            "created": self._created,
            **self._model_fields,
        }
        if call.shows_service_tier:
            self._header["service_tier"] = "default"  # This tier serves every call.
        self._choices: dict[int, _Choice] = {}
        self._held: dict[int, list[RequestOutput]] = defaultdict(list)  # updates that await their prompt's logprobs
        self._prompt_tokens: dict[int, int] = {}  # the length of each prompt, by its position
        self._cached_tokens = 0
        self._new_tokens = 0

    @staticmethod
    def error_body(failure: Failure) -> Json:
        kind = "server_error" if failure.status >= 500 else "invalid_request_error"
        return {"error": {"message": failure.message, "type": kind, "param": None, "code": failure.code}}

    def _count(self, position: int, update: RequestOutput) -> None:
        self._prompt_tokens[position] = len(update.prompt_token_ids)
        self._new_tokens += sum(len(output.token_ids) for output in update.outputs)
        if update.finished:
            self._cached_tokens += update.num_cached_tokens

    def _usage(self, with_cached: bool = True) -> Json:
        prompt = sum(self._prompt_tokens.values())
        new = self._new_tokens
        usage: Json = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        if with_cached:
            usage["prompt_tokens_details"] = {"cached_tokens": self._cached_tokens}
        return usage

    def whole(self, results: list[RequestOutput], with_cached: bool) -> Json:
        pairs = [(result, output) for result in results for output in result.outputs]
        for position, result in enumerate(results):
            self._count(position, result)
        choices = [self._choice(index, result, output) for index, (result, output) in enumerate(pairs)]
        of_chat = self._prompt_fields(results[0]) if self._call.chat else {}
        return {**self._header, "choices": choices, "usage": self._usage(with_cached), **of_chat}

    def events(self, position: int, update: RequestOutput) -> list[Json]:
        """The chunks for an update of the prompt at `position`: one for each sample that has something new."""
        self._held[position].append(update)
        awaits_scores = self._call.sampling.get("prompt_logprobs") is not None and update.prompt_logprobs is None
        if awaits_scores and not update.finished:  # One sample scores the prompt, and another may be ahead of it.
            return []
        updates = [replace(each, prompt_logprobs=update.prompt_logprobs) for each in self._held.pop(position)]
        return [chunk for each in updates for chunk in self._chunks_of(position, each)]

    def _chunks_of(self, position: int, update: RequestOutput) -> list[Json]:
        self._count(position, update)
        chunks = []
        for index, output in enumerate(update.outputs, position * len(update.outputs)):
            sent = self._choices.get(index)
            if (sent and sent.ended) or not (output.token_ids or output.text or output.finish_reason):
                continue
            if self._call.chat and not sent:
                role = {"role": "assistant", "content": ""}
                opening = {"index": index, "delta": role, "logprobs": None, "finish_reason": None}
                chunks.append(self._chunk(opening) | self._prompt_fields(update))
            chunks.append(self._chunk(self._choice(index, update, output)))
        return chunks

    def _chunk(self, choice: Json) -> Json:
        chunk = {**self._header, "choices": [choice]}
        if self._call.obfuscates:
            chunk["obfuscation"] = padding(choice)
        if self._call.continuous_usage:
            return chunk | {"usage": self._usage(with_cached=False)}
        return chunk | ({"usage": None} if self._call.final_usage else {})

    def closing_events(self) -> list[Json]:
        return [{**self._header, "choices": [], "usage": self._usage()}] if self._call.final_usage else []

    def _prompt_fields(self, result: RequestOutput) -> Json:
        """vLLM's fields about a prompt. A chat has them at its top, and a completion in each choice."""
        fields: Json = {}
        if (top := self._call.shows_prompt_logprobs) is not None:
            fields["prompt_logprobs"] = logprobs.prompt_logprobs(_prompt_scores(result), top)
        if self._call.shows_token_ids:
            fields["prompt_token_ids"] = result.prompt_token_ids
        return fields

    def _choice(self, index: int, result: RequestOutput, output: CompletionOutput) -> Json:
        is_first = index not in self._choices
        sent = self._choices.setdefault(index, _Choice(logprobs.CompletionLogprobs(self._top)))
        sent.ended = output.finish_reason is not None
        if self._call.chat:
            fields = self._chat_fields(sent, output)
        else:
            fields = self._completion_fields(sent, result, output, is_first)
        if self._call.shows_token_ids:
            fields["token_ids"] = output.token_ids
        if output.finish_reason == "abort":  # OpenAI has no reason for a deadline, so the choice has vLLM's fields.
            fields["stop_reason"] = output.stop_reason
        made_calls = sent.calls and output.finish_reason == "stop"
        return {"index": index, "finish_reason": "tool_calls" if made_calls else output.finish_reason, **fields}

    def _chat_fields(self, sent: _Choice, output: CompletionOutput) -> Json:
        message: Json = {"content": output.text}
        if output.reasoning and self._call.prompts[0].get("separate_reasoning"):
            message["reasoning"] = output.reasoning
        if calls := output.tool_calls:
            numbered = [{"index": number, **call} for number, call in enumerate(calls, sent.calls)]
            message |= {"content": output.text or None, "tool_calls": numbered if self._call.stream else calls}
            sent.calls += len(calls)
        scores = None
        if output.logprobs is not None:
            scores = logprobs.chat_logprobs(list(zip(output.token_ids, output.logprobs, strict=True)), self._top)
        if self._call.stream:
            return {"logprobs": scores, "delta": message}
        return {"logprobs": scores, "message": {"role": "assistant", **message, "refusal": None}}

    def _completion_fields(
        self, sent: _Choice, result: RequestOutput, output: CompletionOutput, is_first: bool
    ) -> Json:
        echoed = self._echo(sent, result) if is_first and self._call.echo else ""
        for token, entries in zip(output.token_ids, output.logprobs or (), strict=False):
            sent.logprobs.add(token, entries, entries[token].token_bytes)
        choice = {"logprobs": None if output.logprobs is None else sent.logprobs.take(), "text": echoed + output.text}
        return choice | (self._prompt_fields(result) if is_first else {})

    def _echo(self, sent: _Choice, result: RequestOutput) -> str:
        """Returns the prompt's text, and adds its tokens to the choice's logprobs."""
        tokenizer = self._tokenizer
        text = result.prompt
        if text is None:
            text = tokenizer.decode(result.prompt_token_ids) if tokenizer else ""
        for token, entries in _prompt_scores(result):
            sent.logprobs.add(token, entries, tokenizer.bytes_of(token) if tokenizer else None)
        sent.logprobs.end_prompt(text)
        return text
