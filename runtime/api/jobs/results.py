"""The output rows of a finished or failed input row."""

import hashlib
import json
from contextlib import suppress
from typing import Any

from runtime.api.jobs.input.records import is_writable
from runtime.api.jobs.rows import Row
from runtime.api.outputs import Logprob, RequestOutput
from runtime.api.request import Request
from runtime.api.server.openai.logprobs import likeliest
from runtime.api.text.json_values import nests_too_deeply
from runtime.model.sampling.params import SamplingParams, StructuredOutputsParams


def _scored(token: int, entries: dict[int, Logprob], top: int) -> dict[str, Any]:
    """One position's logprobs: those of its token, and of the `top` likeliest tokens."""

    def entry(each: int) -> dict[str, Any]:
        return {"token_id": each, "token": entries[each].decoded_token, "logprob": entries[each].logprob}

    return {**entry(token), "rank": entries[token].rank, "top_logprobs": list(map(entry, likeliest(entries, top)))}


def _batch_envelope(row: Row) -> tuple[str, dict[str, Any]]:
    """The row's request id in OpenAI's batch format, and an output row that has no response or error yet."""
    identifier = hashlib.blake2b(row.key.encode(), digest_size=12).hexdigest()
    return identifier, {"id": f"batch_req_{identifier}", "custom_id": row.id, "response": None, "error": None}


def result_rows(row: Row, request: Request, result: RequestOutput, model: str) -> list[dict[str, Any]]:
    """The output rows of a finished request: one for each sample, or one in all in OpenAI's batch format."""
    if row.call:
        identifier, envelope = _batch_envelope(row)
        reply = row.api.reply(row.call, identifier, model, request.tokenizer, result.emulated)
        body = reply.whole([result], with_cached=False)
        return [envelope | {"response": {"status_code": 200, "request_id": identifier, "body": body}}]
    top, prompt_top = request.params.logprobs, request.params.prompt_logprobs
    shared: dict[str, Any] = {"prompt_tokens": len(result.prompt_token_ids)}
    if result.emulated:
        shared["emulated"] = True
    if result.prompt_logprobs is not None:
        scored = zip(result.prompt_token_ids, result.prompt_logprobs, strict=True)
        shared["prompt_logprobs"] = [entries and _scored(token, entries, prompt_top or 0) for token, entries in scored]
    rows = []
    for output in result.outputs:
        own: dict[str, Any] = {
            "id": row.id,
            "index": output.index,
            "text": output.text,
            "token_ids": output.token_ids,
            "finish_reason": output.finish_reason,
        }
        if output.reasoning:
            own["reasoning"] = output.reasoning
        if output.tool_calls:
            own["tool_calls"] = output.tool_calls
        if output.finish_reason == "abort" and output.stop_reason:
            own["stop_reason"] = output.stop_reason
        own |= shared
        if output.logprobs is not None:
            own["logprobs"] = [_scored(*pair, top or 0) for pair in zip(output.token_ids, output.logprobs, strict=True)]
        if row.metadata:
            own["metadata"] = row.metadata
        rows.append(own)
    return rows


def add_parsed(rows: list[dict[str, Any]], params: SamplingParams, result: RequestOutput) -> None:
    """Adds `parsed` to the row of each sample that was constrained to JSON, and that ended by itself with an answer."""
    structure = params.structured_outputs
    if not (isinstance(structure, StructuredOutputsParams) and (structure.json or structure.json_object)):
        return
    for row, output in zip(rows, result.outputs, strict=True):
        if output.finish_reason == "stop" and output.stop_reason is None and not output.tool_calls:
            with suppress(ValueError, RecursionError):  # Python refuses thousands of digits, or of brackets.
                value = json.loads(output.text)
                if is_writable(value) and not nests_too_deeply(value):
                    row["parsed"] = value


def is_cut_off(result: RequestOutput) -> bool:
    """Whether a limit ended a sample. A request that only scores its prompt has nothing to cut."""
    return any(output.finish_reason == "length" and output.token_ids for output in result.outputs)


def error_row(row: Row, message: str | None) -> dict[str, Any]:
    if row.openai_format:
        _, envelope = _batch_envelope(row)
        return envelope | {"error": {"code": row.error_code, "message": message}}
    metadata = {key: value for key, value in row.metadata.items() if is_writable({key: value})}
    return {"id": row.id, "error": message} | ({"metadata": metadata} if metadata else {})


def id_and_sample(stored: dict[str, Any]) -> tuple[str, int | None]:
    """An output row's id, and its sample's index, which is None for an error row."""
    key = str(stored["custom_id"] if "custom_id" in stored else stored["id"])
    return key, None if stored.get("error") else int(stored.get("index", 0))
