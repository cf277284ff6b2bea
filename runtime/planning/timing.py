"""Times a running engine's ticks."""

import statistics
import time
from collections.abc import Sequence

from runtime.api.frontend import Frontend
from runtime.api.intake import Prompt
from runtime.api.request import Request
from runtime.executor.devices import first_device
from runtime.model.sampling.params import SamplingParams

PROFILED_BATCHES = (1, 4, 16, 64)
ENDLESS = SamplingParams(temperature=0, max_tokens=None, ignore_eos=True)


def start_decoding(frontend: Frontend, prompts: Sequence[Prompt], params: SamplingParams) -> list[Request]:
    """Submits the prompts, and steps until every one is past its prefill."""
    requests = [frontend.intake.prepare(prompt, params) for prompt in prompts]
    for request in requests:
        frontend.submit(request)
    while not all(request.samples[0].tokens > 1 or not request.unfinished for request in requests):
        frontend.step()
    return requests


def time_steps(frontend: Frontend, requests: Sequence[Request], seconds: float, least_steps: int) -> tuple[float, int]:
    """Steps for about `seconds`, or until a request ends, and aborts the requests. Returns the seconds and steps."""
    started = time.perf_counter()
    steps = 0
    while True:
        frontend.step()
        steps += 1
        is_enough = steps >= least_steps and time.perf_counter() - started >= seconds
        if is_enough or frontend.live_samples != len(requests):
            break
    elapsed = time.perf_counter() - started
    for request in requests:
        frontend.abort(request)
    frontend.step()
    return elapsed, steps


def time_ticks(frontend: Frontend, context: int, seconds: float) -> dict[float, float]:
    """Measures a tick's seconds by its rows. A lone request in a pipeline counts as a fraction of a row."""
    options = frontend.options
    micro_batches = 1 if options.adapter else options.pipeline_parallel_size
    batches = sorted({1, *(rows * micro_batches for rows in PROFILED_BATCHES)})
    # A shared prompt spares a CPU minutes of prefill, but shared KV is read faster. A GPU has distinct prompts.
    shared = first_device(options.device).type == "cpu"
    shared |= 2 * batches[-1] * context > frontend.engine.kv_tokens
    own_tokens = (index % frontend.config.vocab_size for index in range(batches[-1]))
    prompts = [{"prompt_token_ids": [1 if shared else own] * context + [own]} for own in own_tokens]
    ticks = {}
    for batch in batches:
        elapsed, steps = time_steps(frontend, start_decoding(frontend, prompts[:batch], ENDLESS), seconds, 4)
        ticks[batch / micro_batches] = elapsed / steps
    return ticks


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
