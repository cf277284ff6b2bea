"""Tokens/s of one workload through LLM.generate, AsyncLLM, the C interface and HTTP. The last three stream.

Each has a process of its own. Runs alternate, and medians are shown.
"""

import argparse
import asyncio
import ctypes
import json
import multiprocessing
import operator
import re
import statistics
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from typing import Any

import aiohttp

from bench import c_interface
from bench.common import SMOL, Row, exactly, model_options, parse, parser_for, random_prompts, report
from runtime import LLM, AsyncLLM

Run = Callable[[list[Row], int], int]  # from prompts and the tokens wanted of each, to the tokens received


def sampling_fields(new_tokens: int) -> Row:
    return {"temperature": 0, "max_tokens": new_tokens, "ignore_eos": True}


@contextmanager
def blocking(options: Row) -> Iterator[Run]:
    with LLM(**options) as llm:
        yield lambda prompts, new: sum(len(each.outputs[0].token_ids) for each in llm.generate(prompts, exactly(new)))


@contextmanager
def asynchronous(options: Row) -> Iterator[Run]:
    async def stream(prompt: Row, new: int) -> int:
        return sum([len(update.outputs[0].token_ids) async for update in llm.stream(prompt, exactly(new))])

    async def run(prompts: list[Row], new: int) -> int:
        return sum(await asyncio.gather(*(stream(prompt, new) for prompt in prompts)))

    llm = AsyncLLM(**options)
    with asyncio.Runner() as runner:
        yield lambda prompts, new: runner.run(run(prompts, new))
        runner.run(llm.close())


@contextmanager
def through_c(options: Row) -> Iterator[Run]:
    library = c_interface.load()
    engine = ctypes.c_void_p()
    count = ctypes.c_size_t()
    events = (c_interface.Event * 256)(c_interface.Event(ctypes.sizeof(c_interface.Event)))

    def check(status: int) -> None:
        if status:
            raise RuntimeError(library.outrider_last_error().decode())

    def run(prompts: list[Row], new: int) -> int:
        for number, prompt in enumerate(prompts, 1):
            row = json.dumps(prompt | sampling_fields(new)).encode()
            request = c_interface.Request(ctypes.sizeof(c_interface.Request), number, row)
            check(library.outrider_submit(engine, ctypes.byref(request)))
        tokens = finished = 0
        while finished < len(prompts):
            check(library.outrider_next_events(engine, 0, -1, events, len(events), count))
            for event in events[: count.value]:
                tokens = tokens + event.token_count
                finished = finished + event.last
        return tokens

    check(library.outrider_create(json.dumps(options).encode(), ctypes.byref(engine)))
    yield run
    check(library.outrider_destroy(engine))


@contextmanager
def server_for(options: Row) -> Iterator[tuple[str, int]]:
    """Its address and its process id."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command = [sys.executable, "-m", "runtime.serve", "--port=0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while not (ready := re.search(r"serving .* at (http\S+)", log)):
                if not (server.stderr and (line := server.stderr.readline())):
                    raise RuntimeError(f"the server did not start: {log}")
                log += line
            # The server logs each failed call, and would block if its pipe were left to fill.
            threading.Thread(target=deque, args=(server.stderr, 0), daemon=True).start()
            yield ready[1], server.pid
        finally:
            server.terminate()
            server.wait()


@contextmanager
def over_http(options: Row) -> Iterator[Run]:
    async def stream(session: aiohttp.ClientSession, prompt: Row, new: int) -> int:
        body = {"prompt": prompt["prompt_token_ids"], "stream": True, "stream_options": {"include_usage": True}}
        async with session.post("/v1/completions", json=body | sampling_fields(new)) as response:
            *_, usage, _ = (await response.read()).strip().split(b"\n\n")
        return json.loads(usage.removeprefix(b"data: "))["usage"]["completion_tokens"]

    async def run(prompts: list[Row], new: int) -> int:
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(address, connector=connector, raise_for_status=True) as session:
            return sum(await asyncio.gather(*(stream(session, prompt, new) for prompt in prompts)))

    with server_for(options) as (address, _):
        yield lambda prompts, new: asyncio.run(run(prompts, new))


MODES = {"LLM.generate": blocking, "AsyncLLM": asynchronous, "C interface": through_c, "HTTP": over_http}


def time_workloads(mode: str, options: Row, parent: Connection) -> None:
    """In a mode's process: answers each workload with its tokens/s, until the parent hangs up."""
    with MODES[mode](options) as run:
        while True:
            try:
                prompts, new = parent.recv()
            except EOFError:
                return
            started = time.perf_counter()
            tokens = run(prompts, new)
            if tokens != len(prompts) * new:
                raise RuntimeError(f"{mode} gave {tokens} tokens of {len(prompts) * new}")
            parent.send(tokens / (time.perf_counter() - started))


@contextmanager
def process_for(mode: str, options: Row) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=time_workloads, args=(mode, options, theirs))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        ours.close()
        process.join()


def arguments() -> argparse.Namespace:
    parser = parser_for(__doc__)
    parser.add_argument("--model", default=SMOL.format("135M"), help="a checkpoint, or a bundled shape")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--requests", type=int, default=16, help="all at once")
    parser.add_argument("--prompt-tokens", type=int, default=8)
    parser.add_argument("--new-tokens", type=int, default=24)
    parser.add_argument("--repeats", type=int, default=15)
    return parse(parser, model="tiny", requests=4, prompt_tokens=8, new_tokens=8, repeats=1)


def main() -> None:
    args = arguments()
    options: dict[str, Any] = model_options(args.model) | {"dtype": args.dtype, "device": args.device}
    options["kv_cache_tokens"] = args.requests * (args.prompt_tokens + args.new_tokens + 16)  # four share the device
    rates: dict[str, list[float]] = {mode: [] for mode in MODES}
    with ExitStack() as stack:
        processes = {mode: stack.enter_context(process_for(mode, options)) for mode in MODES}
        for repeat in range(1 + args.repeats):  # the first warms up
            prompts = random_prompts(args.requests, args.prompt_tokens, seed=repeat)  # new to the prefix cache
            for mode, process in processes.items():
                process.send((prompts, args.new_tokens))
                rates[mode].append(process.recv())
    # Each ratio is of neighbouring runs, so that a slow spell of the machine falls on both.
    rows = [
        {
            "interface": mode,
            "tokens/s": statistics.median(runs[1:]),
            "× LLM.generate": statistics.median(map(operator.truediv, runs[1:], rates["LLM.generate"][1:])),
        }
        for mode, runs in rates.items()
    ]
    report(args, {f"{args.model}, {args.requests} requests of {args.prompt_tokens} + {args.new_tokens} tokens": rows})


if __name__ == "__main__":
    main()
