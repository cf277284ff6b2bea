"""Keeps many clients on the chat, Responses and Messages APIs, checks every answer, and follows the server's memory.

An answer is right if its text, calls and usage are those of `LLM.generate`. Half of the calls stream, half have a cache
salt of their own, a quarter must call a tool, and one stream in ten is dropped after its first event.
"""

import argparse
import asyncio
import json
import random
import string
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import aiohttp
import psutil
import tokenizers
import transformers

from bench.common import SMOL, Row, is_bundled, model_options, parse, parser_for, report
from bench.serving import server_for
from runtime import LLM

_TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
_SCHEMA = {"type": "object", "properties": {"digit": {"enum": list(range(10))}}, "required": ["digit"]}
_FUNCTION = {"name": "pick", "parameters": _SCHEMA}
_ONE_CALL = {"tool_choice": "required", "parallel_tool_calls": False}
_CHAT_TOOL = {"tools": [{"type": "function", "function": _FUNCTION}], **_ONE_CALL}
_MEMORY_SAMPLES = 10


class Answer(NamedTuple):
    text: str
    arguments: list[Row]  # of each call
    prompt_tokens: int
    new_tokens: int


class Question(NamedTuple):
    messages: list[Row]
    sampling: Row
    needs_a_call: bool


def read_chat(replies: list[Row]) -> Answer:
    messages = [choice.get("message") or choice["delta"] for reply in replies for choice in reply["choices"]]
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    text = "".join(message["content"] or "" for message in messages)
    arguments = [json.loads(call["function"]["arguments"]) for call in calls]
    usage = replies[-1]["usage"]
    return Answer(text, arguments, usage["prompt_tokens"], usage["completion_tokens"])


def read_response(replies: list[Row]) -> Answer:
    response = replies[-1].get("response", replies[-1])
    texts = [item["content"][0]["text"] for item in response["output"] if item["type"] == "message"]
    if "response" in replies[-1]:
        texts = [event["delta"] for event in replies if event["type"] == "response.output_text.delta"]
    arguments = [json.loads(item["arguments"]) for item in response["output"] if item["type"] == "function_call"]
    return Answer("".join(texts), arguments, response["usage"]["input_tokens"], response["usage"]["output_tokens"])


def read_message(replies: list[Row]) -> Answer:
    blocks = replies[0].get("content") or [event["delta"] for event in replies if "delta" in event]
    text = "".join(block.get("text", "") for block in blocks)
    arguments = [block["input"] for block in blocks if "input" in block]
    arguments += [json.loads(block["partial_json"]) for block in blocks if "partial_json" in block]
    usage = [reply["usage"] for reply in replies if "usage" in reply][-1]
    return Answer(text, arguments, usage["input_tokens"] + usage["cache_read_input_tokens"], usage["output_tokens"])


class Api(NamedTuple):
    url: str
    history_field: str
    tool_fields: Row
    stream_fields: Row
    read: Callable[[list[Row]], Answer]  # from a whole reply, or from a stream's events


_RESPONSES_TOOL = {"tools": [{"type": "function", **_FUNCTION}], **_ONE_CALL}
_MESSAGES_TOOL = {
    "tools": [{"name": "pick", "input_schema": _SCHEMA}],
    "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
}
APIS = [
    Api("/v1/chat/completions", "messages", _CHAT_TOOL, {"stream_options": {"include_usage": True}}, read_chat),
    Api("/v1/responses", "input", _RESPONSES_TOOL, {}, read_response),
    Api("/v1/messages", "messages", _MESSAGES_TOOL, {}, read_message),
]


def write_byte_tokenizer(folder: str) -> None:
    """A tokenizer for a bundled shape, which has none. Its end token replaces the byte 255, which UTF-8 never uses."""
    symbols = sorted(set(tokenizers.pre_tokenizers.ByteLevel.alphabet()) - {"\xff"})
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", chat_template=_TEMPLATE
    )
    tokenizer.save_pretrained(folder)


def question_for(seed: int) -> Question:
    draw = random.Random(seed)
    words = "".join(draw.choices(string.ascii_lowercase + " ", k=draw.randint(10, 200)))
    needs_a_call = seed % 4 == 0
    sampling = {"seed": seed, "temperature": 1, "max_tokens": 128 if needs_a_call else draw.randint(8, 48)}
    return Question([{"role": "user", "content": words}], sampling, needs_a_call)


