"""Speculative decoding by category and batch size, beside plain decoding, llama.cpp and transformers.

Dummy weights cannot agree with each other, so with them the drafts are computed and verified in full, and then
each is declared right at a scripted rate.
"""

import argparse
import os
import random
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bench import peers
from bench.common import (
    SMOL,
    Row,
    device_of,
    exactly,
    is_bundled,
    is_emulated,
    model_options,
    model_path,
    parse,
    parser_for,
    prompt_of,
    random_prompts,
    read_prompts,
    report,
    room_for,
    short_prompts,
)
from bench.pace import median_pace, with_tokenizer
from runtime import LLM, RequestOutput, SamplingParams
from runtime.model.chunk import Chunk, SampledTokens
from runtime.model.config import DTYPES
from runtime.model.loading.describe import load_config
from runtime.sequences.sequence import Sequence

Peer = Callable[[RequestOutput, int], dict[str, float]]  # its counts, given plain decoding's result and its limit
_VARIANTS = "ngram", "no-lookup", "whole-head", "in-parts"


def script_verdicts(rate: float) -> None:
    """From now on in this process, the target agrees with each draft with probability `rate`."""
    verify, chance = Sequence.verify, random.Random(0)

    def scripted(sequence: Sequence, chunk: Chunk, draws: SampledTokens) -> bool:
        drafts = sequence.tokens[sequence.committed :][: len(draws.tokens)]
        verdicts = [draft if chance.random() < rate else draft ^ 1 for draft in drafts]
        return verify(sequence, chunk, draws._replace(tokens=[*verdicts, *draws.tokens[len(drafts) :]]))

    Sequence.verify = scripted  # type: ignore[method-assign,assignment]


def arguments() -> argparse.Namespace:
    parser = parser_for(__doc__)
    parser.add_argument("--model", default=SMOL.format("1.7B"), help="a checkpoint, or a bundled shape")
    parser.add_argument("--draft-model", default=SMOL.format("135M"))
    parser.add_argument("--dtype", default="bfloat16", choices=DTYPES)
    parser.add_argument("--prompts", type=Path, help="JSON Lines with messages and category; default: random tokens")
    parser.add_argument("--categories", nargs="+", help="take prompts of any length from these; default: short ones")
    parser.add_argument("--count", type=int, default=16, help="prompts, and at least one batch of them")
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32])
    parser.add_argument(
        "--depths",
        nargs="+",
        default=["4", "auto"],
        help=f"each a number or auto, after any of {_VARIANTS} and a colon",
    )
    parser.add_argument("--scripted-rate", type=float, help="script the acceptance; default with dummy weights: 0.7")
    parser.add_argument(
        "--assisted", action=argparse.BooleanOptionalAction, help="run transformers' assisted generation at batch 1"
    )
    parser.add_argument("--llama-server", action="append", default=[], metavar="COMMAND", help="to run at batch 1")
    parser.add_argument("--busy-spell", action="store_true", help="run all again beside busy processes, and then again")
    parser.add_argument("--seconds", type=float, default=3, help="of each run on an emulated card")
    tiny = {"model": "tiny", "draft_model": "tiny", "dtype": "float32", "count": 2, "new_tokens": 12, "batches": [1, 2]}
    return parse(parser, **tiny, seconds=0.05)


def start(args: argparse.Namespace, mode: str | None) -> LLM:
    context = 4096 if args.categories else 1024
    options: dict[str, Any] = {"max_num_seqs": max(args.batches), "enable_prefix_caching": False}
    room = room_for(load_config(model_path(args.model), args.dtype), max(args.batches), context)
    options |= model_options(args.model) | {"max_model_len": context, "kv_cache_tokens": room}
    variant, _, depth = (mode or "").rpartition(":")
    if variant not in ("", *_VARIANTS):
        raise SystemExit(f"{mode} is not a depth, or one after any of {_VARIANTS}")
    if depth:
        options["draft_model"] = "ngram" if variant == "ngram" else model_path(args.draft_model)
        options["num_speculative_tokens"] = depth if depth == "auto" else int(depth)
    if variant == "whole-head":
        options["draft_vocab_size"] = 2**30
    if is_emulated(args):
        options |= {"model": with_tokenizer(args.model), "scripted_acceptance": args.scripted_rate}
    llm = LLM(dtype=args.dtype, device=args.device, **options)
    engine: Any = llm._frontend.engine
    if variant == "no-lookup":
        engine.speculator.looks_up = False
    if variant == "in-parts":
        engine.rounds = None
    return llm


