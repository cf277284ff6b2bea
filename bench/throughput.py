"""Prefill and decode tokens/s by batch size, beside other runtimes. Ratios are medians of alternating runs."""

import argparse
import json
import resource
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from bench import peers
from bench.common import (
    SMOL,
    Row,
    ceilings,
    device_of,
    exactly,
    memory_bandwidth,
    model_options,
    model_path,
    parse,
    parser_for,
    prompt_of,
    random_block,
    random_prompts,
    range_of,
    report,
    room_for,
    short_prompts,
)
from runtime import LLM, SamplingParams
from runtime.api.frontend import Frontend
from runtime.engine.config.options import EngineOptions
from runtime.engine.config.target import config_for
from runtime.engine.step_engine import StepEngine
from runtime.executor.in_process import InProcessExecutor
from runtime.model.config import DTYPES
from runtime.model.kv_cache import CacheLayout
from runtime.model.runner import Runner
from runtime.planning.plots import Panel, plot
from runtime.planning.timing import start_decoding

# ik_llama.cpp can repack its weights as it loads them, keep them in huge pages, and merge its experts' gates.
_PEER_SETTINGS = {
    "llama-cpp": ["-fa on", "-fa off"],
    "ik-llama-cpp": ["-fa on -rtr -thp -muge", "-fa off -rtr -thp -muge"],
}


def outrider_seconds(llm: LLM, prompts: list[Row], new_tokens: int) -> tuple[float, float]:
    """Seconds until every request has its first token, and from there to the last."""
    started = time.monotonic()
    results = llm.generate(prompts, exactly(new_tokens))
    first = max(result.metrics.first_token_time or 0 for result in results)
    return first - started, max(result.metrics.finished_time or 0 for result in results) - first


def runner_of(frontend: Frontend) -> Runner:
    assert isinstance(frontend.engine, StepEngine) and isinstance(frontend.engine.executor, InProcessExecutor)
    return frontend.engine.executor.rank.loaded_model.runner


def step_seconds(frontend: Frontend, steps: int) -> float:
    started = time.perf_counter()
    for _ in range(steps):
        frontend.step()
    return (time.perf_counter() - started) / steps


