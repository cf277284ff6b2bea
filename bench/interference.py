"""How much KV migration slows the model on this hardware, and the setting to use: NebulaSD's figures 7 to 9."""

import argparse
import ctypes
import itertools
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial

import torch
from tqdm import tqdm

from bench.common import Row, device_of, is_emulated, model_path, parse, parser_for, report
from runtime.engine.config.emulation import emulation_of
from runtime.engine.config.groups import DeviceOptions
from runtime.executor.commands import CopyKV
from runtime.executor.copier import WINDOW_BYTES
from runtime.executor.devices.real import open_device
from runtime.executor.loading import LoadedModel
from runtime.executor.process_groups import RankGroups
from runtime.executor.proofs.measuring import median_seconds
from runtime.executor.spec import ExecutorSpec, Limits, PoolTarget, RankPlacement
from runtime.model.chunk import Drafting
from runtime.model.kv_cache import CacheLayout
from runtime.model.loading.describe import load_config
from runtime.model.runner import computing_on
from runtime.model.staging import Download
from runtime.paged_kv.block_pool import blocks_for
from runtime.paged_kv.groups import GroupTable
from runtime.paged_kv.host_store import HostStore
from runtime.planning.plots import Panel, plot

MIB, BLOCK, CONTEXT = 2**20, 16, 128
_LEVEL_POINTS, _LEVEL_RATIO = 2, 1.2  # Two placements count as level if their slowdowns are within either of these.


def spread(name: str, values: list[float]) -> Row:
    return {name: statistics.median(values), f"{name} range": f"{min(values):.3g} to {max(values):.3g}"}


