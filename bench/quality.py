"""What quantisation costs: perplexity on real prompts, beside that of the float model."""

import argparse
import math
from pathlib import Path
from typing import Any

from bench.common import SMOL, Row, model_options, parse, parser_for, random_prompts, read_prompts, report
from runtime import LLM, SamplingParams
from runtime.engine.config.options import EngineOptions
from runtime.engine.config.target import config_for
from runtime.model.config import DTYPES

SETTINGS: dict[str, dict[str, Any]] = {
    "floats": {},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "int8-kv": {"kv_cache_dtype": "int8"},
}


def texts(args: argparse.Namespace) -> list[Any]:
    if not args.prompts:
        return random_prompts(2, 16)
    rows = [row for row in read_prompts(args.prompts) if row.get("category") == args.category]
    return [row["messages"][0]["content"] for row in rows[: args.count]]


def prompt_logprobs(options: dict[str, Any], prompts: list[Any]) -> list[float]:
    with LLM(**options, kv_cache_tokens=8192, enable_prefix_caching=False) as llm:
        results = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0))
    return [
        entries[token].logprob
        for result in results
        for token, entries in zip(result.prompt_token_ids, result.prompt_logprobs or (), strict=True)
        if entries
    ]


def bits_a_weight(options: dict[str, Any]) -> float:
    """Of every matrix, with scales, zeros and the embedding."""
    config = config_for(EngineOptions(**options))
    return 8 * config.weight_bytes / (config.unquantised().weight_bytes / config.dtype.itemsize)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--model", default=SMOL.format("360M"))
    parser.add_argument("--dtype", default="bfloat16", choices=DTYPES)
    parser.add_argument("--prompts", type=Path, help="JSON Lines with messages and a category, such as Spec-Bench's")
    parser.add_argument("--category", default="summarization")
    parser.add_argument("--count", type=int, help="how many of them; default: all")
    parser.add_argument("--settings", nargs="+", choices=list(SETTINGS)[1:], default=list(SETTINGS)[1:])
    args = parse(parser, model="tiny")
    if not (args.prompts or args.tiny):
        parser.error("--prompts is needed")

    prompts, exact, rows = texts(args), list[float](), list[Row]()
    for name in ["floats", *args.settings]:
        options = model_options(args.model) | {"dtype": args.dtype, "device": args.device} | SETTINGS[name]
        logprobs = prompt_logprobs(options, prompts)
        exact = exact or logprobs
        changes = [ours - theirs for ours, theirs in zip(logprobs, exact, strict=True)]
        rows.append(
            {
                "setting": name,
                "bits a weight": bits_a_weight(options),
                "perplexity": f"{math.exp(-sum(logprobs) / len(logprobs)):.3f}",
                "rise, %": 100 * math.expm1(-sum(changes) / len(changes)),
                "mean logprob error": sum(map(abs, changes)) / len(changes),
            }
        )
    report(args, {f"{args.model}, {len(exact):,} tokens of {len(prompts)} prompts": rows})


if __name__ == "__main__":
    main()
