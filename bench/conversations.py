"""Conversations that grow turn by turn until they push each other out of the device, with and without a host store."""

import argparse
import statistics
from contextlib import closing

from bench.common import Row, exactly, model_options, parse, parser_for, random_prompts, report
from runtime.api.frontend import Frontend
from runtime.api.request import Request
from runtime.engine.config.options import EngineOptions
from runtime.garbage import collect_garbage_rarely


def converse(frontend: Frontend, args: argparse.Namespace) -> list[Request]:
    """The conversations take their turns in order, with `--in-flight` of them at once."""
    latest: dict[int, Request] = {}
    requests: list[Request] = []
    for number in range(args.conversations * args.turns):
        conversation = number % args.conversations
        before = latest.get(conversation)
        while len(frontend.requests) >= args.in_flight or (before and before.unfinished):
            frontend.step()
        history = before.samples[0].sequence.tokens if before else []
        (message,) = random_prompts(1, args.turn_tokens - args.new_tokens, seed=number)
        latest[conversation] = frontend.intake.prepare(history + message["prompt_token_ids"], exactly(args.new_tokens))
        requests.append(latest[conversation])
        frontend.submit(requests[-1])
    while frontend.busy:
        frontend.step()
    return requests


def measure(args: argparse.Namespace, host_kv_gb: float | None) -> Row:
    options = EngineOptions(
        **model_options(args.model),
        device=args.device,
        max_model_len=args.turns * args.turn_tokens,
        kv_cache_tokens=args.kv_cache_tokens,
        host_kv_gb=host_kv_gb,
    )
    with closing(Frontend(options)) as frontend:
        collect_garbage_rarely()  # as the commands do
        requests = converse(frontend, args)
        stats = frontend.stats()
    waits = [(each.metrics.first_token_time or 0) - each.metrics.arrival_time for each in requests]
    return {
        "host_kv_gb": host_kv_gb or "none",
        "cached": stats["cached_prompt_tokens"] / stats["prompt_tokens"],
        "from the host": stats["host_cached_tokens"] / stats["prompt_tokens"],
        "first token ms": 1e3 * statistics.fmean(waits),
        "in the last turn": 1e3 * statistics.fmean(waits[-args.conversations :]),
        "seconds": stats["elapsed_s"],
        "GB in": stats["h2d_bytes"] / 1e9,
        "GB out": stats["d2h_bytes"] / 1e9,
    }


def main() -> None:
    parser = parser_for(__doc__)
    parser.set_defaults(device="emulated:h100")
    parser.add_argument("--model", default="qwen3-8b")
    parser.add_argument("--conversations", type=int, default=32)
    parser.add_argument("--in-flight", type=int, default=4)
    parser.add_argument("--turns", type=int, default=30)
    parser.add_argument("--turn-tokens", type=int, default=1000, help="a message and its answer")
    parser.add_argument("--new-tokens", type=int, default=32, help="an answer")
    parser.add_argument("--kv-cache-tokens", type=int, help="default: all that fit")
    parser.add_argument("--host-kv-gb", type=float, nargs="+", default=[0, 160], help="0 is none")
    tiny = {"conversations": 4, "turns": 3, "turn_tokens": 100, "kv_cache_tokens": 512, "host_kv_gb": [0, 0.01]}
    args = parse(parser, model="tiny", **tiny)
    report(args, {"Shares of prompt tokens, and mean times": [measure(args, size or None) for size in args.host_kv_gb]})


if __name__ == "__main__":
    main()
