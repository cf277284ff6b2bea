"""PP, TP, SP and selective SP at equal KV memory (Spexis figures 4 to 8), and adapter accuracy (Tables 3 and 4)."""

import argparse
import itertools
import statistics
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from bench import pipeline_pace
from bench.common import (
    SMOL,
    Row,
    is_emulated,
    model_options,
    parse,
    parser_for,
    prompt_of,
    random_prompts,
    read_prompts,
    report,
    short_prompts,
)
from bench.pace import with_tokenizer
from runtime import SamplingParams
from runtime.api.frontend import Frontend
from runtime.api.request import Request
from runtime.engine.config.groups import SCRIPTED
from runtime.engine.config.options import EngineOptions
from runtime.engine.config.target import config_for
from runtime.model.chunk import LENGTH_THRESHOLDS
from runtime.pipeline.adapter import AdapterConfig
from runtime.pipeline.engine import PipelineEngine
from runtime.pipeline.scheduler import PipelineScheduler, Results
from runtime.pipeline.selection import tokens_per_tick
from runtime.pipeline.splitting import allowed_splits
from runtime.planning.layouts import Layout
from runtime.planning.plots import Panel, plot
from runtime.planning.profile import Profile, tick_name
from runtime.planning.profiled import ProfiledHardware
from runtime.planning.profiler import Profiler
from runtime.planning.search import Adapter, Search
from runtime.planning.serving import Workload
from runtime.planning.timing import ENDLESS, median_curve, start_decoding, time_steps, time_ticks
from runtime.training.distil import accuracy_report
from runtime.training.lengths import calibrate, precision_and_recall

SECTIONS = ("throughput", "latency", "breakdown", "accuracy", "steady", "arrivals")
_CONTEXT = 80  # about that of the short prompts while they are timed


class Decoding(NamedTuple):
    seconds: float
    steps: int
    tokens: int
    accuracy: float  # the share of the verified drafts that were accepted


