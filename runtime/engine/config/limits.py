"""How large a batch may be. The defaults grow with the GPU's memory."""

from typing import NamedTuple

from runtime.engine.config.options import EngineOptions
from runtime.executor.devices import ReplicaPlacement, card_bytes
from runtime.executor.memory import GB, working_bytes
from runtime.executor.spec import Limits
from runtime.model.config import ModelConfig


class BatchSize(NamedTuple):
    least_card_bytes: int
    sequences: int
    tokens: int


LEAST_BATCH = BatchSize(0, 128, 2048)
# The default batches are listed largest first. The first two are vLLM's, for an H100 and for smaller cards.
_BATCHES = BatchSize(70 * GB, 1024, 16384), BatchSize(20 * GB, 256, 8192), LEAST_BATCH
_MOST_WORKING_SHARE = 1 / 8  # Activations may take this share of what the weights leave. The rest is for KV.


def _default_batch(
    options: EngineOptions, target: ModelConfig, draft: ModelConfig | None, site: ReplicaPlacement, device: str
) -> BatchSize:
    """The default batch on one device. A pool's is small: its workers hold two, and requests wait for whole ones."""
    total = card_bytes(device)
    if total is None or options.pooled:
        return LEAST_BATCH
    sharers = site.sharing_replicas * list(site.devices).count(device)
    weights = target.weight_bytes // options.ranks + (draft.weight_bytes if draft else 0)
    spare = total * options.gpu_memory_utilization / sharers - weights
    for batch in _BATCHES:
        fits = working_bytes(target, batch.tokens, on_a_gpu=True) <= _MOST_WORKING_SHARE * spare
        if fits and total >= batch.least_card_bytes:
            return batch
    return LEAST_BATCH


def limits_of(options: EngineOptions, config: ModelConfig, draft: ModelConfig | None, site: ReplicaPlacement) -> Limits:
    """A replica's limits. Every rank runs the same batches, so the device with the least room sets their size."""
    # Under torchrun, the other ranks' GPUs may be in other machines, where they cannot be asked.
    devices = site.devices[:1] if site.torchrun_ranks and not options.emulated else site.devices
    default = min(_default_batch(options, config, draft, site, device) for device in devices)
    return Limits(
        block_size=options.block_size,
        max_num_seqs=options.max_num_seqs or default.sequences,
        max_num_batched_tokens=options.max_num_batched_tokens or default.tokens,
        kv_cache_tokens=options.kv_cache_tokens,
        gpu_memory_utilization=options.gpu_memory_utilization,
        sharing_replicas=site.sharing_replicas,
    )