def share_outside_the_model(frontend: Frontend, steps: int) -> float:
    """On a CPU, of a step's time, what is not the layers or the head. On a GPU, that in which it is idle."""
    runner, inside = runner_of(frontend), []
    if runner.device.type == "cuda":
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            step_seconds(frontend, steps)
            torch.cuda.synchronize()
        # From the first launch's start to the last one's end: the host is a step ahead of both.
        spans = [event.time_range for event in profile.events() if event.device_type.name == "CUDA"]
        if not spans:  # the profiler could not start
            return float("nan")
        spans.sort(key=lambda span: span.start)
        idle, reached = 0.0, spans[0].start
        for span in spans:  # they overlap where a kernel is launched early
            idle = idle + max(0, span.start - reached)
            reached = max(reached, span.end)
        return idle / (reached - spans[0].start)

    def timed(run: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*arguments: Any) -> Any:
            started, result = time.perf_counter(), run(*arguments)
            inside.append(time.perf_counter() - started)
            return result

        return wrapper

    with ExitStack() as patches:
        for owner, name in ((runner, "_compute"), (runner.stage, "logits")):
            patches.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        seconds = step_seconds(frontend, steps)
    return 1 - sum(inside) / (seconds * steps)


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.device = args, device_of(args)
        self.options = {
            **model_options(args.model),
            "dtype": args.dtype,
            "device": args.device,
            "enable_prefix_caching": False,
            "quantization": args.quantization,
            "kv_cache_dtype": args.kv_cache_dtype,
        }
        offered = {
            "llama.cpp": (args.llama_cpp, args.llama_cpp_flags),
            "ik_llama.cpp": (args.ik_llama_cpp, args.ik_llama_cpp_flags),
        }
        self.llama_cpps = {
            name: peers.BatchedBench(paths[0], paths[1], flags) for name, (paths, flags) in offered.items() if paths
        }
        self._openvinos: list[peers.OpenVino] = []
        self.config = config_for(EngineOptions(**self.options))

    def openvino(self, prompts: list[list[int]], new: int) -> tuple[float, float]:
        """Seconds of prefill and of decoding, each with whichever properties are faster for it."""
        python, gguf = self.args.openvino
        times = []
        for index, properties in enumerate(self.args.openvino_properties):
            if index == len(self._openvinos):  # only now, so that it does not load while another is timed
                self._openvinos.append(peers.OpenVino(python, gguf, properties))
            times.append(self._openvinos[index].seconds(prompts, new))
        return min(prefill for prefill, _ in times), min(decode for _, decode in times)

    def beside_plain_decoding(self, ours: float, batch: int, context: int, new: int) -> Row:
        """Our tokens/s, and those of each llama.cpp, which prefills one prompt and copies its KV."""
        row = {"decode tokens/s": ours}
        for name, peer in self.llama_cpps.items():
            _, row[f"{name}'s, plain"] = peer.rates(batch, context, new, prefill_once=True)
        return row

    def transformers_models(self, dtype: str) -> dict[str, Any]:
        """With experts, one for each of its ways to run them."""
        load = partial(peers.load_transformers, self.args.model, DTYPES[dtype], self.device)
        if not self.config.experts:
            return {dtype: load()}
        return {f"{dtype}, {way}": load(experts_implementation=way) for way in ("eager", "grouped_mm")}

    def by_batch(self) -> tuple[list[Row], Row]:
        """Also the peak memory, and the time to load."""
        args, config = self.args, self.config
        prompt = args.prompt_tokens
        new = args.new_tokens
        largest = max(args.batches)
        rates: dict[tuple[str, int], list[tuple[float, float]]] = defaultdict(list)
        bandwidths: dict[int, list[float]] = defaultdict(list)

        def record(name: str, batch: int, seconds: tuple[float, float]) -> None:
            rates[name, batch].append((batch * prompt / seconds[0], batch * (new - 1) / seconds[1]))

        # One forward takes every prompt, as the peers' do, so that the decode time is of decoding alone.
        limits = {"max_num_seqs": largest, "max_num_batched_tokens": largest * prompt}
        started = time.monotonic()
        with LLM(**self.options, **limits, kv_cache_tokens=room_for(config, largest, prompt + new + 32)) as llm:
            loading = time.monotonic() - started
            outrider_seconds(llm, random_prompts(1, prompt), 2)  # a warm-up
            peak = 0
            models: dict[str, Any] = {}
            for _ in range(args.repeats):
                for batch in sorted(args.batches, reverse=True):
                    prompts = random_prompts(batch, prompt)
                    record("outrider", batch, outrider_seconds(llm, prompts, new))
                    if not peak:  # before anything else takes memory
                        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
                        for name in [args.dtype] if args.transformers is None else args.transformers:
                            models |= self.transformers_models(name)
                    bandwidths[batch].append(memory_bandwidth(self.device, args.tiny))
                    for name, peer in self.llama_cpps.items():
                        rates[name, batch].append(peer.rates(batch, prompt, new))
                    ids = [each["prompt_token_ids"] for each in prompts]
                    if args.openvino:
                        record("OpenVINO GenAI", batch, self.openvino(ids, new))
                    for name, model in models.items():
                        record(f"transformers {name}", batch, peers.transformers_seconds(model, ids, new))

        rows: list[Row] = []
        for (name, batch), runs in sorted(rates.items(), key=lambda item: item[0][1]):
            prefill, decode = (statistics.median(column) for column in zip(*runs, strict=True))
            row = {"runtime": name, "batch": batch, "prefill tokens/s": prefill, "decode tokens/s": decode}
            if name == "outrider":
                kv = batch * (prompt + new / 2) * config.kv_layout(1).token_bytes
                step_bytes = config.layers * config.layer_bytes + config.head_bytes + kv
                if batch == 1 or not config.experts:  # else the bytes depend on the routing
                    row["GB/s"] = decode / batch * step_bytes / 1e9
                    row["share of memory bandwidth"] = row["GB/s"] * 1e9 / statistics.median(bandwidths[batch])
            else:
                for column, phase in enumerate(("prefill", "decode")):
                    pairs = zip(rates["outrider", batch], runs, strict=True)
                    ratios = [ours[column] / theirs[column] for ours, theirs in pairs]
                    row |= {f"outrider's {phase} ×": statistics.median(ratios), f"{phase} range": range_of(ratios)}
            rows.append(row)
        kv = largest * CacheLayout(config, 1).request_bytes(prompt + new)
        sizes = {"peak host GB": peak / 1e9, "weights GB": config.weight_bytes / 1e9, "KV in use GB": kv / 1e9}
        return rows, sizes | {"seconds to load": loading}

    def long_context(self, batch: int, context: int) -> Row:
        """Prefill would take minutes on a CPU, so each request's own KV is filled with random values instead."""
        new = self.args.new_tokens
        room = room_for(self.config, batch, context + new + 32)
        options = EngineOptions(**self.options, max_num_seqs=batch, kv_cache_tokens=room)
        with closing(Frontend(options)) as frontend:
            frontend.engine.scheduler.max_tokens = batch * context  # type: ignore[attr-defined]  # all start together
            runner = runner_of(frontend)
            with torch.inference_mode(), mock.patch.object(runner, "_compute"):
                runner.cache.blocks[:] = random_block(runner.cache.blocks)
                start_decoding(frontend, random_prompts(batch, context), exactly(new + 3))
            ours = batch / step_seconds(frontend, new)
        return {"batch": batch, "context": context} | self.beside_plain_decoding(ours, batch, context, new)

    def speculation(self) -> Row:
        """One request at a time, on real prompts if there are any: random tokens would say nothing of acceptance."""
        args, new = self.args, 8 if self.args.tiny else 96
        rows = short_prompts(args.prompts, args.draft_prompts) if args.prompts else random_prompts(2, 16)
        with LLM(**self.options, draft_model=model_path(args.draft_model), kv_cache_tokens=1024) as llm:
            pairs = [
                self.beside_plain_decoding((new - 1) / outrider_seconds(llm, [prompt_of(row)], new)[1], 1, 16, 16)
                for row in rows
            ]
        means = {name: statistics.harmonic_mean(pair[name] for pair in pairs) for name in pairs[0]}
        return {"draft": args.draft_model, "prompts": len(rows), "new tokens": new} | means

    def long_prompt(self, tokens: int) -> Row:
        """Its rate of prefill over a short prompt's, which is timed before and after it."""
        short, ratios = self.args.prompt_tokens, []
        with LLM(**self.options, kv_cache_tokens=room_for(self.config, 1, tokens + 32)) as llm:

            def rate(length: int, prompts: int) -> float:
                seconds = sum(outrider_seconds(llm, random_prompts(1, length), 1)[0] for _ in range(prompts))
                return prompts * length / seconds

            rate(short, 1)  # a warm-up
            for _ in range(self.args.repeats):
                before, long, after = rate(short, 4), rate(tokens, 1), rate(short, 4)
                ratios.append(long / statistics.harmonic_mean([before, after]))
        return {"tokens": tokens, f"rate over that of {short}": statistics.median(ratios), "range": range_of(ratios)}

    def peer_versions(self) -> Row:
        versions = {"transformers": version("transformers")}
        versions |= {name: peer.version() for name, peer in self.llama_cpps.items()}
        if self.args.openvino:
            versions["OpenVINO GenAI"] = peers.openvino_version(self.args.openvino[0])
        return versions

    def overhead(self) -> Row:
        batch, steps = max(self.args.batches), self.args.new_tokens
        params = SamplingParams(temperature=0.8, top_p=0.9, seed=0, max_tokens=steps + 5, ignore_eos=True)
        room = room_for(self.config, batch, steps + 32)
        options = EngineOptions(**self.options, max_num_seqs=batch, kv_cache_tokens=room)
        with closing(Frontend(options)) as frontend:
            start_decoding(frontend, random_prompts(batch, 4), params)
            return {"batch": batch, "share of a step": share_outside_the_model(frontend, steps)}


