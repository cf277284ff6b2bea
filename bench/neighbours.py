"""What one request, or one engine, costs the others.

The requests run on a tiny dummy model with a real tokenizer, so that the cost around the model shows.
"""

import argparse
import asyncio
import json
import shutil
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import psutil

from bench.common import SMOL, Row, model_options, parse, parser_for, random_prompts, report
from bench.serving import process_for, server_for
from runtime import LLM, SamplingParams
from runtime.model.loading.describe import load_config
from runtime.model.shapes import BUNDLED_SHAPES

CONTEXT = 32768


def write_model(folder: Path) -> Row:
    real = load_config(SMOL.format("135M"))
    for path in Path(real.folder).glob("tokenizer*"):
        shutil.copy(path, folder)
    config = json.loads((BUNDLED_SHAPES["tiny"] / "config.json").read_text())
    shape = {"vocab_size": real.vocab_size, "max_position_embeddings": CONTEXT, "num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(config | shape))
    return {"model": str(folder), "load_format": "dummy"}


def over_http(options: Row, scale: float) -> list[Row]:
    async def call(session: aiohttp.ClientSession, body: Row, after: float = 0) -> Row:
        await asyncio.sleep(after)
        started = time.perf_counter()
        async with session.post(f"{address}/v1/completions", json={"max_tokens": 1} | body) as response:
            await response.read()
        return {"status": response.status, "seconds": time.perf_counter() - started}

    async def run() -> list[Row]:
        small = {"prompt": "Hello"}
        huge = {"prompt": "Many words. " * int(2.5e6 / 12 * scale)}
        async with aiohttp.ClientSession() as session:
            alone = [await call(session, small) for _ in range(2)][-1]
            before = server.memory_info().rss
            *refusals, beside = await asyncio.gather(
                *(call(session, huge) for _ in range(8)), call(session, small, 0.2)
            )
            grown = {"server's growth, MB": (server.memory_info().rss - before) / 1e6}
            scored = await call(session, small | {"n": 16, "logprobs": 256, "max_tokens": 256})
        return [
            {"call": "small, alone", **alone},
            {"call": "the slowest of eight huge prompts", **max(refusals, key=lambda row: row["seconds"]), **grown},
            {"call": "small, 0.2 s after them", **beside},
            {"call": "n=16, 256 logprobs, 256 tokens", **scored},
        ]

    with server_for(options) as (address, pid):
        server = psutil.Process(pid)
        return asyncio.run(run())


def milliseconds_a_token(llm: LLM, prompt: Row, params: SamplingParams) -> Row:
    """Streamed, over the first and the last tenth of the output."""
    llm.add_request("timed", prompt, params)
    times = [time.perf_counter()]
    while llm.has_unfinished_requests():
        llm.step()
        times.append(time.perf_counter())
    tenth = len(times) // 10
    return {
        "first ms": (times[tenth + 1] - times[1]) / tenth * 1e3,
        "last ms": (times[-1] - times[-1 - tenth]) / tenth * 1e3,
    }


def long_outputs(llm: LLM, scale: float) -> list[Row]:
    def repeating(tokens: int, stop: tuple[str, ...] = ()) -> SamplingParams:
        return SamplingParams(temperature=0, repetition_penalty=1e-6, max_tokens=tokens, ignore_eos=True, stop=stop)

    def a_token_that_repeats(candidates: range) -> tuple[Row, str]:
        prompts = [{"prompt_token_ids": [token]} for token in candidates]
        outputs = (result.outputs[0] for result in llm.generate(prompts, repeating(2)))
        return next(
            (prompt, each.text)
            for prompt, each in zip(prompts, outputs, strict=True)
            if each.token_ids == prompt["prompt_token_ids"] * 2
        )

    word, text = a_token_that_repeats(range(1000, 1016))
    special, _ = a_token_that_repeats(range(16))
    # The worst case: the text always nearly matches every one.
    stops = tuple((text * 4096)[:4092] + f"{index:04}" for index in range(256))
    tokens = int(8000 * scale)
    return [
        {"output": f"{tokens} tokens", **milliseconds_a_token(llm, word, repeating(tokens))},
        {"output": "with 256 stop strings of 4,096", **milliseconds_a_token(llm, word, repeating(tokens, stops))},
        {"output": "of skipped special tokens", **milliseconds_a_token(llm, special, repeating(tokens))},
    ]


def aborts(llm: LLM, count: int) -> Row:
    for index in range(count):
        llm.add_request(str(index), {"prompt_token_ids": [1]})
    started = time.perf_counter()
    for index in reversed(range(count)):
        llm.abort(str(index))
    seconds = time.perf_counter() - started
    llm.step()
    return {"queued requests": count, "seconds to abort them": seconds}


def two_engines(args: argparse.Namespace) -> Row:
    """Each has its own process, and the default threads. Runs alone and together alternate."""
    options = model_options(args.model) | {"device": args.device}
    work, alone, together = (random_prompts(1, 8), args.new_tokens), [], []
    with ExitStack() as stack:
        first, second = (stack.enter_context(process_for("LLM.generate", options)) for _ in range(2))
        for _ in range(1 + args.repeats):  # the first warms up
            for _ in range(2):  # the first lets it find that the cores are free again
                first.send(work)
                rate = first.recv()
            alone.append(rate)
            first.send(work)
            second.send(work)
            together.append(min(first.recv(), second.recv()))
    rate = statistics.median(alone[1:])
    return {"tokens/s alone": rate, "the slower of two, × that": statistics.median(together[1:]) / rate}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--model", default=SMOL.format("135M"), help="of the two engines")
    parser.add_argument("--new-tokens", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=5)
    args = parse(parser, model="tiny", new_tokens=8, repeats=1)
    scale = 0.01 if args.tiny else 1
    with tempfile.TemporaryDirectory() as folder:
        options = write_model(Path(folder)) | {"device": args.device}
        tables = {f"Over HTTP, with a context of {CONTEXT}": over_http(options, scale)}
        with LLM(**options) as llm:
            tables["A token's time"] = long_outputs(llm, scale)
            tables["Aborts"] = [aborts(llm, int(count * scale)) for count in (10_000, 20_000)]
    report(args, tables | {f"Two engines of {args.model}": [two_engines(args)]})


if __name__ == "__main__":
    main()
