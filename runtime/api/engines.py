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
    options: EngineOptions
    config: ModelConfig
    draft: ModelConfig | None
    replica: int
    traced: bool
    tokenizer: str | None = None  # as JSON, for a replica in another process to compile grammars with


def load_draft_config(options: EngineOptions, target: ModelConfig, tokenizer: Tokenizer | None) -> ModelConfig | None:
    if options.draft_model is None or options.draft_model in HOST_PROPOSERS:
        return None
    draft = draft_config_for(options, options.draft_model, target)
    draft_tokenizer = None if draft.is_mtp else Tokenizer.load(draft)
    if tokenizer and draft_tokenizer:
        # Vocabularies may be padded differently, and one may add tokens at the end; those they share must agree.
        ours, theirs = (
            {index: token for token, index in each.vocabulary().items()} for each in (tokenizer, draft_tokenizer)
        )
        for index in sorted(ours.keys() & theirs.keys()):
            if ours[index] != theirs[index]:
                raise ValueError(
                    f"the draft {draft.name} has another tokenizer than {target.name}: "
                    f"token {index} is {theirs[index]!r} there and {ours[index]!r} here"
                )
    return draft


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
    spec = ReplicaSpec(options, config, draft, 0, trace.recording)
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
    options = first.options
    here = torchrun.world()
    count = options.data_parallel_size
    device_names(options.device, count * options.devices)  # This refuses a bad list before any process starts.
    env = {} if here else share_of_cores(thread_limit(), count)  # torchrun shares the cores itself.
    fds = first.config.fds + (first.draft.fds if first.draft else [])

    def start_here(index: int) -> list[Member]:
        return [Child(f"replica {index}", _REPLICA_ENTRY, first._replace(replica=index), fds, env)]

    supervisor = Supervisor()
    try:
        for index in range(1 if here else count):
            # With a process for each rank, the first replica's other ranks are torchrun's, and end with it.
            supervisor.add(partial(start_here, index), replaceable=here is None or here.size == count)
        if here:
            each = here.size // count
            for rank, channel in sorted(torchrun.invite(range(each, here.size, each)).items()):
                spec = first._replace(replica=rank // each)
                member = RemoteMember(f"replica {spec.replica}", channel, _REPLICA_ENTRY, spec, spec.config)
                supervisor.add(partial(list, [member]))
        prefix_caching = options.enable_prefix_caching and options.pool_residency == "on"
        return ReplicaEngine(supervisor, options.block_size, prefix_caching, trace)
    except BaseException:
        supervisor.close()
        raise


def serve_if_not_first_rank(options: EngineOptions) -> None:
    """Under torchrun every process runs the same program. In all but the first, this serves the first and exits."""
    if not (options.spans_torchrun and (here := torchrun.world())):
        return
    replicas = options.data_parallel_size
    ranks = options.data_parallel_size * options.ranks
    allowed = {f"{replicas} replicas": replicas} if replicas > 1 else {}
    allowed |= {} if options.pooled or ranks == replicas else {f"{ranks} ranks": ranks}
    if here.size not in allowed.values():
        raise ValueError(f"torchrun started {here.size} processes, and this layout has {' with '.join(allowed)}")
    if here.rank:
        torchrun.join(here.rank)
