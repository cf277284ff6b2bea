"""Real draft and target pools under each policy: rates, batch sizes, gaps, exposed KV wait and bytes moved."""

import argparse
import io
import json
import statistics
import time
from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from bench.common import (
    SMOL,
    Row,
    exactly,
    is_bundled,
    is_emulated,
    model_options,
    model_path,
    parse,
    parser_for,
    prompt_of,
    random_prompts,
    report,
    short_prompts,
)
from bench.pace import median_pace, with_tokenizer
from bench.pool_profile import PoolProfile, SideProfile
from runtime.api.frontend import Frontend
from runtime.api.request import Request
from runtime.engine.config.options import EngineOptions
from runtime.engine.trace import Trace
from runtime.executor.devices import emulated_cards
from runtime.garbage import collect_garbage_rarely
from runtime.planning.emulated import EmulatedModel
from runtime.planning.hardware import Step
from runtime.pool.engine import PoolEngine
from runtime.pool.state import SIDE_NAMES
from runtime.speculation.depth import tokens_per_round


def computes(timeline: list[Row]) -> dict[str, list[Row]]:
    """Each worker's batches."""
    names = {event["tid"]: event["args"]["name"] for event in timeline if event["ph"] == "M"}
    by_worker = defaultdict(list)
    for event in timeline:
        if event["name"] == "compute":
            by_worker[names[event["tid"]]].append(event)
    return by_worker


def busy_share(batches: list[Row], start: float, end: float) -> float:
    return sum(max(0, min(each["ts"] + each["dur"], end) - max(each["ts"], start)) for each in batches) / (end - start)


def drive(frontend: Frontend, requests: list[Request], streaming: bool) -> float:
    """Runs them to their outputs. Returns the seconds of CPU that this process took."""
    collect_garbage_rarely()  # as the commands do
    started = time.process_time()
    for request in requests:
        frontend.submit(request)
    while frontend.busy:
        for request in frontend.step():
            if streaming or not request.unfinished:
                request.output(only_new=streaming)
    return time.process_time() - started


def driver_cost(args: argparse.Namespace, options: EngineOptions) -> list[Row]:
    """Everything that the driver does, from submitting to text, over the rounds."""
    samples: dict[str, list[float]] = {"as generate does": [], "streaming": []}
    with closing(Frontend(options)) as frontend:
        for repeat in range(args.repeats):
            for name, own in samples.items():
                prompts = random_prompts(args.requests, args.prompt_tokens, 2 * repeat + (name == "streaming"))
                requests = [frontend.intake.prepare(prompt, exactly(args.new_tokens)) for prompt in prompts]
                seconds = drive(frontend, requests, streaming=name == "streaming")
                own.append(1e6 * seconds / sum(request.metrics.rounds for request in requests))
        per_round = frontend.stats()["generated_tokens"] / frontend.stats()["rounds"]
    return [
        {"outputs": name, "µs a request-round": statistics.median(own), "range": f"{min(own):.0f} to {max(own):.0f}"}
        | {"tokens a round": per_round}
        for name, own in samples.items()
    ]


def steady_decoding(args: argparse.Namespace, options: EngineOptions, name: str) -> Row:
    with closing(Frontend(options)) as frontend:
        params = exactly(args.new_tokens)
        pace, spread = median_pace(frontend, args.requests, args.prompt_tokens, params, args.seconds, args.repeats)
    row: Row = {"policy": name, "tokens/s": pace.tokens_per_second, "range": spread}
    row |= {"rounds/s": pace.rounds / pace.seconds, "targets busy": pace.busy_share}
    if options.emulated:
        batch = args.batches[1]
        target = EmulatedModel(emulated_cards(options.device)[-1:], frontend.config)
        (verifying,) = target.stage_seconds(Step(batch, pace.context, args.depth + 1))
        rounds = options.target_workers * batch / verifying
        allowed = rounds * tokens_per_round(args.acceptance, args.depth)
        row |= {"the targets allow": allowed, "share of that": pace.tokens_per_second / allowed}
    return row


