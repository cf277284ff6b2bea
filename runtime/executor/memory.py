"""How much memory there is, and how much KV fits in it."""

import resource
from collections.abc import Sequence
from typing import NamedTuple

import psutil
import torch

from runtime import cgroups
from runtime.executor.spec import Limits
from runtime.model.config import ModelConfig
from runtime.model.sampling.sampler import LOGIT_ROWS

GB = 2**30
_CPU_DEFAULT_BYTES = 4 * GB


def free_host_bytes() -> int:
    """Free memory, within the limits of this process's cgroups."""
    return int(min(psutil.virtual_memory().available, cgroups.free_bytes()))


def free_process_bytes() -> int:
    """Free memory, within what `ulimit -v` and `ulimit -d` still allow this one process."""
    usage = psutil.Process().memory_info()
    free = free_host_bytes()
    for kind, used in ((resource.RLIMIT_AS, usage.vms), (resource.RLIMIT_DATA, usage.data)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            free = min(free, limit - used)
    return free


def host_store_tokens(gigabytes: float, token_bytes: int, free_bytes: int) -> int:
    """At least one, so that a store that is too small is refused rather than left out."""
    if gigabytes * GB > free_bytes:
        raise ValueError(
            f"host_kv_gb {gigabytes:g} does not fit in memory: a replica has {free_bytes / GB:.1f} GB free"
        )
    return max(1, int(gigabytes * GB) // token_bytes)


class MemoryInfo(NamedTuple):
    """A device's memory, in bytes."""

    name: str
    free: int
    card_total: int | None  # None on a CPU


def memory_of(device: torch.device) -> MemoryInfo:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return MemoryInfo(
            str(device), free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device), total
        )
    return MemoryInfo(str(device), free_process_bytes(), None)


def device_bytes(device: torch.device, gpu_memory_utilization: float, sharers: int = 1) -> int:
    """What one worker could have. On a CPU, `sharers` divide the memory."""
    _, free, total = memory_of(device)
    return int(total * gpu_memory_utilization) if total else min(free, free_host_bytes() // sharers)


def working_bytes(config: ModelConfig, tokens: int, on_a_gpu: bool) -> int:
    """An upper estimate of a step's activations and logits, and on a GPU of the graphs and library workspaces."""
    experts = config.chosen_experts * (config.expert_size + config.hidden_size)
    mixer = max(config.sizes["queries"], config.sizes["delta_keys"] + config.sizes["delta_values"])
    per_token = 4 * (max(config.intermediate_size, experts + config.shared_expert_size) + config.hidden_size + mixer)
    activations = tokens * per_token * config.dtype.itemsize
    if not on_a_gpu:
        return activations
    logits = 4 * LOGIT_ROWS * config.vocab_size * torch.float32.itemsize  # with their logprobs and two temporaries
    # A quantised prefill expands one matrix at a time to floats, once in the graphs and once outside them.
    widest = 2 * max(config.intermediate_size, config.shared_expert_size, mixer) * config.hidden_size
    dequantised = 2 * widest * config.dtype.itemsize if config.weight_type else 0
    # The graphs keep their activations, beside a draft's or an eager forward's. One set is at most 3/4 of the bound.
    return 3 * activations // 2 + logits + dequantised + GB // 2


def kv_blocks(
    limits: Limits,
    config: ModelConfig,
    room: MemoryInfo,
    weights: dict[str, int],
    block_bytes: int,
    neighbours: Sequence[int] = (),
    state_blocks: int = 0,
    kv_groups: int = 1,
) -> int:
    """The blocks in each cache group with KV, for a worker that is about to load `weights` (bytes by name).

    `neighbours` has the weight bytes of the other workers on its device. What all the weights leave is shared equally.
    A request of a recurrent model needs `state_blocks` beside its KV.
    """
    sharers, total = 1 + len(neighbours), room.card_total
    working = working_bytes(config, limits.max_num_batched_tokens, on_a_gpu=total is not None)
    budget = room.free
    if total is not None:
        allowed = int(total * limits.gpu_memory_utilization / limits.sharing_replicas)
        own = sum(weights.values()) + working
        of_neighbours = sum(neighbours) + len(neighbours) * working
        budget = min(budget, own + (allowed - own - of_neighbours) // sharers)
    spare = budget - working
    for name, size in weights.items():
        if size + (1 + state_blocks) * block_bytes > spare:
            raise ValueError(
                f"{name} does not fit in memory: it needs {size / GB:.2f} GB "
                f"and {room.name} has {max(spare, 0) / GB:.2f} GB left"
            )
        spare -= size
    if limits.kv_cache_tokens is not None:
        blocks = limits.kv_cache_tokens // limits.block_size + state_blocks
        if blocks * block_bytes > spare:
            most = (spare // block_bytes - state_blocks) * limits.block_size
            raise ValueError(
                f"kv_cache_tokens {limits.kv_cache_tokens} does not fit in memory: {room.name} has room for {most}"
            )
        return blocks
    longest_request = config.context // limits.block_size + 1 + state_blocks
    if total is None:
        sharers *= limits.sharing_replicas
        spare = min(spare // 2 // sharers, max(_CPU_DEFAULT_BYTES // sharers, longest_request * block_bytes))
    # More than every sequence at full length would serve only the prefix cache; it also keeps slots within int32.
    useful = min(2 * limits.max_num_seqs * longest_request, (2**31 - 1) // limits.block_size // kv_groups)
    return max(1 + state_blocks, min(spare // block_bytes, useful))
