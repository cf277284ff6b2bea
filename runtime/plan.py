"""Predicts the speed and latency of each way to run a model on some devices, and prints the command for the best."""

import argparse
import json
import math
import re
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from runtime.api.flags import Parser, add_flags, given, run_command
from runtime.checks import check_integer, check_number
from runtime.engine.config.options import EngineOptions
from runtime.model.shapes import bundled_shape
from runtime.planning.plots import check_outputs

_OPTIONS = (
    "model", "dtype", "device", "load_format", "max_model_len", "gpu_memory_utilization", "lora", "quantization",
    "kv_cache_dtype", "revision", "max_num_batched_tokens", "scripted_drafts", "emulated_slowdown",
)  # fmt: skip
_USUAL_CONCURRENCY = 32
_MOST_DEVICES = 4096


def _check(arguments: argparse.Namespace) -> None:
    def flag(name: str) -> str:
        return f"--{name.replace('_', '-')}"

    values = {name: value for name, value in vars(arguments).items() if value is not None}
    for name in values.keys() & {"devices", "concurrency", "prompt_tokens", "new_tokens"}:
        check_integer(flag(name), values[name], 1, _MOST_DEVICES if name == "devices" else 2**31)
    for name in values.keys() & {"first_token_ms", "token_ms", "requests_per_second"}:
        check_number(flag(name), values[name], 1e-6, 1e9)
    if "acceptance" in values:
        check_number("--acceptance", arguments.acceptance, 0, 1)
    check_outputs(arguments.save_profile, arguments.plot)
    if not (arguments.devices or arguments.requests_per_second or "," in values.get("device", "")):
        raise ValueError("give --devices; or --requests-per-second, to be told how many are needed")


def shared_options(arguments: argparse.Namespace, options: EngineOptions, acceptance: float) -> dict[str, Any]:
    """The options that the commands for all layouts share."""
    from runtime.executor.devices import listed_devices

    shared = given(arguments, EngineOptions)
    names = listed_devices(options.device)
    if len(set(names)) == 1 and "device" in shared:
        shared["device"] = names[0]  # One name suits a layout with any number of workers.
    if arguments.devices != 1 and re.fullmatch(r"cuda:\d+", options.device):  # That GPU stood in for several like it.
        del shared["device"]
    if options.emulated and (arguments.draft or arguments.adapter_folder):
        shared["scripted_acceptance"] = acceptance
    return shared


def _plan(arguments: argparse.Namespace) -> int:
    _check(arguments)
    if getattr(arguments, "device", "").startswith("emulated:") or bundled_shape(arguments.model):
        arguments.load_format = getattr(arguments, "load_format", "dummy")
    options = EngineOptions(**given(arguments, EngineOptions))
    if folder := arguments.adapter_folder:
        replace(options, adapter=folder, pipeline_parallel_size=2)  # This refuses an adapter that cannot run here.
    from runtime.planning.advice import Plan, cards_needed, refuse_impossible_limits
    from runtime.planning.question import Question
    from runtime.planning.search import Goal

    limits = [math.inf if each is None else each / 1e3 for each in (arguments.first_token_ms, arguments.token_ms)]
    has_rate_or_limit = arguments.requests_per_second or min(limits) < math.inf
    concurrency = arguments.concurrency or (None if has_rate_or_limit else _USUAL_CONCURRENCY)
    goal = Goal(concurrency, arguments.requests_per_second, *limits)
    question = Question(
        options,
        arguments.prompt_tokens,
        arguments.new_tokens,
        arguments.draft,
        arguments.adapter_folder,
        arguments.acceptance,
        arguments.profile,
        arguments.save_profile,
    )
    search, fewest = question.search_for(goal, arguments.devices)
    ranking, left_out = search.rank(goal)
    try:
        if not ranking:
            raise ValueError(f"{options.model} and one request do not fit on {search.hardware.description}")
        refuse_impossible_limits(ranking, goal)
    except ValueError as error:
        for each in fewest:  # More cards may do what these cannot.
            error.add_note(cards_needed(each, arguments.requests_per_second))
        raise
    shared = shared_options(arguments, options, search.workload.acceptance)
    program = "outrider generate" if sys.argv[0].startswith("outrider ") else "python -m runtime.generate"
    plan = Plan(search, goal, ranking, left_out, fewest, shared, program)
    if arguments.plot:
        plan.draw(arguments.plot)
    print(json.dumps(plan.as_json(), indent=1) if arguments.json else plan.as_text())
    return 0


def main() -> None:
    parser = Parser("runtime.plan", __doc__)
    parser.add_argument(
        "--devices", type=int, help="GPUs, or shares of a CPU's cores; default: those listed, or as many as are needed"
    )
    parser.add_argument("--draft-model", dest="draft", help="also consider speculation and pools with this draft")
    parser.add_argument(
        "--adapter", dest="adapter_folder", help="also consider speculative parallelism with this adapter"
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--profile", type=Path, help="read a saved profile, and measure nothing")
    source.add_argument("--save-profile", type=Path, help="save what is measured here")
    parser.add_argument("--json", action="store_true", help="print every layout, as one JSON object")
    parser.add_argument("--plot", type=Path, help="draw throughput against each request's speed into this image")
    load = parser.add_argument_group("The load")
    load.add_argument("--prompt-tokens", type=int, default=128, help="of a typical request (default: 128)")
    load.add_argument("--new-tokens", type=int, default=128, help="of a typical request (default: 128)")
    load.add_argument("--concurrency", type=int, help="requests always in flight (default: 32, with no limit or rate)")
    load.add_argument("--requests-per-second", type=float, help="requests arrive at random, at this rate")
    load.add_argument("--first-token-ms", type=float, help="a limit on the mean time to a request's first token")
    load.add_argument("--token-ms", type=float, help="a limit on the mean time between its later tokens")
    load.add_argument(
        "--acceptance",
        type=float,
        help="the draft model's, as a job's summary gives it; on emulated cards, an adapter's too (default: 0.7)",
    )
    add_flags(parser, EngineOptions, "engine", only=_OPTIONS)
    run_command(partial(_plan, parser.parse_command()))


if __name__ == "__main__":
    main()
