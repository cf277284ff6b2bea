"""Times a running engine's ticks."""

import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch

from runtime.api.frontend import Frontend
from runtime.api.intake import Prompt
from runtime.api.request import Request
from runtime.executor.devices import first_device
from runtime.model.sampling.params import SamplingParams

PROFILED_BATCHES = (1, 4, 16, 64)


class Decoding(NamedTuple):
    seconds: float
    steps: int
    tokens: int
    accuracy: float | None  # the share of the verified drafts that were accepted


def start_decoding(frontend: Frontend, prompts: Sequence[Prompt], params: SamplingParams) -> list[Request]:
    """Submits the prompts, and steps until every one is past its prefill."""
    requests = [frontend.intake.prepare(prompt, params) for prompt in prompts]
    for request in requests:
        frontend.submit(request)
    while not all(request.samples[0].tokens > 1 or not request.unfinished for request in requests):
        frontend.step()
    return requests


def measure_decoding(frontend: Frontend, prompts: Sequence[Prompt], seconds: float, least_steps: int) -> Decoding:
    """Times decoding for about `seconds`, from when every prompt is past its prefill."""
    requests = start_decoding(frontend, prompts, SamplingParams(temperature=0, max_tokens=None, ignore_eos=True))
    sequences = [request.samples[0].sequence for request in requests]

    def counts() -> torch.Tensor:
        return torch.tensor(
            [(each.committed, each.speculation.accepted_tokens, each.speculation.verified_drafts) for each in sequences]
        ).sum(0)

    before = counts()
    started = time.perf_counter()
    steps = 0
    while True:
        frontend.step()
        steps += 1
        is_enough = steps >= least_steps and time.perf_counter() - started >= seconds
        if is_enough or frontend.live_samples != len(requests):
            break
    elapsed = time.perf_counter() - started
    tokens, accepted, verified = (counts() - before).tolist()
    for request in requests:
        frontend.abort(request)
    frontend.step()
    return Decoding(elapsed, steps, tokens, accepted / verified if verified else None)


def time_ticks(frontend: Frontend, context: int, seconds: float) -> dict[float, float]:
    """Measures a tick's seconds by its rows. A lone request in a pipeline counts as a fraction of a row."""
    options = frontend.options
    micro_batches = 1 if options.adapter else options.pipeline_parallel_size
    batches = sorted({1, *(rows * micro_batches for rows in PROFILED_BATCHES)})
    # A shared prompt spares a CPU minutes of prefill, but shared KV is read faster. A GPU has distinct prompts.
    shared = first_device(options.device).type == "cpu"
    shared |= 2 * batches[-1] * context > frontend.engine.capacity
    own_tokens = (index % frontend.config.vocab_size for index in range(batches[-1]))
    prompts = [{"prompt_token_ids": [1 if shared else own] * context + [own]} for own in own_tokens]
    runs = {batch / micro_batches: measure_decoding(frontend, prompts[:batch], seconds, 4) for batch in batches}
    return {rows: run.seconds / run.steps for rows, run in runs.items()}


def median_curve(passes: Sequence[dict[float, float]]) -> list[tuple[float, float]]:
    return [(rows, statistics.median(each[rows] for each in passes)) for rows in passes[0]]


def spread_of(passes: Sequence[dict[float, float]]) -> float:
    """The mean over all points of half the range of a point's times, as a share of their median."""
    times = ([each[rows] for each in passes] for rows in passes[0])
    return statistics.fmean((max(each) - min(each)) / 2 / statistics.median(each) for each in times)


def prefill_seconds(frontend: Frontend, tokens: int) -> float:
    tokens = min(tokens, frontend.config.context - 1)
    prompt = [(2 + index) % frontend.config.vocab_size for index in range(tokens)]
    started = time.perf_counter()
    start_decoding(frontend, [prompt], SamplingParams(max_tokens=1))
    return (time.perf_counter() - started) / tokens