def run(args: argparse.Namespace, options: EngineOptions, name: str) -> Row:
    text = io.StringIO()
    trace = Trace(text)
    rows = (
        short_prompts(args.prompts, args.requests)
        if args.prompts
        else random_prompts(args.requests, args.prompt_tokens)
    )
    with closing(Frontend(options, trace)) as frontend:
        engine = frontend.engine
        assert isinstance(engine, PoolEngine)
        draft, target = map(SideProfile.of, engine.planner.state.specs)
        requests = [frontend.intake.prepare(prompt_of(row), exactly(args.new_tokens)) for row in rows]
        driver_seconds = drive(frontend, requests, streaming=False)
        stats, waits = frontend.stats(), engine.planner.exposed_kv_wait
        if args.save_profile:
            source = f"{args.draft_model} drafting for {args.model} on {args.device}"
            PoolProfile(source, draft, target, driver_seconds / max(stats["rounds"], 1)).write(args.save_profile)
    trace.finish()
    if args.trace:
        args.trace.with_stem(f"{args.trace.stem}-{name.replace(' ', '-').replace(':', '-')}").write_text(
            text.getvalue()
        )

    by_worker = computes(json.loads(text.getvalue()))
    seconds = stats["elapsed_s"]
    row: Row = {"policy": name, "tokens/s": stats["generated_tokens"] / seconds, "rounds/s": stats["rounds"] / seconds}
    for side, side_name in enumerate(SIDE_NAMES):
        workers = [batches for worker, batches in by_worker.items() if worker.startswith(side_name)]
        gaps = [
            after["ts"] - before["ts"] - before["dur"] for batches in workers for before, after in pairwise(batches)
        ]
        sizes = [batch["args"]["requests"] for batches in workers for batch in batches]
        row |= {
            f"{side_name} batch": statistics.fmean(sizes),
            f"{side_name} gap ms": statistics.fmean(gaps or [0]) / 1e3,
        }
        row[f"{side_name} KV wait ms"] = 1e3 * waits[side] / len(sizes)
    served = sum(batch["dur"] * batch["args"]["requests"] for batches in by_worker.values() for batch in batches) / 1e6
    row["service"] = served / sum(
        (request.metrics.finished_time or 0) - request.metrics.arrival_time for request in requests
    )
    # Steady state is the middle of the run: after the first prefills, and before the requests run out.
    begun = 1e6 * min(request.metrics.arrival_time for request in requests)
    row["busiest worker"] = max(
        busy_share(batches, begun + 0.2e6 * seconds, begun + 0.8e6 * seconds) for batches in by_worker.values()
    )
    return row | {
        "H2D MB": stats["h2d_bytes"] / 1e6,
        "D2H MB": stats["d2h_bytes"] / 1e6,
        "migrations": stats["migrations"],
    }


def with_policy(options: EngineOptions, name: str) -> tuple[str, EngineOptions]:
    if name == "off":
        return "pooled without residency", replace(options, pool_residency="off")
    return name, replace(options, pool_policy=name)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--model", default=SMOL.format("360M"), help="a checkpoint, or a bundled shape")
    parser.add_argument("--draft-model", default=SMOL.format("135M"))
    parser.add_argument("--workers", type=int, nargs=2, default=[2, 2], metavar=("DRAFT", "TARGET"))
    parser.add_argument("--batches", type=int, nargs=2, default=[8, 4], metavar=("DRAFT", "TARGET"))
    parser.add_argument(
        "--policies",
        nargs="+",
        default=["pooled", "off", "paired", "colocated"],
        help="off is pooled without residency",
    )
    parser.add_argument(
        "--measure",
        choices=["job", "steady", "driver"],
        default="job",
        help="a whole job; steady decoding, with every request streaming; or the driver's CPU",
    )
    parser.add_argument("--acceptance", type=float, default=0.7, help="scripted, on emulated cards")
    parser.add_argument("--seconds", type=float, default=5, help="the most of steady decoding")
    parser.add_argument("--repeats", type=int, default=5, help="of steady decoding, and of the driver's")
    parser.add_argument("--host-kv-gb", type=float)
    parser.add_argument("--depth", type=int, default=4)
    parser.add_argument("--prompts", type=Path, help="JSON Lines with messages; default: random tokens")
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--prompt-tokens", type=int, default=64)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--trace", type=Path, help="write a Perfetto timeline for each policy, named after this")
    parser.add_argument("--save-profile", type=Path, help="write the measured profile, for bench.simulate")
    args = parse(
        parser,
        model="tiny",
        draft_model="tiny",
        workers=[1, 1],
        policies=["pooled"],
        requests=6,
        new_tokens=12,
        repeats=1,
    )
    pool: dict[str, Any] = {
        "draft_workers": args.workers[0],
        "target_workers": args.workers[1],
        "draft_max_num_seqs": args.batches[0],
        "max_num_seqs": args.batches[1],
        "draft_ahead": "off",  # `bench.ahead` and `bench.layouts` measure that.
    }
    options = EngineOptions(
        with_tokenizer(args.model),
        load_format=model_options(args.model)["load_format"],
        scripted_acceptance=args.acceptance if is_emulated(args) else None,
        host_kv_gb=args.host_kv_gb,
        device=args.device,
        draft_model=model_path(args.draft_model),
        num_speculative_tokens=args.depth,
        max_model_len=1024,
        **pool,
    )
    policies = (with_policy(options, name) for name in args.policies)
    measure = steady_decoding if args.measure == "steady" else run
    rows = (
        driver_cost(args, options)
        if args.measure == "driver"
        else [measure(args, each, name) for name, each in policies]
    )
    caveat = "; dummy weights, so tokens/s says nothing of real acceptance" * (
        is_bundled(args.model) and not is_emulated(args)
    )
    report(args, {f"{args.workers[0]} × {args.draft_model} + {args.workers[1]} × {args.model}{caveat}": rows})


if __name__ == "__main__":
    main()
