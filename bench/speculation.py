"""Speculative decoding by category and batch size, beside plain decoding and transformers' assisted generation.

Dummy weights cannot agree with each other, so with them the drafts are computed and verified in full, and then
each is declared right at a scripted rate.
"""

import argparse
import random
import time
from collections import Counter, defaultdict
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
    model_options,
    model_path,
    parse,
    parser_for,
    prompt_of,
    random_prompts,
    report,
    short_prompts,
)
from runtime import LLM, RequestOutput, SamplingParams
from runtime.engine.sequence import Sequence
from runtime.model.chunk import Chunk, Draws
from runtime.model.config import DTYPES


def script_verdicts(rate: float) -> None:
    """From now on in this process, the target agrees with each draft with probability `rate`."""
    verify, chance = Sequence.verify, random.Random(0)

    def scripted(sequence: Sequence, chunk: Chunk, draws: Draws) -> bool:
        drafts = sequence.tokens[sequence.committed :][: len(draws.tokens)]
        verdicts = [draft if chance.random() < rate else draft ^ 1 for draft in drafts]
        return verify(sequence, chunk, draws._replace(tokens=[*verdicts, *draws.tokens[len(drafts) :]]))

    Sequence.verify = scripted  # type: ignore[method-assign,assignment]


def arguments() -> argparse.Namespace:
    parser = parser_for(__doc__)
    parser.add_argument("--model", default=SMOL.format("1.7B"), help="a checkpoint, or a shape in bench/models")
    parser.add_argument("--draft-model", default=SMOL.format("135M"))
    parser.add_argument("--dtype", default="bfloat16", choices=DTYPES)
    parser.add_argument("--prompts", type=Path, help="JSON Lines with messages and category; default: random tokens")
    parser.add_argument("--count", type=int, default=12, help="prompts, and at least one batch of them")
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--depths", nargs="+", default=["4", "auto"], help="each a number or auto, or ngram:DEPTH")
    parser.add_argument("--scripted-rate", type=float, help="script the acceptance; default with dummy weights: 0.7")
    parser.add_argument(
        "--assisted", action=argparse.BooleanOptionalAction, default=True, help="run transformers at batch 1"
    )
    tiny = {"model": "tiny", "draft_model": "tiny", "dtype": "float32", "count": 2, "new_tokens": 12, "batches": [1, 2]}
    return parse(parser, **tiny)


def start(args: argparse.Namespace, depth: str | None) -> LLM:
    options: dict[str, Any] = {"max_num_seqs": max(args.batches), "enable_prefix_caching": False, "max_model_len": 1024}
    if depth is not None:
        ngram, _, depth = depth.rpartition(":")
        options |= {
            "draft_model": ngram or model_path(args.draft_model),
            "num_speculative_tokens": depth if depth == "auto" else int(depth),
        }
    return LLM(
        **model_options(args.model),
        dtype=args.dtype,
        device=args.device,
        kv_cache_tokens=1024 * max(args.batches),
        **options,
    )


def tally(results: list[RequestOutput], plain: list[RequestOutput], seconds: float) -> dict[str, float]:
    first_token = min(result.metrics.first_token_time or 0 for result in results)
    pairs = [
        (ours.outputs[0].token_ids, theirs.outputs[0].token_ids) for ours, theirs in zip(results, plain, strict=True)
    ]
    return {
        "seconds": seconds,
        "decode seconds": max(result.metrics.finished_time or 0 for result in results) - first_token,
        "tokens": sum(len(ours) for ours, _ in pairs),
        "requests": len(pairs),
        "differing": sum(ours != theirs for ours, theirs in pairs),
        "rounds": sum(result.metrics.rounds for result in results),
        "accepted": sum(result.metrics.accepted_tokens for result in results),
    }


def summarise(name: str, totals: Counter[str], plain: Counter[str]) -> Row:
    def decode_rate(counts: Counter[str]) -> float:
        return (counts["tokens"] - counts["requests"]) / counts["decode seconds"]

    rate = totals["tokens"] / totals["seconds"]
    row = {"mode": name, "tokens/s": rate, "speed-up": rate / (plain["tokens"] / plain["seconds"])}
    if totals["decode seconds"]:
        row["after the first token"] = decode_rate(totals) / decode_rate(plain)
        row["tokens a round"] = 1 + totals["accepted"] / max(totals["rounds"], 1)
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


def main() -> None:
    args = arguments()
    if is_bundled(args.model) and args.scripted_rate is None:
        args.scripted_rate = 0.7
    if args.scripted_rate is not None:
        script_verdicts(args.scripted_rate)
    engines = {"plain": start(args, None)} | {f"depth {depth}": start(args, depth) for depth in args.depths}
    compare = args.assisted and 1 in args.batches and args.scripted_rate is None
    models = [
        peers.load_transformers(name, DTYPES[args.dtype], device_of(args))
        for name in (args.model, args.draft_model)
        if compare
    ]
    params = (
        SamplingParams(temperature=0, max_tokens=args.new_tokens)
        if args.scripted_rate is None
        else exactly(args.new_tokens)
    )

    totals: dict[tuple[int, str], dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for batch in args.batches:
        count = max(args.count, batch)
        rows = short_prompts(args.prompts, count) if args.prompts else random_prompts(count, 32)
        for first in range(0, len(rows) - batch + 1, batch):  # modes alternate, so that noise falls on all alike
            prompts = [prompt_of(row) for row in rows[first : first + batch]]
            counts: dict[str, dict[str, float]] = {}
            plain: list[RequestOutput] = []
            for name, llm in engines.items():
                started = time.perf_counter()
                results = llm.generate(prompts, params)
                plain = plain or results
                counts[name] = tally(results, plain, time.perf_counter() - started)
            if models and batch == 1:
                counts["transformers assisted"] = assisted(models[0], models[1], plain[0], args.new_tokens)
            for category in {"all", rows[first].get("category", "all") if batch == 1 else "all"}:
                for name, count_of_mode in counts.items():
                    totals[batch, category][name].update(count_of_mode)

    table = [
        {"batch": batch, "category": category, **summarise(name, mode, modes["plain"])}
        for (batch, category), modes in sorted(totals.items())
        for name, mode in modes.items()
    ]
    if args.scripted_rate is not None:
        for row in table:
            del row["outputs that differ"]
    scripted = "" if args.scripted_rate is None else f", acceptance SCRIPTED at {args.scripted_rate}"
    report(args, {f"{args.draft_model} drafting for {args.model} in {args.dtype}{scripted}": table})


if __name__ == "__main__":
    main()
