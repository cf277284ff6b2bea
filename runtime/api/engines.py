"""Chooses and starts the engine that the options describe."""

from functools import partial
from typing import NamedTuple

from runtime.api.text.tokenizer import Tokenizer
from runtime.engine.config.draft import draft_config_for, keeping_what_features_need
from runtime.engine.config.options import EngineOptions
from runtime.engine.data_parallel.engine import ReplicaEngine
from runtime.engine.protocol import Engine
from runtime.engine.recorder import Tap
from runtime.engine.startup import ReplicaConfig, check_shards, start_stepping
from runtime.engine.trace import Trace
from runtime.executor.devices import device_names, place_replica
from runtime.executor.processes import torchrun
from runtime.executor.processes.child import Child, Member, share_of_cores
from runtime.executor.processes.records import message
from runtime.executor.processes.supervisor import Supervisor
from runtime.executor.remote import RemoteMember
from runtime.kernels.cores import thread_limit
from runtime.model.config import ModelConfig
from runtime.pipeline.startup import start_pipeline
from runtime.pool.startup import start_pool
from runtime.speculation.proposers import HOST_PROPOSERS

_REPLICA_ENTRY = "runtime.api.replica_process:serve"


@message
class ReplicaSpec(NamedTuple):
    """All that is needed to start one replica's engine, in this process or in another."""

    options: EngineOptions
    config: ModelConfig
    draft: ModelConfig | None
    replica: int
    traced: bool
    tokenizer: str | None = None  # as JSON, for a replica in another process to compile grammars with


def load_draft_config(options: EngineOptions, target: ModelConfig, tokenizer: Tokenizer | None) -> ModelConfig | None:
    """The config of the drafter, or None if no model drafts."""
    if options.draft_model is None or options.draft_model in HOST_PROPOSERS:
        return None
    draft = draft_config_for(options, options.draft_model, target)
    draft_tokenizer = None if draft.is_mtp else Tokenizer.load(draft)
    if tokenizer and draft_tokenizer:
        _check_same_tokens(target.name, tokenizer, draft.name, draft_tokenizer)
    return draft


def _check_same_tokens(target_name: str, target: Tokenizer, draft_name: str, draft: Tokenizer) -> None:
    """Compares the ids that both vocabularies have, since either may be padded or add tokens at its end."""
    targets_tokens = {index: token for token, index in target.vocabulary().items()}
    drafts_tokens = {index: token for token, index in draft.vocabulary().items()}
    for index in sorted(targets_tokens.keys() & drafts_tokens.keys()):
        if targets_tokens[index] != drafts_tokens[index]:
            raise ValueError(
                f"the draft {draft_name} has another tokenizer than {target_name}: "
                f"token {index} is {drafts_tokens[index]!r} there and {targets_tokens[index]!r} here"
            )


def start_engine(
    options: EngineOptions,
    config: ModelConfig,
    draft: ModelConfig | None,
    tokenizer: Tokenizer | None,
    trace: Trace,
    tap: Tap | None = None,
) -> Engine:
    check_shards(config, options.tensor_parallel_size)
    serve_if_not_first_rank(options)
    spec = ReplicaSpec(options, config, draft, replica=0, traced=trace.recording)
    if options.data_parallel_size == 1:
        return start_replica(spec, trace, tap)
    return _start_replicas(spec._replace(tokenizer=tokenizer.backend.to_str() if tokenizer else None), trace)


def start_replica(spec: ReplicaSpec, trace: Trace, tap: Tap | None = None) -> Engine:
    """Starts one replica's engine, with its scheduler in this process."""
    options = spec.options
    site = place_replica(
        options.device, options.devices, spec.replica, options.data_parallel_size, options.spans_torchrun
    )
    replica = ReplicaConfig(options, *keeping_what_features_need(spec.config, spec.draft), site, trace, tap)
    if options.pooled:
        return start_pool(replica)
    return start_pipeline(replica) if options.pipeline_parallel_size > 1 else start_stepping(replica)


def _start_replicas(first: ReplicaSpec, trace: Trace) -> Engine:
    """Starts each replica in a child process. Under torchrun only the first is a child: the rest are torchrun's."""
    options = first.options
    world = torchrun.world()
    count = options.data_parallel_size
    device_names(options.device, count * options.devices)  # This refuses a bad list before any process starts.
    env = {} if world else share_of_cores(thread_limit(), count)  # torchrun shares the cores itself.
    fds = first.config.fds + (first.draft.fds if first.draft else [])

    def start_child(index: int) -> list[Member]:
        return [Child(f"replica {index}", _REPLICA_ENTRY, first._replace(replica=index), fds, env)]

    supervisor = Supervisor()
    try:
        for index in range(1 if world else count):
            # With a process for each rank, the first replica's other ranks are torchrun's, and end with it.
            supervisor.add(partial(start_child, index), replaceable=world is None or world.size == count)
        if world:
            processes_each = world.size // count
            first_ranks_of_the_rest = range(processes_each, world.size, processes_each)
            for rank, channel in sorted(torchrun.invite(first_ranks_of_the_rest).items()):
                spec = first._replace(replica=rank // processes_each)
                member = RemoteMember(f"replica {spec.replica}", channel, _REPLICA_ENTRY, spec, spec.config)
                supervisor.add(partial(list, [member]))
        prefix_caching = options.enable_prefix_caching and options.pool_residency == "on"
        return ReplicaEngine(supervisor, options.block_size, prefix_caching, trace)
    except BaseException:
        supervisor.close()
        raise


def serve_if_not_first_rank(options: EngineOptions) -> None:
    """Under torchrun every process runs the same program. In all but the first, this serves the first and exits."""
    if not (options.spans_torchrun and (world := torchrun.world())):
        return
    replicas = options.data_parallel_size
    ranks = replicas * options.ranks
    allowed = {}  # torchrun may start a process for each replica, or for each rank.
    if replicas > 1:
        allowed[f"{replicas} replicas"] = replicas
    if ranks != replicas and not options.pooled:
        allowed[f"{ranks} ranks"] = ranks
    if world.size not in allowed.values():
        raise ValueError(f"torchrun started {world.size} processes, and this layout has {' with '.join(allowed)}")
    if world.rank:
        torchrun.join(world.rank)
