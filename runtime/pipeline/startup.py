"""Splits a model into stages, and assembles the pipeline's engine."""

import os

from runtime.engine.measuring import measure_keys
from runtime.engine.startup import EngineBuilder, ReplicaConfig
from runtime.executor.spec import AdapterSpec
from runtime.model.kv_cache import CacheLayout
from runtime.pipeline.adapter import WEIGHTS_FILE, AdapterConfig
from runtime.pipeline.engine import PipelineEngine
from runtime.pipeline.scheduler import PipelineScheduler
from runtime.pipeline.selection import Selector
from runtime.pipeline.splitting import split_beside_a_draft, split_layers

_TYPICAL_AUTO_DEPTH = 2


def _split(replica: ReplicaConfig, adapter: AdapterConfig | None) -> list[int]:
    options = replica.options
    config = replica.config
    stages = options.pipeline_parallel_size
    depth = _TYPICAL_AUTO_DEPTH if options.num_speculative_tokens == "auto" else replica.max_depth
    layers = split_beside_a_draft(config, stages, options.tensor_parallel_size, replica.draft, depth)
    if adapter:
        adapter.check(config, options.load_format, stages)
        if (cells := CacheLayout(config, options.block_size).cells) and stages > cells.positions:
            raise ValueError(f"{config.name} is recurrent, so it can speculate over at most {cells.positions} stages")
        layers = split_layers(config, stages, drafting=True, first=adapter.exit_layer)
    return [len(each) for each in layers]


def start_pipeline(replica: ReplicaConfig) -> PipelineEngine:
    options = replica.options
    stages = options.pipeline_parallel_size
    adapter = None
    if options.adapter and options.emulated:
        adapter = AdapterConfig.scripted(replica.config, stages)
    elif options.adapter:
        adapter = AdapterConfig.read(options.adapter, replica.config.files)
    stage_layers = _split(replica, adapter)
    length_rules = list(zip(adapter.length_cutoffs, adapter.length_precisions, strict=True)) if adapter else []
    looks_ahead = options.lookahead == "on" or (options.lookahead is None and bool(length_rules))
    tunes_drop = adapter is not None and options.drop_ratio == "auto"
    adapter_spec = None
    if adapter:
        weights_file = os.path.join(str(options.adapter), WEIGHTS_FILE)
        draft_vocab_size = replica.config.as_drafter(options.draft_vocab_size).covered_tokens
        predicts_lengths = looks_ahead and bool(length_rules)
        adapter_spec = AdapterSpec(weights_file, adapter.like_layer, predicts_lengths, draft_vocab_size)

    with EngineBuilder(replica, stage_layers=stage_layers, adapter=adapter_spec) as builder:
        costs = builder.costs if looks_ahead or tunes_drop else None
        if tunes_drop:  # A dropped row saves the reading of its context too.
            positions = min(replica.config.context, builder.executor.loaded.kv_tokens)
            builder.costs.key_seconds = measure_keys(builder.executor, positions)
        selector = Selector(stages, None if tunes_drop else float(options.drop_ratio), costs) if adapter else None
        pipeline = PipelineScheduler(builder.scheduler(looks_ahead), stages, selector, length_rules)
        description = f"layers split {'+'.join(map(str, stage_layers))}, {builder.describe()}"
        if adapter:
            description += f", speculating with drop ratio {options.drop_ratio}"
        if looks_ahead:
            description += ", lookahead on"
        return PipelineEngine(builder.executor, pipeline, builder.recorder, description, costs)
