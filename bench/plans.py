"""Runs the layouts that `outrider plan` ranks on EMULATED cards, and sets what they do beside its predictions."""

import argparse
import itertools
import math
import random
import re
import statistics
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from bench.common import Row, exactly, parse, parser_for, random_prompts, report
from runtime.api.frontend import Frontend
from runtime.api.request import Request
from runtime.engine.config.groups import SCRIPTED
from runtime.engine.config.options import EngineOptions
from runtime.garbage import collect_garbage_rarely
from runtime.planning.question import Question
from runtime.planning.search import Goal, Prediction
from runtime.planning.serving import Workload


class Served(NamedTuple):
    tokens_per_second: float
    first_token_ms: float
    token_ms: float
    host_share: float


def _requests(frontend: Frontend, workload: Workload) -> Iterator[Request]:
    for seed in itertools.count():
        (prompt,) = random_prompts(1, workload.prompt_tokens, seed)
        yield frontend.intake.prepare(prompt, exactly(workload.new_tokens))


def _with_in_flight(frontend: Frontend, workload: Workload, concurrency: int, count: int) -> list[Request]:
    """Keeps that many requests in flight, until `count` that came after the first ones have ended."""
    new = _requests(frontend, workload)
    requests: list[Request] = []
    while len(requests) < concurrency + count or any(each.unfinished for each in requests[concurrency:][:count]):
        while len(frontend.requests) < concurrency:
            requests.append(next(new))
            frontend.submit(requests[-1])
        frontend.step()
    return requests[concurrency:][:count]


def _gaps(rate: float) -> Iterator[float]:
    """The seconds between Poisson arrivals, as shuffled quantiles, so that even a few arrivals keep the rate."""
    draw = random.Random(0)
    quantiles = [-math.log((index + 0.5) / 32) / rate for index in range(32)]
    while True:
        yield from draw.sample(quantiles, len(quantiles))


def _with_random_arrivals(frontend: Frontend, workload: Workload, rate: float, skip: int, count: int) -> list[Request]:
    new = _requests(frontend, workload)
    gaps = _gaps(rate)
    requests: list[Request] = []
    due = frontend.now()
    while len(requests) < skip + count or any(each.unfinished for each in requests[skip:][:count]):
        while due <= frontend.now():
            requests.append(next(new))
            requests[-1].metrics.arrival_time = due
            frontend.submit(requests[-1])
            due += next(gaps)
        frontend.step()
    return requests[skip:][:count]


def serve(options: EngineOptions, workload: Workload, goal: Goal, in_flight: float, least_requests: int) -> Served:
    """Runs a goal's load in its steady state. The throughput follows from the requests' times, by Little's law."""
    with closing(Frontend(options)) as frontend:
        collect_garbage_rarely()  # as the commands do
        if concurrency := goal.concurrency:
            timed = _with_in_flight(
                frontend, workload, concurrency, concurrency * math.ceil(least_requests / concurrency)
            )
        else:
            assert goal.requests_per_second is not None
            skip = math.ceil(in_flight)
            timed = _with_random_arrivals(frontend, workload, goal.requests_per_second, skip, least_requests + skip)
        stats = frontend.stats()
    first = statistics.fmean((each.metrics.first_token_time or 0) - each.metrics.arrival_time for each in timed)
    whole = statistics.fmean((each.metrics.finished_time or 0) - each.metrics.arrival_time for each in timed)
    rate = goal.concurrency / whole if goal.concurrency else goal.requests_per_second or 0
    token = (whole - first) / max(1, workload.new_tokens - 1)
    return Served(rate * workload.new_tokens, 1e3 * first, 1e3 * token, stats["host_share"])


def add_plan_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(device="emulated:h100")
    parser.add_argument("--model", default="qwen3-8b")
    parser.add_argument("--draft-model", default="qwen3-0.6b", help="or none")
    parser.add_argument("--acceptance", type=float, default=0.72, help="scripted, for draft models and adapters alike")
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--slowdown-a-card", type=float, default=2, help="so that this machine's cores keep up")


def question_of(args: argparse.Namespace, device: str, cards: int) -> Question:
    slowdown = max(1, args.slowdown_a_card * cards)
    longest = args.prompt_tokens + args.new_tokens + 64
    options = EngineOptions(
        args.model, device=device, load_format="dummy", emulated_slowdown=slowdown, max_model_len=longest
    )
    draft_model = None if args.draft_model == "none" else args.draft_model
    return Question(options, args.prompt_tokens, args.new_tokens, draft_model, SCRIPTED, args.acceptance)


def options_for(args: argparse.Namespace, question: Question, prediction: Prediction) -> EngineOptions:
    """The options that the plan gives for a layout."""
    device = ",".join(prediction.layout.devices)
    return replace(question.options, scripted_acceptance=args.acceptance, device=device, **prediction.options)


def compare(args: argparse.Namespace, question: Question, prediction: Prediction, goal: Goal) -> Row:
    point = prediction.point
    workload = Workload(args.prompt_tokens, args.new_tokens)
    served = serve(options_for(args, question, prediction), workload, goal, point.concurrency, args.requests)
    planned = point.first_token + (args.new_tokens - 1) * point.token
    whole = (served.first_token_ms + (args.new_tokens - 1) * served.token_ms) / 1e3
    layout = prediction.layout
    print(f"{layout.name}: {whole / planned - 1:+.1%}", file=sys.stderr)
    return {
        "layout": layout.name,
        "depth": layout.depth or None,
        "batch": layout.target_batch or None,
        "tokens/s": served.tokens_per_second,
        "planned": point.requests_per_second * args.new_tokens,
        "error %": 100 * (whole / planned - 1),
        "first ms": served.first_token_ms,
        "planned first ms": 1e3 * point.first_token,
        "host share": served.host_share,
    }


def main() -> None:
    parser = parser_for(__doc__)
    add_plan_flags(parser)
    parser.add_argument("--devices", type=int, default=4)
    parser.add_argument("--concurrency", type=int, nargs="*", default=[32])
    parser.add_argument("--requests-per-second", type=float, nargs="*", default=[])
    parser.add_argument("--requests", type=int, default=8, help="the least to time for each layout")
    parser.add_argument("--only", default="", help="a pattern for the layouts' names")
    args = parse(parser, model="tiny", draft_model="tiny", devices=2, concurrency=[2], new_tokens=8, only="^(TP|pool)")
    question = question_of(args, args.device, args.devices)
    search = question.search(args.devices)
    goals = {f"{each} requests in flight": Goal(each) for each in args.concurrency}
    goals |= {f"{each:g} requests a second": Goal(None, each) for each in args.requests_per_second}
    tables: dict[str, list[Row]] = {}
    for name, goal in goals.items():
        ranking, _ = search.rank(goal)
        chosen = [each for each in ranking if re.search(args.only, each.layout.name)]
        sustained = (each for each in chosen if each.capacity > (goal.requests_per_second or 0))
        tables[f"{search.hardware.description}, {name}"] = [compare(args, question, each, goal) for each in sustained]
    report(args, tables)


if __name__ == "__main__":
    main()
