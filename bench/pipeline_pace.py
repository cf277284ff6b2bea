"""The sections of `bench.pipeline` that are meant for a GPU's pace: on emulated cards, or on real ones."""

import argparse
import itertools
import random
import statistics
import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from bench.common import Row, random_prompts
from bench.pace import median_pace
from runtime import SamplingParams
from runtime.api.frontend import Frontend
from runtime.api.request import Request
from runtime.engine.config.options import EngineOptions
from runtime.pipeline.selection import tokens_per_tick
from runtime.planning.emulated import EmulatedHardware
from runtime.planning.hardware import Step
from runtime.planning.layouts import Layout


def serve(
    frontend: Frontend, prompts: Sequence[Any], params: Iterable[SamplingParams], arrivals: Iterable[float]
) -> list[Request]:
    """Runs requests to their ends; each arrives that many seconds from now."""
    requests = [frontend.intake.prepare(*pair) for pair in zip(prompts, params, strict=False)]
    started = frontend.now()
    for request, arrival in zip(requests, arrivals, strict=False):
        request.metrics.arrival_time = started + arrival
        while (wait := started + arrival - frontend.now()) > 0:
            if frontend.busy:
                frontend.step()
            else:
                time.sleep(wait * frontend.slowdown)
        frontend.submit(request)
    while frontend.busy:
        frontend.step()
    return requests


def poisson(rate: float) -> Iterable[float]:
    return itertools.accumulate(map(random.Random(0).expovariate, itertools.repeat(rate)))


def normalised_latency(requests: Sequence[Request]) -> float:
    """The mean of each request's milliseconds, from its arrival, over its tokens."""
    return 1e3 * statistics.fmean(
        ((each.metrics.finished_time or 0) - each.metrics.arrival_time) / each.samples[0].tokens for each in requests
    )


def _allowed(frontend: Frontend, batch: int, context: int) -> float:
    """Tokens a second at full batches, if the slowest stage never waited."""
    options, stages = frontend.options, frontend.options.pipeline_parallel_size
    hardware = EmulatedHardware(options, frontend.config, None, options.ranks)
    layout = Layout(tuple(hardware.devices), 1, stages, options.tensor_parallel_size, adapter=options.adapter)
    model = hardware.target(layout, layout.devices)
    if options.adapter:
        tokens = tokens_per_tick(batch, stages, options.scripted_acceptance or 0)
        return tokens / max(model.stage_seconds(Step(batch, context)))
    return batch / stages / max(model.stage_seconds(Step(batch // stages, context)))


def steady(args: argparse.Namespace, modes: dict[str, EngineOptions]) -> list[Row]:
    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.2} if args.penalties else {}
    params = SamplingParams(max_tokens=1024, ignore_eos=True, **penalties)  # type: ignore[arg-type]
    rows: list[Row] = []
    first_rates: dict[int, float] = {}
    for name, options in modes.items():
        with closing(Frontend(replace(options, max_num_seqs=max(args.batches)))) as frontend:
            for batch in args.batches:
                pace, spread = median_pace(frontend, batch, args.prompt_tokens, params, args.seconds, args.repeats)
                row: Row = {"mode": name, "batch": batch, "tokens/s": pace.tokens_per_second, "range": spread}
                first_rate = first_rates.setdefault(batch, pace.tokens_per_second)
                row |= {"busy": pace.busy_share, "over the first mode": pace.tokens_per_second / first_rate}
                if options.emulated and not (options.adapter and options.drop_ratio):
                    allowed = _allowed(frontend, batch, int(pace.context))
                    row |= {"the devices allow": allowed, "share of that": pace.tokens_per_second / allowed}
                rows.append(row)
    return rows


def arrivals(args: argparse.Namespace, modes: dict[str, EngineOptions]) -> list[Row]:
    """Poisson arrivals with KV short. Each answer's length is its `max_tokens`, so lookahead knows it exactly."""
    modes = modes | {"+ lookahead": replace(list(modes.values())[-1], lookahead="on")}
    rows = []
    for name, options in modes.items():
        for rate in args.rates:
            count = max(2, round(rate * args.arrival_seconds))
            draw = random.Random(0)
            lengths = [draw.randint(args.new_tokens // 8, args.new_tokens) for _ in range(count)]
            params = (SamplingParams(temperature=0, max_tokens=length, ignore_eos=True) for length in lengths)
            short = replace(options, kv_cache_tokens=args.short_kv_tokens, enable_prefix_caching=False)
            with closing(Frontend(short)) as frontend:
                requests = serve(frontend, random_prompts(count, args.prompt_tokens), params, poisson(rate))
                stats = frontend.stats()
            row = {"mode": name, "requests/s": rate, "ms a token": normalised_latency(requests)}
            row |= {"tokens/s": stats["generated_tokens"] / stats["elapsed_s"]}
            rows.append(row | {"preemptions": stats["preemptions"], "recomputed tokens": stats["recomputed_tokens"]})
    return rows