class Rig:
    """A pool's worker, on dummy weights. Its first blocks are its own, and the others are copied by `CopyKV`."""

    def __init__(self, args: argparse.Namespace, role: str, placement: str) -> None:
        self.args = args
        self.role = role
        self.batch = getattr(args, f"{role}_batch")
        config = load_config(model_path(getattr(args, role)), longest=2 * CONTEXT)
        self.layout = CacheLayout(config, BLOCK).block
        own = self.batch * blocks_for(CONTEXT + 2 * args.depth, BLOCK)
        copied = self.blocks(max(args.sizes)) + self.blocks(min(args.sizes))
        self.store = HostStore(self.layout, copied * BLOCK)
        spec = ExecutorSpec(
            config,
            Limits(BLOCK, self.batch, self.batch * (args.depth + 1), None, 0.9),
            [config.layers],
            load_format="dummy",
            enforce_eager=args.eager,
            max_depth=args.depth,
            drafts_for=PoolTarget(config, 1, 0) if role == "draft" else None,
            host_tokens=copied * BLOCK,
            dma_placement=placement,
            emulation=emulation_of(DeviceOptions(args.device)),
            kv_tokens=(own + copied) * BLOCK,
        )
        site = RankPlacement(args.device if is_emulated(args) else str(device_of(args)), host_fd=self.store.memory.fd)
        self.device = open_device(spec, site)
        self.model = LoadedModel(spec, site, self.device, RankGroups(spec, site, self.device))
        assert self.model.copier
        self.copier = self.model.copier
        self.copier.cache.zero_()
        self.window_bytes = WINDOW_BYTES
        self._tickets = itertools.count()
        self._finished: set[int] = set()
        # Two requests have blocks on both sides: one for the measured copy, and a small one to queue behind it.
        sizes = [self.blocks(max(args.sizes)), self.blocks(min(args.sizes))]
        shuffled = (torch.randperm(copied) + own).split(sizes)
        self.tables = [GroupTable(blocks.tolist()) for blocks in shuffled]
        self.host_blocks = [blocks.tolist() for blocks in torch.arange(copied).split(sizes)]
        for size, request in ((max(args.sizes), 0), (min(args.sizes), 1)):  # The first copies touch every page.
            for direction in ("D2H", "H2D"):
                self.wait(self.copy(direction, size, request))

    def blocks(self, mebibytes: float) -> int:
        return max(1, round(mebibytes * MIB / self.layout.block_bytes))

    def bound(self, bounded: bool) -> None:
        self.window_bytes = WINDOW_BYTES if bounded else 0

    def copy(self, direction: str, mebibytes: float, request: int = 0) -> int:
        """Starts a copy, and returns its ticket."""
        tokens = self.blocks(mebibytes) * BLOCK
        segments = self.store.groups[0].segments(self.tables[request], self.host_blocks[request], 0, tokens)
        command = CopyKV(next(self._tickets), direction == "D2H", segments)
        self.copier.submit(command, self.window_bytes)
        return command.ticket

    def wait(self, ticket: int) -> None:
        while ticket not in self._finished:
            self._finished.update(copied.ticket for copied in self.copier.finished(None))

    def foreground(self) -> tuple[float, float]:
        """The seconds of one draft round or verification, and of its read-back alone."""
        depth = self.args.depth
        runner = self.model.runner
        started = time.perf_counter()
        if self.model.drafter:
            chunks = runner.scratch_chunks(self.batch, depth, CONTEXT)
            last_tokens = [chunk._replace(tokens=[0], sampled=1) for chunk in chunks]
            tokens, _ = self.model.drafter.launch(Drafting(last_tokens, [depth] * self.batch))
        else:
            chunks = runner.scratch_chunks(self.batch, depth + 1, CONTEXT)
            tokens = runner.sample(runner.forward(chunks), chunks).tokens
        watch = self.device.stopwatch()
        download = Download(tokens)
        watch.mark()
        download.wait()
        _, read_back, _ = watch.times()
        return time.perf_counter() - started, read_back

    def slowdown(self, direction: str, mebibytes: float) -> Row:
        """Equation D.1, for a step that starts with the copy. Steps with and without one alternate."""
        undisturbed, slowdowns, waits = [], [], []
        for _ in range(self.args.repeats):
            alone, _ = self.foreground()
            copy = self.copy(direction, mebibytes)
            overlapped, wait = self.foreground()
            self.wait(copy)
            undisturbed.append(alone * 1e3)
            slowdowns.append(100 * (overlapped / alone - 1))
            waits.append(wait * 1e3)
        step = {"undisturbed step ms": statistics.median(undisturbed)}
        return step | spread("slowdown %", slowdowns) | spread("read-back ms", waits)

    def d2h_behind_h2d(self) -> Row:
        latencies = []
        for _ in range(self.args.repeats):
            large = self.copy("H2D", max(self.args.sizes))
            started = time.perf_counter()
            self.wait(self.copy("D2H", min(self.args.sizes), 1))
            latencies.append((time.perf_counter() - started) * 1e3)
            self.wait(large)
        return spread("D2H ms", latencies)

    def _plain_copy(self, direction: str, size: int) -> Callable[[], object]:
        """One contiguous copy of that many bytes: pinned on a GPU, and a single memcpy on a CPU."""
        device = self.device.torch_device
        host = torch.ones(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
        on_device = host.to(device, copy=True)
        to, source = (host, on_device) if direction == "D2H" else (on_device, host)
        if device.type == "cuda":
            return partial(to.copy_, source)
        return lambda: ctypes.memmove(to.data_ptr(), source.data_ptr(), size)

    def bandwidth(self, direction: str) -> Row:
        mebibytes = max(self.args.sizes)
        size = self.blocks(mebibytes) * self.layout.block_bytes
        plain = None if is_emulated(self.args) else self._plain_copy(direction, size)
        cpu = torch.device("cpu")
        rates, shares = [], []
        for _ in range(self.args.repeats):
            ours = median_seconds(lambda: self.wait(self.copy(direction, mebibytes)), cpu, 1)
            rates.append(size / ours / 1e9)
            shares += [median_seconds(plain, cpu, 1) / ours] if plain else []
        return spread("GB/s", rates) | (spread("share of a plain copy", shares) if plain else {})


def arguments() -> argparse.Namespace:
    parser = parser_for(__doc__, plots=True)
    parser.add_argument(
        "--paper", action="store_true", help="the paper's models and batches, depth 4, eager, H2D bounded and D2H not"
    )
    for role in ("draft", "target"):
        parser.add_argument(
            f"--{role}",
            help="a bundled shape, or a checkpoint's; default: smollm2-360m on a CPU, else the paper's",
        )
        parser.add_argument(f"--{role}-batch", type=int)
    parser.add_argument("--depth", type=int, default=4)
    parser.add_argument("--eager", action="store_true")
    parser.add_argument("--sizes", type=float, nargs="+", default=[2, 32, 256, 1024], help="MiB")
    parser.add_argument("--placements", nargs="+", default=["thread", "process"], choices=["thread", "process"])
    parser.add_argument("--repeats", type=int, default=5)
    args = parse(parser, draft="tiny", target="tiny", sizes=[0.1, 1], repeats=1)
    paper = {"draft": "qwen3-0.6b", "target": "qwen3-8b", "draft_batch": 128, "target_batch": 32}
    if args.paper:
        vars(args).update(
            {} if args.tiny else paper | {"sizes": [2**power for power in range(1, 11)]}, depth=4, eager=True
        )
    small = {"draft": "smollm2-360m", "target": "smollm2-360m", "draft_batch": 2, "target_batch": 2}
    for name, value in (paper if device_of(args).type == "cuda" or is_emulated(args) else small).items():
        vars(args)[name] = vars(args)[name] or value
    return args


def settings(args: argparse.Namespace) -> list[tuple[str, bool]]:
    """Each direction of copy to measure, and whether it is bounded."""
    return [("H2D", True), ("D2H", False)] if args.paper else list(itertools.product(("H2D", "D2H"), (True, False)))


def advice(args: argparse.Namespace, slowdowns: list[Row]) -> str:
    """The placement under which the steps lost least. An engine's copies are always bounded, so only those count."""
    if is_emulated(args):
        return "Keep dma_placement unset. An emulated card's copies never slow its steps, so it cannot choose."
    bounded = [row for row in slowdowns if row["copy"].endswith(", bounded")]
    means = {
        placement: statistics.fmean(row["slowdown %"] for row in bounded if placement in row["copy"])
        for placement in args.placements
    }
    each = (f"{mean:.1f}% from a {placement}" for placement, mean in means.items())
    found = f"Bounded copies slowed a step by a mean of {' and '.join(each)}"
    if len(means) == 1:
        return f"{found}. Measure both placements to choose one."
    best, worst = sorted(means.values())
    if worst < max(best + _LEVEL_POINTS, best * _LEVEL_RATIO):
        return f"{found}. Keep dma_placement unset, since they are that close."
    return f"{found}. Use --dma-placement {min(means, key=means.__getitem__)}."


def main() -> None:
    args = arguments()
    slowdowns, behind, bandwidths = [], [], []
    rigs = list(itertools.product(("draft", "target"), args.placements))
    progress = tqdm(total=len(rigs) * len(settings(args)) * len(args.sizes), unit="copy")
    for role, placement in rigs:
        progress.set_description(f"the {role}, from a {placement}")
        with computing_on(device_of(args)), closing((rig := Rig(args, role, placement)).copier):
            rig.foreground()
            for direction, bounded in settings(args):
                rig.bound(bounded)
                copy = f"{direction}, {placement}, {'bounded' if bounded else 'unbounded'}"
                for size in args.sizes:
                    slowdowns.append({"model": role, "copy": copy, "MiB": size, **rig.slowdown(direction, size)})
                    progress.update()
                if role == "target":
                    bandwidths.append({"copy": copy, **rig.bandwidth(direction)})
            if role == "target":
                for bounded in (True, False):
                    rig.bound(bounded)
                    behind.append({"placement": placement, "H2D bounded": bounded, **rig.d2h_behind_h2d()})
        del rig
    progress.close()
    report(
        args,
        {
            "Foreground under a copy": slowdowns,
            "A small D2H behind the largest H2D": behind,
            "Scattered blocks, the largest size": bandwidths,
        },
    )
    by_model = {role: [row for row in slowdowns if row["model"] == role] for role in ("draft", "target")}
    plot(
        args.plot,
        [
            Panel(f"The {role} model's {y}", rows, "MiB", y, "copy")
            for y in ("slowdown %", "read-back ms")
            for role, rows in by_model.items()
        ],
        log_x=True,
    )
    print(f"\n{advice(args, slowdowns)}")


if __name__ == "__main__":
    main()
