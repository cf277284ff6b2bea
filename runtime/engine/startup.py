"""Loads models and assembles the engine for one device."""

import torch

from runtime.engine.costs import measure_rows
from runtime.engine.depth import DepthController
from runtime.engine.drafters import Drafter, ModelDrafter, NgramDrafter
from runtime.engine.local import LocalEngine
from runtime.engine.memory import choose_devices, kv_blocks
from runtime.engine.options import EngineOptions
from runtime.engine.protocol import EngineStats
from runtime.engine.scheduler import Scheduler
from runtime.engine.trace import Trace
from runtime.kernels import kernels_for
from runtime.model.config import ModelConfig
from runtime.model.decoder import Stage
from runtime.model.runner import Runner, computing_on
from runtime.model.weights import open_weights
from runtime.paged_kv.block_pool import BlockPool
from runtime.paged_kv.cache import allocate_cache


def load_runner(config: ModelConfig, options: EngineOptions, cache: torch.Tensor, draw_below: int | None = None) -> Runner:
    """A whole model over `cache`. A draft with more padding in its vocabulary draws only below the target's."""
    stage = Stage(config, open_weights(config, options.load_format, cache.device), kernels_for(cache.device))
    if stage.head and draw_below is not None and draw_below < config.vocab_size:
        stage.head = stage.kernels.first_outputs(stage.head, draw_below)
    return Runner(stage, cache)


def start_local(options: EngineOptions, config: ModelConfig, draft: ModelConfig | None, trace: Trace) -> LocalEngine:
    (device,) = choose_devices(options.device)
    size, depth = options.block_size, options.max_depth
    weights = {config.name: config.weight_bytes} | ({f"the draft {draft.name}": draft.weight_bytes} if draft else {})
    block_bytes = sum(model.kv_layout(size).block_bytes for model in (config, draft) if model)
    blocks = kv_blocks(options, config, device, weights, block_bytes)

    def new_pool() -> BlockPool:
        return BlockPool(blocks, size, options.enable_prefix_caching)

    with computing_on(device):
        runner = load_runner(config, options, allocate_cache(config.kv_layout(size), blocks, device))
        runner.prepare(options.max_num_seqs, range(1, depth + 2), options.enforce_eager)
        drafter: Drafter | None = NgramDrafter() if options.draft_model == "ngram" else None
        draft_runner = None
        if draft:
            cache = allocate_cache(draft.kv_layout(size), blocks, device)
            draft_runner = load_runner(draft, options, cache, config.vocab_size)
            draft_runner.prepare(options.max_num_seqs, (1, 2), options.enforce_eager)
            drafter = ModelDrafter(draft_runner, new_pool(), options.max_num_batched_tokens)
        controller = None
        if drafter and options.num_speculative_tokens == "auto":
            rows = min(options.max_num_seqs * (depth + 1), options.max_num_batched_tokens)
            draft_curve = measure_rows(draft_runner, rows) if draft_runner else None
            controller = DepthController(depth, measure_rows(runner, rows), draft_curve)
    scheduler = Scheduler(new_pool(), options.max_num_seqs, options.max_num_batched_tokens, EngineStats())
    description = f"{device} with {runner.stage.kernels.name} kernels, KV for {blocks * size} tokens"
    if drafter:
        description += f", drafts from {options.draft_model} at depth {options.num_speculative_tokens}"
    return LocalEngine(runner, scheduler, trace, description, drafter, controller or depth)