def arguments() -> argparse.Namespace:
    parser = parser_for(__doc__, plots=True)
    parser.add_argument("--model", default=SMOL.format("360M"), help="a checkpoint, or a bundled shape")
    parser.add_argument("--dtype", default="bfloat16", choices=DTYPES)
    parser.add_argument("--quantization", choices=("int8", "int4"))
    parser.add_argument("--kv-cache-dtype", default="auto", choices=("auto", "int8"))
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--long", type=int, nargs=2, metavar=("BATCH", "CONTEXT"), help="also decode at this context")
    parser.add_argument("--long-prompt", type=int, metavar="TOKENS", help="also prefill one prompt of this length")
    parser.add_argument("--draft-model", help="also decode one request at a time with this draft")
    parser.add_argument("--prompts", type=Path, help="for the draft: JSON Lines with messages")
    parser.add_argument("--draft-prompts", type=int, default=8, help="how many of them")
    parser.add_argument(
        "--transformers", nargs="*", choices=DTYPES, help="its dtypes; default: ours; none leaves it out"
    )
    for peer, settings in _PEER_SETTINGS.items():
        parser.add_argument(f"--{peer}", type=Path, nargs=2, metavar=("LLAMA_BATCHED_BENCH", "GGUF"))
        parser.add_argument(f"--{peer}-flags", nargs="+", default=settings, help="its best of these counts")
    parser.add_argument("--openvino", type=Path, nargs=2, metavar=("ITS_PYTHON", "GGUF"))
    parser.add_argument(
        "--openvino-properties",
        type=json.loads,
        nargs="+",
        default=[{}, {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "32"}],
        help="JSON objects; its best of these counts",
    )
    tiny = {"model": "tiny", "dtype": "float32", "batches": [1, 4], "prompt_tokens": 16, "new_tokens": 4, "repeats": 1}
    return parse(parser, **tiny, long=[2, 64], long_prompt=64, draft_model="tiny")


def main() -> None:
    args = arguments()
    bench = Bench(args)
    rows, memory = bench.by_batch()
    tables = {
        "Ceilings": [ceilings(bench.device, bench.config.dtype, args.tiny)],
        "Peers": [bench.peer_versions()],
        "Memory": [memory],
        f"{args.model} in {bench.config.precision}, {args.prompt_tokens} + {args.new_tokens} tokens": rows,
        "Outside the model, with top-p": [bench.overhead()],
    }
    if args.long:
        tables["Long context"] = [bench.long_context(*args.long)]
    if args.long_prompt:
        tables["A long prompt"] = [bench.long_prompt(args.long_prompt)]
    if args.draft_model:
        tables["With a draft"] = [bench.speculation()]
    report(args, tables)
    plot(
        args.plot,
        [
            Panel(f"{Path(args.model).name}: {phase}", rows, "batch", f"{phase} tokens/s", "runtime")
            for phase in ("decode", "prefill")
        ],
        log_x=True,
    )


if __name__ == "__main__":
    main()
