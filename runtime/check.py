"""Proves this device's kernels against the reference, and prints a table.

MODEL may also be a bundled shape, such as qwen3-8b. By default it is qwen3-0.6b, with a draft and KV copies.
"""

import argparse
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from multiprocessing.pool import ThreadPool
from typing import TYPE_CHECKING, Any

from runtime.api.flags import Parser, add_flags, given, run_command
from runtime.engine.config.options import EngineOptions
from runtime.model.shapes import bundled_shape

if TYPE_CHECKING:
    from runtime.engine.startup import ReplicaConfig
    from runtime.executor.proofs.findings import Finding

_OPTIONS = (
    "model", "revision", "dtype", "load_format", "max_model_len", "lora", "quantization", "kv_cache_dtype", "device",
    "tensor_parallel_size", "enforce_eager", "batch_invariant", "block_size", "gpu_memory_utilization", "host_kv_gb",
    "dma_placement", "max_num_seqs", "max_num_batched_tokens", "draft_model", "num_speculative_tokens",
    "draft_quantization", "draft_vocab_size",
)  # fmt: skip
# With no model, these bring in quantised kernels, whole rounds and KV copies.
_BY_DEFAULT: dict[str, Any] = {"model": "qwen3-0.6b", "draft_model": "qwen3-0.6b", "host_kv_gb": 0.1}
_MOST_ROWS_ON_A_CPU = 32  # More rows would run the same kernels, and make the reference slow.


class _Exchange:
    """`RankGroups.exchange`, for ranks that are threads."""

    def __init__(self, ranks: int) -> None:
        self.barrier = threading.Barrier(ranks)
        self._values: dict[tuple[str, int], str] = {}

    def __call__(self, rank: int, name: str, value: object) -> list[str]:
        self._values[name, rank] = str(value)
        self.barrier.wait()
        return [self._values[name, each] for each in range(self.barrier.parties)]


def _options(arguments: argparse.Namespace) -> EngineOptions:
    from runtime.executor.copier import check_migration
    from runtime.executor.devices import first_device

    fields = given(arguments, EngineOptions)
    fields = fields if "model" in fields else _BY_DEFAULT | fields
    for name in ("model", "draft_model"):
        if folder := bundled_shape(fields.get(name, "")):
            fields |= {name: str(folder), "load_format": "dummy"}
    if EngineOptions(**fields).emulated:
        raise ValueError("an emulated card runs no kernels, so it has none to check")
    device = first_device(fields.get("device", "auto"))
    try:
        check_migration(device)
    except ValueError as missing:
        print(f"KV copies are not checked: {missing}")
        fields.pop("host_kv_gb", None)
    if device.type == "cpu":
        fields.setdefault("max_num_batched_tokens", _MOST_ROWS_ON_A_CPU)
    return EngineOptions(**fields)


def _replica(options: EngineOptions) -> "ReplicaConfig":
    from runtime.api.engines import load_draft_config
    from runtime.engine.config.draft import keeping_what_features_need
    from runtime.engine.config.target import config_for
    from runtime.engine.startup import ReplicaConfig, check_shards
    from runtime.engine.trace import Trace
    from runtime.executor.devices import place_replica

    config = config_for(options)
    draft = load_draft_config(options, config, tokenizer=None)
    check_shards(config, options.tensor_parallel_size)
    site = place_replica(options.device, options.ranks)
    return ReplicaConfig(options, *keeping_what_features_need(config, draft), site, Trace())


def _prove(replica: "ReplicaConfig") -> tuple[dict[str, str], list["Finding"]]:
    """The facts of the first rank's machine, and the findings that all the ranks agree on."""
    from runtime.engine.startup import round_depths
    from runtime.executor.devices.real import open_device
    from runtime.executor.proofs.prover import Prover
    from runtime.executor.spec import RankPlacement
    from runtime.paged_kv.shared import memory_file

    host_tokens = 1 if replica.options.host_kv_gb else 0
    spec = replica.spec(draft=replica.draft, host_tokens=host_tokens, round_depths=round_depths(replica))
    exchange = _Exchange(spec.ranks)

    def prove(store_fd: int, rank: int) -> tuple[dict[str, str], list["Finding"]]:
        placement = RankPlacement(replica.site.devices[rank], rank, store_fd=store_fd)
        try:
            device = open_device(spec, placement)
            prover = Prover(spec, placement, device.torch_device, device.identity, partial(exchange, rank), again=True)
            return prover.machine, prover.findings()
        except threading.BrokenBarrierError:  # The rank that broke it raises the cause.
            return {}, []
        except Exception:
            exchange.barrier.abort()
            raise

    # This pool's threads are daemons, so Ctrl-C does not wait for them.
    with open(memory_file(), "rb") as store, ThreadPool(spec.ranks) as threads:
        return threads.map(partial(prove, store.fileno()), range(spec.ranks), chunksize=1)[0]


def _table(findings: Sequence["Finding"]) -> list[str]:
    """A line for each case, and under it one for each variant."""
    from runtime.executor.proofs.findings import by_case, chosen, distrusted

    used = chosen(findings)
    banned = distrusted(findings)
    width = max(len(finding.variant) for finding in findings)
    lines = [f"  {'':{width}}  {'error':>7}  {'µs':>9}  {'of limit':>8}"]
    for case, own in by_case(findings).items():
        lines.append(case)
        for finding in own:
            error = "" if finding.error is None else f"{finding.error:.1e}"
            time = "" if finding.seconds is None else f"{finding.seconds * 1e6:,.1f}"
            share = "" if finding.share_of_limit is None else f"{finding.share_of_limit:.0%}"
            verdict = ""
            if finding.failure:
                verdict = f"FAILED: {finding.failure}"
            elif used.get(case) == finding:
                verdict = "used"
            elif finding.kernel in banned:
                verdict = "failed elsewhere"
            lines.append(f"  {finding.variant:{width}}  {error:>7}  {time:>9}  {share:>8}  {verdict}".rstrip())
    return lines


def _check(arguments: argparse.Namespace) -> int:
    from runtime.executor.proofs.findings import fallbacks, without_a_path
    from runtime.executor.proofs.prover import interruptions

    replica = _replica(_options(arguments))
    machine, findings = _prove(replica)
    with suppress(PackageNotFoundError):  # A checkout need not be installed.
        print(f"outrider: {version('outrider')}")
    print(f"model: {replica.config.name}, in {replica.config.precision}")
    print(*(f"{name}: {value}" for name, value in machine.items()), "", *_table(findings), "", sep="\n")
    for line in fallbacks(findings):
        print(line)
    lost = [*without_a_path(findings), *interruptions(findings)]
    failed = sum(bool(finding.failure) for finding in findings)
    verdict = f"no right path is proven for {lost[0].case}" if lost else "every case has a right path"
    print(f"{len(findings) - failed} proofs passed and {failed} failed: {verdict}")
    return 1 if lost else 0


def main() -> None:
    parser = Parser("runtime.check", __doc__)
    add_flags(parser, EngineOptions, only=_OPTIONS)
    run_command(partial(_check, parser.parse_command()))


if __name__ == "__main__":
    main()