def expected_answers(options: Row, questions: list[Question]) -> list[Answer]:
    prompts = [
        {"messages": each.messages, "separate_reasoning": True} | (_CHAT_TOOL if each.needs_a_call else {})
        for each in questions
    ]
    answers = []
    with LLM(**options) as llm:
        params = [llm.default_sampling_params.overridden(**each.sampling) for each in questions]
        for result in llm.generate(prompts, params):
            (output,) = result.outputs
            arguments = [json.loads(call["function"]["arguments"]) for call in output.tool_calls or ()]
            answers.append(Answer(output.text, arguments, len(result.prompt_token_ids), len(output.token_ids)))
    return answers


async def ask(session: aiohttp.ClientSession, api: Api, question: Question, right: Answer, draw: random.Random) -> str:
    """Makes one call, and returns its outcome."""
    streams = draw.random() < 0.5
    body: Row = {api.history_field: question.messages, **question.sampling}
    body |= api.tool_fields if question.needs_a_call else {}
    body |= {"stream": True, **api.stream_fields} if streams else {}
    body |= {"cache_salt": uuid.uuid4().hex} if draw.random() < 0.5 else {}
    async with session.post(api.url, json=body) as response:
        if response.status != 200:
            return "failed"
        if streams and draw.random() < 0.1:
            response.close()
            return "dropped"
        lines = (await response.read()).split(b"\n")
    events = [line.removeprefix(b"data: ") for line in lines if line.startswith(b"data: {")]
    replies = [json.loads(each) for each in (events if streams else lines)]
    if any(reply.get("error") for reply in replies):
        return "failed"
    return "right" if api.read(replies) == right else "wrong"


async def soak(
    address: str, server: psutil.Process, cases: list[tuple[Question, Answer]], args: argparse.Namespace
) -> dict[str, list[Row]]:
    outcomes = {api.url: Counter(right=0, wrong=0, failed=0, dropped=0) for api in APIS}
    started = time.monotonic()

    async def client(number: int) -> None:
        api = APIS[number % len(APIS)]
        draw = random.Random(number)
        while time.monotonic() - started < args.seconds:
            outcome = await ask(session, api, *draw.choice(cases), draw)
            outcomes[api.url][outcome] += 1

    memory = []
    async with aiohttp.ClientSession(address, connector=aiohttp.TCPConnector(limit=0)) as session:
        clients = asyncio.gather(*map(client, range(args.clients)))
        for _ in range(_MEMORY_SAMPLES):
            await asyncio.sleep(args.seconds / _MEMORY_SAMPLES)
            progress = {"seconds": time.monotonic() - started, "calls": sum(map(Counter.total, outcomes.values()))}
            memory.append(progress | {"resident MiB": server.memory_info().rss >> 20, "open files": server.num_fds()})
        await clients
    return {"Calls": [{"API": url, **counts} for url, counts in outcomes.items()], "The server's memory": memory}


def arguments() -> argparse.Namespace:
    parser = parser_for(__doc__)
    parser.add_argument("--model", default=SMOL.format("135M"), help="a checkpoint, or a bundled shape")
    parser.add_argument("--clients", type=int, default=300)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--questions", type=int, default=400, help="the clients draw from this many")
    parser.add_argument("--kv-cache-tokens", type=int, default=32768, help="few, so that the cache is soon full")
    return parse(parser, model="tiny", clients=6, seconds=1, questions=8)


def main() -> None:
    args = arguments()
    options = model_options(args.model) | {"device": args.device, "kv_cache_tokens": args.kv_cache_tokens}
    options["dtype"] = "float32"  # Every device then gives the same tokens in any batch.
    questions = list(map(question_for, range(args.questions)))
    with tempfile.TemporaryDirectory() as folder:
        if is_bundled(args.model):
            write_byte_tokenizer(folder)
            options["tokenizer"] = folder
        cases = list(zip(questions, expected_answers(options, questions), strict=True))
        with server_for(options) as (address, pid):
            tables = asyncio.run(soak(address, psutil.Process(pid), cases, args))
    report(args, tables)
    if any(row["wrong"] or row["failed"] for row in tables["Calls"]):
        sys.exit("error: some calls failed or had wrong answers")


if __name__ == "__main__":
    main()