class Turns:
    """One mode's run of a batch. It is timed a step at a time, so that others can run in between."""

    def __init__(self, llm: LLM, prompts: list[Row], params: SamplingParams) -> None:
        self._frontend, caller = llm._frontend, object()
        self._requests = [self._frontend.intake.prepare(prompt, params, caller=caller) for prompt in prompts]
        self.seconds = self.decode_seconds = 0.0
        for request in self._requests:
            self._frontend.submit(request)

    @property
    def is_busy(self) -> bool:
        return self._frontend.busy

    @property
    def tokens(self) -> int:
        return sum(request.samples[0].tokens for request in self._requests)

    def take(self) -> None:
        is_decoding = self.tokens > 0
        started = time.perf_counter()
        while self.is_busy and not self._frontend.step():
            pass
        self.seconds += (seconds := time.perf_counter() - started)
        self.decode_seconds += seconds * is_decoding

    def results(self) -> list[RequestOutput]:
        return [request.output() for request in self._requests]


def run_in_turns(runs: list[Turns], on_a_cpu: bool) -> None:
    """A shared CPU's speed wanders within seconds, so the mode that is furthest behind takes the next step.

    A GPU would go on computing during the others' turns, so there each runs to its end.
    """
    while busy := [run for run in runs if run.is_busy]:
        (min(busy, key=lambda run: run.tokens) if on_a_cpu else busy[0]).take()


def tally(run: Turns, plain: list[RequestOutput]) -> dict[str, float]:
    results = run.results()
    accepted = sum(result.metrics.accepted_tokens for result in results)
    pairs = zip(results, plain, strict=True)
    return {
        "seconds": run.seconds,
        "decode seconds": run.decode_seconds,
        "tokens": run.tokens,
        "requests": len(results),
        "differing": sum(ours.outputs[0].token_ids != theirs.outputs[0].token_ids for ours, theirs in pairs),
        "accepted": accepted,
        "verified": sum(result.metrics.verified_drafts for result in results),
        "forwards": run.tokens - len(results) - accepted,  # after the first token
    }


def summarise(name: str, totals: Counter[str], plain: Counter[str]) -> Row:
    def decode_rate(counts: Counter[str]) -> float:
        return (counts["tokens"] - counts["requests"]) / counts["decode seconds"]

    rate = totals["tokens"] / totals["seconds"]
    row = {"mode": name, "tokens/s": rate, "speed-up": rate / (plain["tokens"] / plain["seconds"])}
    if totals["decode seconds"]:
        row["after the first token"] = decode_rate(totals) / decode_rate(plain)
        row["tokens a round"] = 1 + totals["accepted"] / max(totals["forwards"], 1)
    if totals["verified"]:
        row["acceptance"] = totals["accepted"] / totals["verified"]
    return row | {"outputs that differ": f"{totals['differing']} of {totals['requests']}"}


def assisted(target: Any, draft: Any, plain: RequestOutput, new_tokens: int) -> dict[str, float]:
    ids = torch.tensor([plain.prompt_token_ids], device=target.device)
    started = time.perf_counter()
    output = target.generate(
        ids, attention_mask=torch.ones_like(ids), assistant_model=draft, do_sample=False, max_new_tokens=new_tokens
    )
    tokens = output[0, ids.shape[1] :].tolist()
    return {
        "seconds": time.perf_counter() - started,
        "tokens": len(tokens),
        "requests": 1,
        "differing": int(tokens != plain.outputs[0].token_ids),
    }


