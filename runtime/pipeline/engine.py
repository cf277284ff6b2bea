"""The engine for a model split over processes: it drives the ranks tick by tick."""

import time
from dataclasses import asdict

from runtime.engine.costs import CostCurve
from runtime.engine.lookahead import Lookahead
from runtime.engine.memory import choose_devices
from runtime.engine.options import EngineOptions
from runtime.engine.protocol import EngineStats
from runtime.engine.scheduler import Scheduler
from runtime.engine.sequence import Sequence
from runtime.engine.trace import Trace
from runtime.errors import EngineError
from runtime.model.chunk import draws_from_message
from runtime.model.config import ModelConfig
from runtime.paged_kv.block_pool import BlockPool
from runtime.pipeline.adapter import AdapterConfig
from runtime.pipeline.layout import check_shards, split_layers
from runtime.pipeline.rendezvous import Ranks, torchrun_rank
from runtime.pipeline.schedule import PipelineSchedule
from runtime.pipeline.second_opinion import SecondOpinion
from runtime.pipeline.selection import Selector
from runtime.workers.channel import worker_timeout


class PipelineEngine:
    def __init__(self, options: EngineOptions, config: ModelConfig, trace: Trace) -> None:
        stages, self._shards, self._trace = options.pipeline_parallel_size, options.tensor_parallel_size, trace
        check_shards(config, self._shards)
        if torchrun_rank() is None:
            choose_devices(options.device, options.ranks)  # refuses a bad list before any process starts
        adapter = AdapterConfig.read(options.adapter) if options.adapter else None
        layers = split_layers(config, stages)
        if adapter:
            adapter.check(config, options.load_format, stages)
            layers = split_layers(config, stages, drafting=True, first=adapter.exit_layer)
        length_rules = list(zip(adapter.length_cutoffs, adapter.length_precisions, strict=True)) if adapter else []
        looks_ahead = options.lookahead == "on" or (options.lookahead is None and bool(length_rules))
        tunes_drop = adapter is not None and options.drop_ratio == "auto"
        sizes = [1, 4, 16, 64] if looks_ahead or tunes_drop else []  # of the ticks to time
        settings = {
            "options": asdict(options),
            "config": asdict(config),
            "layers": [(each.start, each.stop) for each in layers],
            "predict_length": looks_ahead and bool(length_rules),
            "adapter_like_layer": adapter and adapter.like_layer,
            "measure": sizes,
            "timeout": worker_timeout(),
        }
        self._ranks = Ranks(options.ranks, settings)
        try:
            ready = self._ranks.collect(set(range(options.ranks)), starting=True)
        except BaseException:
            self._ranks.close()
            raise
        _, blocks, _, how = ready[0]
        self._tick_cost = lookahead = selector = None
        if sizes:
            curves = [CostCurve(message[2]) for message in ready.values()]
            self._tick_cost = CostCurve((rows, max(curve(rows) for curve in curves)) for rows in sizes)
            lookahead = Lookahead(stages, self._tick_cost) if looks_ahead else None
        if adapter:
            selector = Selector(stages, None if tunes_drop else float(options.drop_ratio), self._tick_cost)

        self.stats = EngineStats()
        pool = BlockPool(blocks, options.block_size, options.enable_prefix_caching)
        self.scheduler = Scheduler(pool, options.max_num_seqs, options.max_num_batched_tokens, self.stats, lookahead)
        self.schedule = PipelineSchedule(self.scheduler, stages, selector, length_rules, SecondOpinion())
        self.capacity, self.concurrency = self.scheduler.capacity, options.max_num_seqs
        self.description = (
            f"layers split {'+'.join(str(len(each)) for each in layers)}, {self._shards} shard(s) each, "
            f"on {how}, KV for {self.capacity} tokens"
        )
        if adapter:
            self.description += f", speculating with drop ratio {options.drop_ratio}"
        if lookahead:
            self.description += ", lookahead on"
        self._between_ticks = True
        self._failure: EngineError | None = None  # met while removing a sequence, for the next step to report

    def add(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        if self._failure is None:
            try:
                self._drain()
            except EngineError as error:
                self._failure = error

    def step(self) -> list[Sequence]:
        if self._failure:
            raise self._failure
        advanced = self._tick()
        self._drain()
        return advanced

    def _drain(self) -> None:
        """An idle engine gets no steps, and a send that NCCL cannot match spins on the GPU until it times out."""
        while self.schedule.in_transit and not (self.scheduler.running or self.scheduler.waiting):
            self._tick()

    def _tick(self) -> list[Sequence]:
        self._between_ticks, started = False, time.monotonic()
        commands, shards = self.schedule.begin_tick(), self._shards
        busy = [stage for stage, command in enumerate(commands) if command.chunks or command.incoming_rows]
        for stage in busy:
            for shard in range(shards):
                self._ranks.send(stage * shards + shard, "tick", *commands[stage])
        replies = self._ranks.collect({stage * shards for stage in busy})
        self._between_ticks = True
        rows = [sum(len(chunk.tokens) for chunk in command.chunks) for command in commands]
        results = {}
        for stage in busy:
            _, results[stage], seconds = replies[stage * shards]
            # It starts on this machine's clock, since ranks may be on others.
            self._trace.span(f"stage {stage}", "forward", started, seconds, tokens=rows[stage])
        only_decoding = sum(rows) == sum(len(command.chunks) for command in commands) > 0
        if self._tick_cost and only_decoding:
            self._tick_cost.observe(max(rows), time.monotonic() - started)
        draws = [draws_from_message(each) for each in results.pop(len(commands) - 1, None) or ()]
        return self.schedule.end_tick(results.get(0), draws)

    def close(self) -> None:
        self._ranks.close(orderly=self._between_ticks)
