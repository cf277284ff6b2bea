"""What a deployment's speed is predicted from: step times measured on real engines, kept in a versioned file."""

import json
import logging
import statistics
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from runtime.api.frontend import Frontend, Prompt
from runtime.api.request import Request
from runtime.engine.costs import CostCurve
from runtime.engine.memory import first_device, free_host_bytes
from runtime.engine.options import EngineOptions
from runtime.engine.params import SamplingParams
from runtime.kernels.cores import thread_limit
from runtime.model.config import ModelConfig
from runtime.pipeline.adapter import AdapterConfig
from runtime.pipeline.layout import allowed_splits
from runtime.stored import Format, check_types

logger = logging.getLogger(__name__)
_FORMAT = Format("outrider-profile", version=1)
PROFILED_BATCHES = (1, 4, 16, 64)
_PASSES = 3  # over the batch sizes, so that a slow spell of the machine does not bend the curve


@dataclass
class Profile:
    model: str
    shape: list[int]  # to tell whether it is for the model at hand
    hardware: str
    device_bytes: int
    devices: int  # that the machine had
    cpu_threads: int  # of one "device" on a CPU; 0 on GPUs
    context: int
    prefill_seconds: float  # a token, on one device
    draft_model: str | None = None
    # A tick's (rows, seconds), by `tick_name`; also "draft", and on a CPU "all cores".
    ticks: dict[str, list[tuple[float, float]]] = field(default_factory=dict)

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(_FORMAT.stamp(asdict(self))) + "\n")

    @classmethod
    def read(cls, path: Path) -> "Profile":
        stored = _FORMAT.read(path)
        check_types(stored, cls.__annotations__, path)
        try:
            profile = cls(**stored)
            for points in (profile.ticks[tick_name(1, 1)], *profile.ticks.values()):
                CostCurve.checked(points)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a valid profile: {error!r}") from error
        return profile


def shape_of(config: ModelConfig) -> list[int]:
    return [config.layers, config.layer_bytes, config.head_bytes]


def tick_name(stages: int, shards: int, speculating: bool = False) -> str:
    return f"{'SP' if speculating else 'PP'}{stages} TP{shards}"


class Decoding(NamedTuple):
    seconds: float
    steps: int
    tokens: int
    accuracy: float | None  # of the drafts verified meanwhile


def start_decoding(frontend: Frontend, prompts: Sequence[Prompt], params: SamplingParams) -> list[Request]:
    """Submits the prompts, and steps until every one is past its prefill."""
    requests = [frontend.prepare(prompt, params) for prompt in prompts]
    for request in requests:
        frontend.submit(request)
    while not all(request.samples[0].tokens > 1 or not request.unfinished for request in requests):
        frontend.step()
    return requests


def measure_decoding(frontend: Frontend, prompts: Sequence[Prompt], seconds: float, least_steps: int) -> Decoding:
    """Steady decoding: from when every prompt is in, for about `seconds`."""
    requests = start_decoding(frontend, prompts, SamplingParams(temperature=0, max_tokens=None, ignore_eos=True))
    sequences = [request.samples[0].sequence for request in requests]

    def counts() -> torch.Tensor:
        return torch.tensor(
            [(each.committed, each.speculation.accepted_tokens, each.speculation.verified_drafts) for each in sequences]
        ).sum(0)

    before, started, steps = counts(), time.perf_counter(), 0
    while not steps or (
        (steps < least_steps or time.perf_counter() - started < seconds) and frontend.live_samples == len(requests)
    ):
        frontend.step()
        steps += 1
    elapsed, (tokens, accepted, verified) = time.perf_counter() - started, (counts() - before).tolist()
    for request in requests:
        frontend.abort(request)
    frontend.step()
    return Decoding(elapsed, steps, tokens, accepted / verified if verified else None)


