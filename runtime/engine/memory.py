"""Which devices to use, and how much KV fits on them."""

import re
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch

from runtime.engine.options import EngineOptions
from runtime.model.config import ModelConfig
from runtime.model.sampler import LOGIT_ROWS

GB = 2**30
_CPU_DEFAULT_BYTES = 4 * GB
_CGROUP_FILES = (  # version 2, then version 1: the limit, the usage, and where the idle page cache is counted
    ("memory.max", "memory.current", "memory.stat", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_inactive_file"),
)


def choose_devices(spec: str, workers: int = 1) -> list[torch.device]:
    """One device a worker. A bare `cuda` deals the workers out over every GPU."""
    names = [name.strip() for name in spec.split(",")]
    if len(names) not in (1, workers):
        raise ValueError(f"device lists {len(names)} devices for {workers} worker(s)")
    gpus, devices = torch.cuda.device_count(), []
    for worker, name in enumerate(names * (workers // len(names))):
        if not (match := re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", name)):
            raise ValueError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
        if name == "cpu" or (name == "auto" and not gpus):
            devices.append(torch.device("cpu"))
            continue
        index = int(match[1]) if match[1] else worker % max(gpus, 1)
        if index >= gpus:
            raise ValueError(f"device {name} was asked for, but torch {torch.__version__} sees {gpus} GPU(s)")
        if not torch.cuda.is_available():  # the count comes from the driver's tools, which work with any version
            raise ValueError(
                f"torch {torch.__version__} cannot use this GPU, most likely because the NVIDIA driver is too old for "
                f"CUDA {torch.version.cuda}: update the driver, install a torch built for its CUDA, or use device cpu"
            )
        devices.append(torch.device("cuda", index))
    return devices


def first_device(spec: str) -> torch.device:
    return choose_devices(spec.split(",")[0])[0]


def free_host_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Free memory, within the container's limit. Idle page cache counts as free."""
    free = psutil.virtual_memory().available
    for limit_file, usage_file, stat_file, idle_cache in _CGROUP_FILES:
        if (cgroup / limit_file).exists() and (limit := (cgroup / limit_file).read_text().strip()) != "max":
            stat = dict(line.split() for line in (cgroup / stat_file).read_text().splitlines())
            free = min(free, int(limit) - int((cgroup / usage_file).read_text()) + int(stat[idle_cache]))
    return free


def host_store_tokens(gigabytes: float, token_bytes: int) -> int:
    if gigabytes * GB > (free := free_host_bytes()):
        raise ValueError(f"host_kv_gb {gigabytes:g} does not fit in memory: {free / GB:.1f} GB is free")
    return int(gigabytes * GB) // token_bytes


def _working_bytes(config: ModelConfig, options: EngineOptions, device: torch.device) -> int:
    """An upper estimate of a step's activations and logits, and on a GPU of the graphs and library workspaces."""
    experts = config.chosen_experts * (config.expert_size + config.hidden_size)
    per_token = 4 * (max(config.intermediate_size, experts) + config.hidden_size + config.heads * config.head_dim)
    activations = options.max_num_batched_tokens * per_token * config.dtype.itemsize
    if device.type == "cpu":
        return activations
    logits = 4 * LOGIT_ROWS * config.vocab_size * torch.float32.itemsize  # with their logprobs and two temporaries
    return activations + logits + GB // 2


def kv_blocks(
    options: EngineOptions,
    config: ModelConfig,
    device: torch.device,
    weights: dict[str, int],
    block_bytes: int,
    neighbours: Sequence[int] = (),
) -> int:
    """Blocks for a worker that is about to load `weights` (bytes by name).

    `neighbours` has the weight bytes of the other workers on its device. What all the weights leave is shared equally.
    """
    sharers, working = 1 + len(neighbours), _working_bytes(config, options, device)
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        own = sum(weights.values()) + working
        left = int(total * options.gpu_memory_utilization) - own - sum(neighbours) - len(neighbours) * working
        budget = min(free, own + left // sharers)
    else:
        budget = free_host_bytes()
    spare = budget - working
    for name, size in weights.items():
        if size + block_bytes > spare:
            raise ValueError(
                f"{name} does not fit in memory: it needs {size / GB:.2f} GB "
                f"and {device} has {max(spare, 0) / GB:.2f} GB left"
            )
        spare -= size
    if options.kv_cache_tokens is not None:
        blocks = options.kv_cache_tokens // options.block_size
        if blocks * block_bytes > spare:
            most = spare // block_bytes * options.block_size
            raise ValueError(
                f"kv_cache_tokens {options.kv_cache_tokens} does not fit in memory: {device} has room for {most}"
            )
        return blocks
    if device.type == "cpu":
        whole_context = (config.context // options.block_size + 1) * block_bytes
        spare = min(spare // 2 // sharers, max(_CPU_DEFAULT_BYTES // sharers, whole_context))
    # More than every sequence at full length would serve only the prefix cache; it also keeps slots within int32.
    useful = min(
        2 * options.max_num_seqs * (config.context // options.block_size + 1), (2**31 - 1) // options.block_size
    )
    return max(1, min(spare // block_bytes, useful))