def measure_decoding(frontend: Frontend, prompts: Sequence[Any], seconds: float, least_steps: int) -> Decoding:
    """Times decoding for about `seconds`, from when every prompt is past its prefill."""
    requests = start_decoding(frontend, prompts, ENDLESS)
    sequences = [request.samples[0].sequence for request in requests]

    def counts() -> torch.Tensor:
        return torch.tensor(
            [(each.committed, each.speculation.accepted_tokens, each.speculation.verified_drafts) for each in sequences]
        ).sum(0)

    before = counts()
    elapsed, steps = time_steps(frontend, requests, seconds, least_steps)
    tokens, accepted, verified = (counts() - before).tolist()
    return Decoding(elapsed, steps, tokens, accepted / max(verified, 1))


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.config = config_for(EngineOptions(**model_options(args.model)))
        self.base = EngineOptions(**model_options(args.model), device=args.device, kv_cache_tokens=args.kv_tokens)
        self.adapter = AdapterConfig.read(args.adapter) if args.adapter else None
        if is_emulated(args):
            emulated = {"model": with_tokenizer(args.model), "scripted_acceptance": args.acceptance}
            emulated["emulated_slowdown"] = args.slowdown
            self.base = replace(self.base, kv_cache_tokens=None, **emulated)
            args.adapter = SCRIPTED
        self.modes = {"PP": replace(self.base, pipeline_parallel_size=args.stages)}
        if args.stages == 1:
            self.modes = {"one device": self.base}
            return
        if (1, args.stages) in allowed_splits(self.config, args.stages) and args.shards:
            self.modes["TP"] = replace(self.base, tensor_parallel_size=args.stages)
        if args.adapter:
            drops = (
                {"SP": 0.0} | ({"SP, auto": "auto"} if is_emulated(args) else {}) | {"selective SP": args.drop_ratio}
            )
            for name, drop in drops.items():
                self.modes[name] = replace(self.modes["PP"], adapter=args.adapter, drop_ratio=drop, lookahead="off")

    def prompts(self, count: int) -> list[dict[str, Any]]:
        rows = short_prompts(self.args.prompts, count) if self.args.prompts else random_prompts(count, 32)
        return list(map(prompt_of, rows))

    def predicted(self, profile: Profile, options: EngineOptions, batch: int, accuracy: float) -> float:
        hardware = ProfiledHardware(profile, self.config, None, options.ranks, _CONTEXT)
        layout = Layout(tuple(hardware.devices), 1, options.pipeline_parallel_size, options.tensor_parallel_size)
        if options.adapter:
            layout = layout._replace(adapter=options.adapter, drop=float(options.drop_ratio))
        adapter = Adapter(str(options.adapter), None, {layout.drop: accuracy})
        return Search(hardware, self.config, Workload(_CONTEXT, 2), None, adapter).decoding_rate(layout, batch)

    def throughput(self) -> list[Row]:
        """Steady decoding, beside what `runtime.plan` predicts from other batch sizes and the accuracy seen here.

        It predicts twice: from a profile taken first, and from one whose passes alternate with the measurements.
        The two differ by how much the machine's own speed has drifted.
        """
        args, rows = self.args, []
        unlimited = replace(self.base, kv_cache_tokens=None)
        earlier = Profiler(unlimited, self.config, args.stages, _CONTEXT, args.seconds).measure(None, args.adapter)
        for name, options in {"one process": self.base, **self.modes}.items():
            passes, rounds = [], []
            profiled = replace(options, drop_ratio=0.0) if options.adapter else options  # as `runtime.plan` does
            with closing(Frontend(options)) as frontend, closing(Frontend(profiled)) as twin:
                for _ in range(args.repeats):
                    passes.append(time_ticks(twin, earlier.context, args.seconds / 2))
                    rounds.append([measure_decoding(frontend, self.prompts(n), args.seconds, 24) for n in args.batches])
            stages, shards = options.pipeline_parallel_size, options.tensor_parallel_size
            drop = float(options.drop_ratio) if options.adapter else None
            # One process is profiled on its share of the cores, but here it has them all.
            layout = tick_name(stages, shards, drop is not None)
            if options.ranks == 1:
                earlier.ticks[layout] = earlier.ticks.get("all cores", earlier.ticks[layout])
            alternating = replace(earlier, ticks=earlier.ticks | {layout: median_curve(passes)})
            for batch, runs in zip(args.batches, zip(*rounds, strict=True), strict=True):
                tick = statistics.median(run.seconds / run.steps for run in runs)
                tokens = statistics.fmean(run.tokens / run.steps for run in runs)
                accuracy = statistics.fmean(run.accuracy for run in runs)
                row: Row = {"mode": name, "batch": batch, "tokens/s": tokens / tick, "tick ms": 1e3 * tick}
                row["tokens a tick"] = tokens
                if drop is not None:
                    row |= {"accuracy": accuracy, "by equation 2": tokens_per_tick(batch, stages, accuracy, drop)}
                for which, profile in (("first", earlier), ("alternating", alternating)):
                    row["predicted tokens/s"] = predicted = self.predicted(profile, options, batch, accuracy)
                    row[f"error %, {which}"] = 100 * (predicted / row["tokens/s"] - 1)
                rows.append(row)
        return rows

    def serve(
        self, frontend: Frontend, prompts: Sequence[Any], new_tokens: int, arrivals: Iterable[float]
    ) -> list[Request]:
        """Greedy requests, to their natural ends."""
        params = itertools.repeat(SamplingParams(temperature=0, max_tokens=new_tokens))
        return pipeline_pace.serve(frontend, prompts, params, arrivals)

    def steady(self) -> list[Row]:
        return pipeline_pace.steady(self.args, self.modes)

    def arrivals(self) -> list[Row]:
        modes = {name: each for name, each in self.modes.items() if name not in ("TP", "SP, auto")}
        return pipeline_pace.arrivals(self.args, modes)

    def latency(self) -> list[Row]:
        rows = []
        for name, options in self.modes.items():
            with closing(Frontend(replace(options, enable_prefix_caching=False))) as frontend:
                for rate in self.args.rates:
                    prompts = self.prompts(self.args.requests // 2)
                    arrivals = pipeline_pace.poisson(rate)
                    requests = self.serve(frontend, prompts, self.args.new_tokens // 4, arrivals)
                    rows.append(
                        {"mode": name, "requests/s": rate, "ms a token": pipeline_pace.normalised_latency(requests)}
                    )
        return rows

    def breakdown(self) -> list[Row]:
        """With KV memory short: each technique added in turn."""
        modes = {name: options for name, options in self.modes.items() if name != "TP"}
        best = list(modes.values())[-1]
        modes["+ lookahead from max_tokens"] = replace(best, lookahead="on")
        if self.adapter and self.adapter.length_cutoffs:
            modes["+ length predictor"] = replace(best, lookahead="on")
        rows, expected = [], None
        for name, options in modes.items():
            with closing(Frontend(replace(options, kv_cache_tokens=self.args.short_kv_tokens))) as frontend:
                engine = frontend.engine
                if isinstance(engine, PipelineEngine) and "max_tokens" in name:
                    engine.pipeline.length_rules = ()
                requests = self.serve(
                    frontend, self.prompts(self.args.requests), self.args.new_tokens, itertools.repeat(0)
                )
                stats = frontend.stats()
                outputs = [request.output().outputs[0] for request in requests]
            expected = expected or outputs
            row = {"mode": name, "tokens/s": stats["generated_tokens"] / stats["elapsed_s"], "ticks": stats["ticks"]}
            row |= {
                "preemptions": stats["preemptions"],
                "recomputed tokens": stats["recomputed_tokens"],
                "same output": outputs == expected,
            }
            rows.append(row | {"natural endings": sum(output.finish_reason == "stop" for output in outputs)})
        return rows

    def accuracy(self) -> tuple[list[Row], list[Row]]:
        """Every prompt of the file, greedy, with no draft dropped."""
        assert self.adapter is not None
        rows = read_prompts(self.args.prompts) if self.args.prompts else self.prompts(8)
        made: dict[tuple[object, int], Any] = {}  # the last draft for a position is the one on the true tokens

        def record(pipeline: PipelineScheduler, end_tick: Callable[[Results], Any], results: Results) -> Any:
            advanced = end_tick(results)
            first = pipeline.batches[0]
            for item in first.work:
                if not item.stale and (draft := first.drafts.get(item.sequence)):
                    adapters = [each[draft.index] if each else () for each in results.drafts]
                    made[item.sequence, item.chunk.end] = adapters, (draft.token, draft.logprob)
            return advanced

        options = replace(self.modes["SP"], lookahead="on", kv_cache_tokens=None, max_num_batched_tokens=256)
        limit = 72 if self.args.tiny else self.args.new_tokens
        with closing(Frontend(options)) as frontend:
            assert isinstance(frontend.engine, PipelineEngine)
            pipeline: Any = frontend.engine.pipeline
            pipeline.end_tick = partial(record, pipeline, pipeline.end_tick)
            requests = self.serve(frontend, list(map(prompt_of, rows)), limit, itertools.repeat(0))
        sequences = [request.samples[0].sequence for request in requests]
        cases = [(each, at) for each in sequences for at in range(each.prompt_len, each.committed)]

        accuracies = []
        for which, name in enumerate(("the adapter alone", "with prompt lookup, as served")):
            right = torch.tensor([each.tokens[at] == made[each, at][which][0] for each, at in cases])
            figures = accuracy_report(right, torch.tensor([made[case][which][1] for case in cases]))
            kept = figures.pop("accuracy after dropping the least confident")
            accuracies.append({"drafts": name, **figures, **{f"dropping {drop}": kept[drop] for drop in kept}})
        lengths = []
        for index, (tokens, cutoff) in enumerate(zip(LENGTH_THRESHOLDS, self.adapter.length_cutoffs, strict=False)):
            # Near the token limit only the endings are known, and counting those alone would flatter precision.
            known = [(each, at) for each, at in cases if each.max_len - at > tokens]
            scores = torch.tensor([made[case][0][2][index] for case in known])
            truth = torch.tensor([each.committed - at <= tokens for each, at in known], dtype=torch.bool)
            precision, recall = precision_and_recall(scores, truth, cutoff)
            _, best = precision_and_recall(scores, truth, calibrate(scores, truth, 0.7))
            row = {"ends within": tokens, "precision": precision, "recall": recall, "true cases": int(truth.sum())}
            lengths.append(row | {"recall at precision 0.7, with hindsight": best})
        return accuracies, lengths


def main() -> None:
    parser = parser_for(__doc__, plots=True)
    parser.add_argument("--model", default=SMOL.format("135M"), help="a checkpoint, or a bundled shape")
    parser.add_argument("--adapter", help="from outrider train; without one, only PP and TP run")
    parser.add_argument("--stages", type=int, default=2, help="and TP's shards, where the model allows that many")
    parser.add_argument("--prompts", type=Path, help="JSON Lines with messages; default: random tokens")
    parser.add_argument(
        "--sections", nargs="+", choices=SECTIONS, help="default: the first three; on emulated cards, steady"
    )
    parser.add_argument("--shards", action=argparse.BooleanOptionalAction, default=True, help="also run TP")
    parser.add_argument("--slowdown", type=float, help="of emulated cards")
    parser.add_argument("--acceptance", type=float, default=0.7, help="scripted, on emulated cards")
    parser.add_argument("--prompt-tokens", type=int, default=256, help="in the last two sections")
    parser.add_argument("--penalties", action="store_true", help="in the steady section")
    parser.add_argument("--arrival-seconds", type=float, default=20, help="for which requests go on arriving")
    parser.add_argument("--drop-ratio", type=float, default=0.3)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 6, 12, 24])
    parser.add_argument("--seconds", type=float, default=0.6, help="of decoding for each batch size")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--rates", type=float, nargs="+", default=[1, 2, 4], help="arrivals a second")
    parser.add_argument("--requests", type=int, default=24)
    parser.add_argument("--new-tokens", type=int, default=192)
    parser.add_argument("--kv-tokens", type=int, default=16384)
    parser.add_argument("--short-kv-tokens", type=int, default=1024)
    tiny = {"batches": [2], "seconds": 0.02, "repeats": 1, "rates": [100], "requests": 4, "new_tokens": 16}
    args = parse(parser, model="tiny", short_kv_tokens=96, prompt_tokens=16, arrival_seconds=0.04, **tiny)
    args.sections = args.sections or (["steady"] if is_emulated(args) else SECTIONS[:3])
    if is_emulated(args) and set(args.sections) - {"steady", "arrivals"}:
        parser.error("emulated cards run only the steady and arrivals sections")
    if "accuracy" in args.sections and not args.adapter:
        parser.error("the accuracy section needs --adapter")
    bench, tables = Bench(args), {}
    for section in args.sections:
        if section == "accuracy":
            tables["accuracy"], tables["remaining length"] = bench.accuracy()
        else:
            tables[section] = getattr(bench, section)()
    report(args, tables)
    panels = [
        ("Steady decoding", "throughput", "batch", "tokens/s"),
        ("What a tick gives", "throughput", "batch", "tokens a tick"),
        ("Predicted against measured", "throughput", "tokens/s", "predicted tokens/s"),
        ("Latency under arrivals", "latency", "requests/s", "ms a token"),
        ("Steady decoding, whole engine", "steady", "batch", "tokens/s"),
        ("Latency with little KV", "arrivals", "requests/s", "ms a token"),
    ]
    label = ", emulated" if is_emulated(args) else ""
    if drawn := [
        Panel(title + label, tables[section], x, y, "mode") for title, section, x, y in panels if section in tables
    ]:
        plot(args.plot, drawn)


if __name__ == "__main__":
    main()