def served(server: peers.LlamaServer, plain: RequestOutput, new_tokens: int) -> dict[str, float]:
    tokens, timings = server.complete(plain.prompt_token_ids, new_tokens)
    accepted = timings.get("draft_n_accepted", 0)
    return {
        "seconds": (timings["prompt_ms"] + timings["predicted_ms"]) / 1e3,
        "decode seconds": timings["predicted_ms"] / 1e3,
        "tokens": len(tokens),
        "requests": 1,
        "differing": int(tokens != plain.outputs[0].token_ids),
        "forwards": len(tokens) - 1 - accepted,
        "accepted": accepted,
    }


def start_peers(args: argparse.Namespace) -> dict[str, Peer]:
    others: dict[str, Peer] = {
        f"llama.cpp {number}": partial(served, peers.LlamaServer(command))
        for number, command in enumerate(args.llama_server, 1)
    }
    if args.assisted:
        names = args.model, args.draft_model
        models = (peers.load_transformers(name, DTYPES[args.dtype], device_of(args)) for name in names)
        others["transformers assisted"] = partial(assisted, *models)
    return others


def workload(args: argparse.Namespace, count: int) -> list[Row]:
    if not args.prompts:
        return random_prompts(count, 32)
    if not args.categories:
        return short_prompts(args.prompts, count)
    rows = read_prompts(args.prompts)
    of_each = ([row for row in rows if row.get("category") == category] for category in args.categories)
    return [row for in_turn in zip(*of_each, strict=False) for row in in_turn][:count]


def compare(args: argparse.Namespace, engines: dict[str, LLM], others: dict[str, Peer], batch: int) -> list[Row]:
    params = SamplingParams(temperature=args.temperature, seed=0, max_tokens=args.new_tokens)
    params = params if args.scripted_rate is None else exactly(args.new_tokens)
    totals: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    rows = workload(args, max(args.count, batch))
    for first in range(0, len(rows) - batch + 1, batch):
        prompts = [prompt_of(row) for row in rows[first : first + batch]]
        runs = {name: Turns(llm, prompts, params) for name, llm in engines.items()}
        run_in_turns(list(runs.values()), on_a_cpu=device_of(args).type == "cpu")
        plain = runs["plain"].results()
        counts = {name: tally(run, plain) for name, run in runs.items()}
        if batch == 1:
            counts |= {name: peer(plain[0], args.new_tokens) for name, peer in others.items()}
        for category in {"all", rows[first].get("category", "all") if batch == 1 else "all"}:
            for name, count_of_mode in counts.items():
                totals[category][name].update(count_of_mode)
    return [
        {"batch": batch, "category": category, **summarise(name, mode, modes["plain"])}
        for category, modes in sorted(totals.items())
        for name, mode in modes.items()
    ]


def at_a_cards_pace(args: argparse.Namespace, engines: dict[str, LLM], batch: int) -> list[Row]:
    rows = []
    for name, llm in engines.items():
        pace, spread = median_pace(llm._frontend, batch, 128, exactly(800), args.seconds, repeats=3)
        figures = {"tokens/s": pace.tokens_per_second, "range": spread, "card busy": pace.busy_share}
        rows.append({"batch": batch, "mode": name} | figures)
    return rows


@contextmanager
def busy_machine() -> Iterator[None]:
    """Another process for each core."""
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def main() -> None:
    args = arguments()
    if is_bundled(args.model) and args.scripted_rate is None:
        args.scripted_rate = 0.7
    if args.scripted_rate is not None and not is_emulated(args):
        script_verdicts(args.scripted_rate)
    engines = {"plain": start(args, None)} | {f"depth {depth}": start(args, depth) for depth in args.depths}
    others = start_peers(args)

    def table() -> list[Row]:
        if is_emulated(args):
            return [row for batch in args.batches for row in at_a_cards_pace(args, engines, batch)]
        rows = [row for batch in args.batches for row in compare(args, engines, others, batch)]
        return rows if args.scripted_rate is None else [row | {"outputs that differ": None} for row in rows]

    scripted = "" if args.scripted_rate is None else f", acceptance SCRIPTED at {args.scripted_rate}"
    tables = {f"{args.draft_model} drafting for {args.model} in {args.dtype}{scripted}": table()}
    if args.busy_spell:
        with busy_machine():
            tables["While the machine is busy"] = table()
        tables["Straight afterwards"] = table()
    report(args, tables)


if __name__ == "__main__":
    main()
