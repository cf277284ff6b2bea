"""Loads models and assembles the engine for one device."""

import functools
from collections.abc import Callable

import torch

from runtime.engine.costs import CostCurve, measure_rows
from runtime.engine.depth import DepthController
from runtime.engine.drafters import Drafter, ModelDrafter, NgramDrafter
from runtime.engine.local import LocalEngine
from runtime.engine.lookahead import Lookahead
from runtime.engine.memory import choose_devices, host_store_tokens, kv_blocks
from runtime.engine.options import EngineOptions
from runtime.engine.protocol import EngineStats
from runtime.engine.scheduler import Scheduler
from runtime.engine.swapping import SwappingScheduler, measure_copies
from runtime.engine.trace import Trace
from runtime.kernels import kernels_for
from runtime.kernels.cores import thread_limit
from runtime.model.config import ModelConfig
from runtime.model.decoder import Stage
from runtime.model.describe import load_config
from runtime.model.lora import open_weights
from runtime.model.runner import Runner, computing_on
from runtime.paged_kv.block_pool import BlockPool
from runtime.paged_kv.cache import allocate_cache
from runtime.paged_kv.host_store import HostStore
from runtime.workers.migration import MigratingCache


def config_for(options: EngineOptions, longest: int = 2**31) -> ModelConfig:
    return load_config(options.model, options.dtype, options.max_model_len, longest, options.load_format, options.lora)


def load_runner(
    config: ModelConfig, options: EngineOptions, cache: torch.Tensor, draw_below: int | None = None
) -> Runner:
    """A whole model over `cache`. A draft with more padding in its vocabulary draws only below the target's."""
    stage = Stage(config, open_weights(config, options.load_format, cache.device), kernels_for(cache.device))
    if stage.head and draw_below is not None and draw_below < config.vocab_size:
        stage.head = stage.kernels.first_outputs(stage.head, draw_below)
    return Runner(stage, cache)


def _start_drafter(
    options: EngineOptions, draft: ModelConfig | None, target: Runner, target_cost: Callable[[], CostCurve]
) -> tuple[Drafter | None, int | DepthController]:
    drafter: Drafter | None = NgramDrafter() if options.draft_model == "ngram" else None
    if draft:
        cache = allocate_cache(draft.kv_layout(target.block_size), target.num_blocks, target.device)
        runner = load_runner(draft, options, cache, target.stage.config.vocab_size)
        runner.prepare(options.max_num_seqs, (1, 2), options.enforce_eager)
        pool = BlockPool(target.num_blocks, target.block_size, options.enable_prefix_caching)
        drafter = ModelDrafter(runner, pool, options.max_num_batched_tokens)
    if drafter is None or options.num_speculative_tokens != "auto":
        return drafter, options.max_depth
    draft_cost = measure_rows(runner, options.max_num_batched_tokens) if draft else None
    return drafter, DepthController(options.max_depth, target_cost(), draft_cost)


def start_local(options: EngineOptions, config: ModelConfig, draft: ModelConfig | None, trace: Trace) -> LocalEngine:
    (device,) = choose_devices(options.device)
    size, layout = options.block_size, config.kv_layout(options.block_size)
    weights = {config.name: config.weight_bytes} | ({f"the draft {draft.name}": draft.weight_bytes} if draft else {})
    blocks = kv_blocks(
        options, config, device, weights, sum(each.kv_layout(size).block_bytes for each in (config, draft) if each)
    )
    with computing_on(device):
        swap_cache = None
        if options.host_kv_gb:
            store = HostStore(layout, host_store_tokens(options.host_kv_gb, layout.token_bytes))
            swap_cache = MigratingCache(store, blocks, device, options.dma_placement)
        runner = load_runner(
            config, options, swap_cache.tensor if swap_cache else allocate_cache(layout, blocks, device)
        )
        runner.prepare(options.max_num_seqs, range(1, options.max_depth + 2), options.enforce_eager)
        cost = functools.cache(lambda: measure_rows(runner, options.max_num_batched_tokens))  # only if something asks
        drafter, depth = _start_drafter(options, draft, runner, cost)
        lookahead = Lookahead(1, cost()) if options.lookahead == "on" else None
        pool = BlockPool(blocks, size, options.enable_prefix_caching)
        basics = pool, options.max_num_seqs, options.max_num_batched_tokens, EngineStats(), lookahead
        scheduler = (
            SwappingScheduler(*basics, store, cost(), measure_copies(swap_cache)) if swap_cache else Scheduler(*basics)
        )
    description = f"{device} with {runner.stage.kernels.name} kernels, KV for {blocks * size} tokens"
    if device.type == "cpu":
        description += f", up to {thread_limit()} thread(s)"
    if drafter:
        description += f", drafts from {options.draft_model} at depth {options.num_speculative_tokens}"
    if swap_cache:
        description += f", host KV for {store.num_blocks * size} tokens copied by a {swap_cache.placement}"
    return LocalEngine(runner, scheduler, trace, description, drafter, depth, swap_cache)
