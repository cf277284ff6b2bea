"""How much memory there is, and how much KV fits in it."""

import resource
from typing import NamedTuple

import psutil
import torch

from runtime import cgroups
from runtime.executor.spec import ExecutorSpec, RankPlacement
from runtime.model.config import ModelConfig
from runtime.model.kv_cache import CacheLayout
from runtime.model.loading.checkpoint import EMBEDDING, HEAD
from runtime.model.sampling.sampler import LOGIT_ROWS
from runtime.model.sharding import shard_config

GB = 2**30
LEAST_SHARE_TO_SAVE = 0.05  # An embedding stays on the GPU unless it takes more than this share of the room for KV.
_MOST_SLOTS = 2**31 - 1  # Slots are int32.
_CPU_DEFAULT_BYTES = 4 * GB


def free_host_bytes() -> int:
    """The host's free memory, within the limits of this process's cgroups."""
    return int(min(psutil.virtual_memory().available, cgroups.free_bytes()))


def free_process_bytes() -> int:
    """The host's free memory, within what `ulimit -v` and `ulimit -d` still allow this one process."""
    usage = psutil.Process().memory_info()
    free = free_host_bytes()
    for kind, used in ((resource.RLIMIT_AS, usage.vms), (resource.RLIMIT_DATA, usage.data)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            free = min(free, limit - used)
    return free


def host_store_tokens(gigabytes: float, token_bytes: int, free_bytes: int) -> int:
    """The tokens that a host store holds. It is at least 1, so that too small a store is refused and not left out."""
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
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return MemoryInfo(str(device), free + cached, total)
    return MemoryInfo(str(device), free_process_bytes(), None)


def device_bytes(device: torch.device, gpu_memory_utilization: float, sharers: int = 1) -> int:
    """The memory that one worker could have. On a CPU, `sharers` divide the memory."""
    _, free, total = memory_of(device)
    return int(total * gpu_memory_utilization) if total else min(free, free_host_bytes() // sharers)


def working_bytes(config: ModelConfig, tokens: int, on_a_gpu: bool) -> int:
    """An upper estimate of a step's activations and logits, and on a GPU of the graphs and library workspaces."""
    layers = config.distinct_layers
    attention = max(each.sizes["queries"] for each in layers)
    recurrent = max(each.sizes["delta_keys"] + each.sizes["delta_values"] for each in layers)
    mixer = max(attention, recurrent)
    inner = max(each.intermediate_size for each in layers)
    shared = max(each.shared_expert_size for each in layers)
    experts = config.chosen_experts * (config.expert_size + config.hidden_size)
    per_token = 4 * (max(inner, experts + shared) + config.hidden_size + mixer + config.layers * config.per_layer_size)
    activations = tokens * per_token * config.dtype.itemsize
    if not on_a_gpu:
        return activations
    # The logits have their logprobs and two temporaries beside them.
    logits = 4 * LOGIT_ROWS * config.vocab_size * torch.float32.itemsize
    # A quantised prefill expands one matrix at a time to floats, once in the graphs and once outside them.
    widest = 2 * max(inner, shared, mixer) * config.hidden_size
    dequantised = 2 * widest * config.dtype.itemsize if config.weight_type else 0
    # The graphs keep their activations, beside a draft's or an eager forward's. One set is at most 3/4 of the bound.
    return 3 * activations // 2 + logits + dequantised + GB // 2


class MemoryPlan:
    """What one rank will hold, and how much KV that leaves room for. Nothing has to be loaded to know it."""

    def __init__(self, spec: ExecutorSpec, placement: RankPlacement, room: MemoryInfo) -> None:
        self._spec = spec
        self._placement = placement
        self._room = room
        self._shard = shard_config(spec.model, spec.shards)
        self.layers = spec.layers_of(placement.rank // spec.shards)
        self.draft = spec.draft if placement.rank == 0 else None
        self.adapter = spec.adapter if placement.rank < spec.shards else None
        adapter_like = self.adapter.like_layer if self.adapter else None
        # All shards have room for features, so that their blocks are alike in a host store.
        feature_bytes = spec.head.feature_bytes if spec.head and self.layers.stop == spec.model.layers else 0
        self.layout = CacheLayout(self._shard, spec.limits.block_size, self.layers, adapter_like, feature_bytes)
        # A first stage that drafts also holds a head, so an untied embedding may stay in host memory (Spexis, section
        # 6). That adds to every tick, so it is done only where it gains a fair share of KV.
        self.embedding_on_host = False
        if self.adapter and not spec.model.tied_head and spec.shards == 1 and room.card_total:
            spare = room.free - self._stage_bytes()
            self.embedding_on_host = spec.model.embedding_bytes > LEAST_SHARE_TO_SAVE * spare

    def _stage_bytes(self) -> int:
        shard = self._shard
        adapter = self.adapter
        if self._spec.drafts_for:
            return shard.weight_bytes
        has_embedding = (self.layers.start == 0 or shard.per_layer_size > 0) and not self.embedding_on_host
        has_head = self.layers.stop == shard.layers or adapter is not None
        tables = has_embedding * shard.embedding_bytes, has_head * shard.head_bytes
        table_bytes = (max(tables) if shard.tied_head else sum(tables)) + shard.per_layer_bytes(len(self.layers))
        layers = [*self.layers, adapter.like_layer] if adapter else self.layers
        draft_head_bytes = (shard.as_drafter(adapter.draft_vocab_size) if adapter else shard).draft_head_bytes
        return sum(shard.bytes_of(shard.kinds[layer]) for layer in layers) + table_bytes + draft_head_bytes

    def _draft_bytes(self, draft: ModelConfig) -> int:
        """The bytes of a drafter's weights, without the tables that it shares with the target."""
        spec = self._spec
        shared = draft.features.borrowed_tables if draft.features and spec.shards == 1 else []
        saves_a_head = not draft.tied_head and spec.stages == 1
        sizes = {EMBEDDING: draft.embedding_bytes, HEAD: draft.head_bytes if saves_a_head else 0}
        return draft.weight_bytes - sum(sizes[name] for name in shared)

    def _tap_bytes(self) -> int:
        """What a head's features take outside the cache: the taps, a copy of them, and the fusion's weights."""
        spec = self._spec
        rank = self._placement.rank
        rows = 2 * len(spec.taps_of(rank)) * spec.limits.max_num_batched_tokens
        fusion = spec.head.fusion_bytes if spec.head and rank == spec.features_rank else 0
        return rows * spec.model.hidden_size * spec.model.dtype.itemsize + fusion

    def _spare_bytes(self, sharers: int, least_cache_bytes: int) -> int:
        """What the weights and a step's work leave for the cache. Workers on one card share that equally."""
        spec = self._spec
        room = self._room
        stage_bytes = self._stage_bytes() + self._tap_bytes()
        part = f"rank {self._placement.rank} of " if spec.ranks > 1 else ""
        stage_name = f"the draft {spec.model.name}" if spec.drafts_for else part + spec.model.name
        weights = {stage_name: stage_bytes}
        if self.draft:
            weights[f"the draft {self.draft.name}"] = self._draft_bytes(self.draft)
        working = working_bytes(spec.model, spec.limits.max_num_batched_tokens, on_a_gpu=room.card_total is not None)
        spare = room.free - working
        if room.card_total is not None:
            allowed = int(room.card_total * spec.limits.gpu_memory_utilization / spec.limits.sharing_replicas)
            workers = sharers + len(self._placement.neighbours)
            own = sum(weights.values())
            of_others = (sharers - 1) * stage_bytes + sum(self._placement.neighbours)
            spare = min(spare, own + (allowed - own - of_others - workers * working) // workers)
        for name, size in weights.items():
            if size + least_cache_bytes > spare:
                raise ValueError(
                    f"{name} does not fit in memory: it needs {size / GB:.2f} GB "
                    f"and {room.name} has {max(spare, 0) / GB:.2f} GB left"
                )
            spare -= size
        return spare

    def kv_tokens(self, sharers: int = 1) -> int:
        """The size of the cache in tokens, if `sharers` of the executor's ranks are on this device."""
        spec = self._spec
        limits = spec.limits
        block_size = limits.block_size
        layouts = [self.layout, CacheLayout(self.draft, block_size)] if self.draft else [self.layout]
        block_bytes = block_size * sum(layout.token_bytes + layout.token_id_bytes for layout in layouts)
        all_groups = [CacheLayout(model, block_size).groups for model in (self._shard, spec.draft) if model]
        # A request of a recurrent model needs these blocks beside its KV.
        state_blocks = max(groups.tokens_beside_kv(spec.model.context) for groups in all_groups) // block_size
        spare = self._spare_bytes(sharers, (1 + state_blocks) * block_bytes)
        addressable = min(
            _MOST_SLOTS // max(each.slots for each in groups) // groups.kv_groups for groups in all_groups
        )
        if (wanted := limits.kv_cache_tokens) is not None:
            most_blocks = min(spare // block_bytes, addressable) - state_blocks
            if wanted // block_size > most_blocks:
                room = f"{self._room.name} has room for {most_blocks * block_size}"
                raise ValueError(f"kv_cache_tokens {wanted} does not fit in memory: {room}")
            return (wanted // block_size + state_blocks) * block_size
        longest_request = spec.model.context // block_size + 1 + state_blocks
        if self._room.card_total is None:
            workers = (sharers + len(self._placement.neighbours)) * limits.sharing_replicas
            spare = min(spare // 2 // workers, max(_CPU_DEFAULT_BYTES // workers, longest_request * block_bytes))
        # Blocks beyond these would serve only the prefix cache.
        useful = max(2 * limits.max_num_seqs, spec.resident_seqs) * longest_request
        return block_size * max(1 + state_blocks, min(spare // block_bytes, useful, addressable))
