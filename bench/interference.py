"""How much KV migration slows the model, and how fast it goes: NebulaSD's figures 7 to 9, on this hardware."""

import argparse
import ctypes
import itertools
import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial

import torch

from bench.common import Row, device_of, model_path, parse, parser_for, report
from runtime.executor.commands import CopyKV
from runtime.executor.copier import WINDOW_BYTES, Copier
from runtime.executor.proofs.measuring import median_seconds
from runtime.executor.stopwatch import Stopwatch
from runtime.kernels import kernels_for
from runtime.model.chunk import Drafting
from runtime.model.decoder import Stage
from runtime.model.drafters.draft_model import DraftModel
from runtime.model.kv_cache import CacheLayout, KVCache
from runtime.model.loading.describe import load_config
from runtime.model.loading.weights import DummyWeights
from runtime.model.runner import Runner, computing_on
from runtime.model.staging import Download
from runtime.paged_kv.block_pool import blocks_for
from runtime.paged_kv.groups import GroupTable
from runtime.paged_kv.host_store import HostStore
from runtime.planning.plots import Panel, plot

MIB, BLOCK, CONTEXT = 2**20, 16, 128


def spread(name: str, values: list[float]) -> Row:
    return {name: statistics.median(values), f"{name} range": f"{min(values):.3g} to {max(values):.3g}"}


class Rig:
    """A model over a cache whose first blocks are its own. The others are copied as an engine's are, by `CopyKV`."""

    def __init__(self, args: argparse.Namespace, role: str, placement: str) -> None:
        self.args = args
        self.role = role
        self.device = device_of(args)
        self.batch = getattr(args, f"{role}_batch")
        config = load_config(model_path(getattr(args, role)), longest=2 * CONTEXT)
        layout = CacheLayout(config, BLOCK)
        self.layout = layout.block
        own = self.batch * blocks_for(CONTEXT + 2 * args.depth, BLOCK)
        copied = self.blocks(max(args.sizes)) + self.blocks(min(args.sizes))
        self.store = HostStore(self.layout, copied * BLOCK)
        self.copier = Copier(self.store, own + copied, self.device, placement)
        self.window_bytes = WINDOW_BYTES
        self._tickets = itertools.count()
        self._finished: set[int] = set()
        stage = Stage(config, DummyWeights(config, self.device), kernels_for(self.device))
        self.runner = Runner(stage, KVCache(layout, self.copier.cache.zero_()))
        if self.device.type == "cuda":
            self.runner.warm_up(most_rows=2048)
            if not args.eager and stage.kernels.can_be_captured:
                self.runner.capture(self.batch, self.batch * (args.depth + 1), (1, args.depth + 1))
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
        depth, started = self.args.depth, time.perf_counter()
        if self.role == "draft":
            chunks = self.runner.scratch_chunks(self.batch, depth, CONTEXT)
            last_tokens = [chunk._replace(tokens=[0], sampled=1) for chunk in chunks]
            tokens, _ = DraftModel(self.runner).launch(Drafting(last_tokens, [depth] * self.batch))
        else:
            chunks = self.runner.scratch_chunks(self.batch, depth + 1, CONTEXT)
            tokens = self.runner.sample(self.runner.forward(chunks), chunks).tokens
        watch = Stopwatch(self.device)
        download = Download(tokens)
        watch.mark()
        download.wait()
        return time.perf_counter() - started, watch.laps()[0]

    def slowdown(self, direction: str, mebibytes: float) -> Row:
        """Equation D.1, for a step that starts with the copy. Steps with and without one alternate."""
        slowdowns, waits = [], []
        for _ in range(self.args.repeats):
            alone, _ = self.foreground()
            copy = self.copy(direction, mebibytes)
            overlapped, wait = self.foreground()
            self.wait(copy)
            slowdowns.append(100 * (overlapped / alone - 1))
            waits.append(wait * 1e3)
        return spread("slowdown %", slowdowns) | spread("read-back ms", waits)

    def d2h_behind_h2d(self) -> Row:
        latencies = []
        for _ in range(self.args.repeats):
            large = self.copy("H2D", max(self.args.sizes))
            started = time.perf_counter()
            self.wait(self.copy("D2H", min(self.args.sizes), 1))
            latencies.append((time.perf_counter() - started) * 1e3)
            self.wait(large)
        return spread("D2H ms", latencies)

    def bandwidth(self, direction: str) -> Row:
        mebibytes, cpu = max(self.args.sizes), torch.device("cpu")
        size = self.blocks(mebibytes) * self.layout.block_bytes
        host = torch.ones(size, dtype=torch.uint8, pin_memory=self.device.type == "cuda")
        to, source = (host, host.to(self.device, copy=True))[:: 1 if direction == "D2H" else -1]
        # One contiguous copy of as many bytes: pinned on a GPU, and a single memcpy on a CPU.
        plain = (
            partial(to.copy_, source)
            if self.device.type == "cuda"
            else partial(ctypes.memmove, to.data_ptr(), source.data_ptr(), size)
        )
        rates, shares = [], []
        for _ in range(self.args.repeats):
            ours = median_seconds(lambda: self.wait(self.copy(direction, mebibytes)), cpu, 1)
            rates.append(size / ours / 1e9)
            shares.append(median_seconds(plain, cpu, 1) / ours)
        return spread("GB/s", rates) | spread("share of a plain copy", shares)


def arguments() -> argparse.Namespace:
    parser = parser_for(__doc__, plots=True)
    parser.add_argument(
        "--paper", action="store_true", help="the paper's models and batches, depth 4, eager, H2D bounded and D2H not"
    )
    for role in ("draft", "target"):
        parser.add_argument(
            f"--{role}",
            help="a bundled shape, or a checkpoint's; default: the paper's on a GPU, else smollm2-360m",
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
    for name, value in (paper if device_of(args).type == "cuda" else small).items():
        vars(args)[name] = vars(args)[name] or value
    return args


def settings(args: argparse.Namespace) -> Iterator[tuple[str, bool]]:
    return iter([("H2D", True), ("D2H", False)]) if args.paper else itertools.product(("H2D", "D2H"), (True, False))


def main() -> None:
    args = arguments()
    slowdowns, behind, bandwidths = [], [], []
    for role, placement in itertools.product(("draft", "target"), args.placements):
        with computing_on(device_of(args)), closing((rig := Rig(args, role, placement)).copier):
            rig.foreground()
            for direction, bounded in settings(args):
                rig.bound(bounded)
                copy = f"{direction}, {placement}, {'bounded' if bounded else 'unbounded'}"
                slowdowns += [
                    {"model": role, "copy": copy, "MiB": size, **rig.slowdown(direction, size)} for size in args.sizes
                ]
                if role == "target":
                    bandwidths.append({"copy": copy, **rig.bandwidth(direction)})
            if role == "target":
                for bounded in (True, False):
                    rig.bound(bounded)
                    behind.append({"placement": placement, "H2D bounded": bounded, **rig.d2h_behind_h2d()})
        del rig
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


if __name__ == "__main__":
    main()