def time_ticks(frontend: Frontend, context: int, seconds: float) -> dict[float, float]:
    """A tick's seconds by its rows. A lone request in a pipeline counts as a fraction of a row."""
    options, vocab = frontend.options, frontend.config.vocab_size
    micro_batches = 1 if options.adapter else options.pipeline_parallel_size
    batches = sorted({1, *(rows * micro_batches for rows in PROFILED_BATCHES)})
    # A shared prompt spares a CPU minutes of prefill, but shared KV is read faster. A GPU can afford the truth.
    shared = first_device(options.device).type == "cpu"
    shared |= 2 * batches[-1] * context > frontend.engine.capacity
    own_tokens = (index % vocab for index in range(batches[-1]))
    prompts = [{"prompt_token_ids": [1 if shared else own] * context + [own]} for own in own_tokens]
    runs = {batch / micro_batches: measure_decoding(frontend, prompts[:batch], seconds, 4) for batch in batches}
    return {rows: run.seconds / run.steps for rows, run in runs.items()}


def median_curve(passes: Sequence[dict[float, float]]) -> list[tuple[float, float]]:
    return [(rows, statistics.median(each[rows] for each in passes)) for rows in passes[0]]


def _prefill_seconds(frontend: Frontend, tokens: int) -> float:
    tokens = min(tokens, frontend.config.context - 1)
    started = time.perf_counter()
    frontend.submit(
        frontend.prepare(
            {"prompt_token_ids": [(2 + index) % frontend.config.vocab_size for index in range(tokens)]},
            SamplingParams(max_tokens=1),
        )
    )
    while frontend.busy:
        frontend.step()
    return (time.perf_counter() - started) / tokens


def describe_devices(options: EngineOptions, wanted: int) -> tuple[str, int, int]:
    """The hardware in words, the bytes that a device may use, and how many of the `wanted` devices are here."""
    device = first_device(options.device)
    if device.type == "cpu":
        present = min(wanted, thread_limit())
        return f"{thread_limit()} CPU threads", free_host_bytes() // present, present
    present = min(wanted, torch.cuda.device_count())
    memory = int(torch.cuda.mem_get_info(device)[1] * options.gpu_memory_utilization)
    return f"{present} × {torch.cuda.get_device_name(device)}", memory, present


def measure_profile(
    options: EngineOptions,
    config: ModelConfig,
    devices: int,
    context: int,
    draft: str | None,
    adapter: str | None,
    seconds: float = 1.0,
) -> Profile:
    """Runs each layout of `devices` that this machine can, for `seconds` a batch size.

    On a CPU, a device is a share of the cores.
    """
    device, threads = first_device(options.device), thread_limit()
    on_cpu = device.type == "cpu"
    context = max(1, min(context, config.context // 2) // options.block_size) * options.block_size
    hardware, memory, present = describe_devices(options, devices)
    profile = Profile(
        config.name, shape_of(config), hardware, memory, present, threads // present * on_cpu, context, 0.0, draft
    )

    def measure(name: str, own_threads: int, **changes: Any) -> float:
        logger.info("profiling %s", name)
        batch = PROFILED_BATCHES[-1] * changes.get("pipeline_parallel_size", 1)
        torch.set_num_threads(own_threads)
        try:
            with closing(Frontend(replace(options, max_num_seqs=batch, **changes))) as frontend:
                profile.ticks[name] = median_curve(
                    [time_ticks(frontend, context, seconds / _PASSES) for _ in range(_PASSES)]
                )
                return _prefill_seconds(frontend, 256 if on_cpu else 2048) if frontend.options.ranks == 1 else 0.0
        finally:
            torch.set_num_threads(threads)

    one = {"device": str(device)}
    if config.weight_bytes > memory:
        raise ValueError(
            f"profiling runs {config.name} on one device, where it does not fit; pass --profile from a larger one"
        )
    profile.prefill_seconds = measure(tick_name(1, 1), profile.cpu_threads or threads, **one)
    if draft:
        measure("draft", profile.cpu_threads or threads, model=draft, lora=None, **one)
    if on_cpu and present > 1:
        measure("all cores", threads, **one)
    if present > 1:
        for stages, shards in allowed_splits(config, present):
            split = {"pipeline_parallel_size": stages, "tensor_parallel_size": shards}
            measure(tick_name(stages, shards), threads, **split)
            if adapter and AdapterConfig.read(adapter).stages == stages:
                measure(tick_name(stages, shards, True), threads, adapter=adapter, drop_ratio=0.0, **split)
    return profile
