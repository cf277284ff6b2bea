"""Each kernel's speed on real shapes, against this device's ceilings and PyTorch's fused attention."""

import argparse
import itertools
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from bench.common import Row, ceilings, device_of, median_seconds, model_path, parse, parser_for, report
from runtime.kernels import Batch, kernels_for
from runtime.model.chunk import Chunk
from runtime.model.config import load_config
from runtime.model.graphs import cuda_recorder
from runtime.model.rope import rotation_table
from runtime.model.runner import computing_on
from runtime.model.staging import pack_batch, upload, view_batch

_BLOCK = 16
# (requests, context, queries each)
_CASES = {
    "cuda": [(64, 4096, 1), (64, 4096, 5), (1, 32768, 1), (1, 32768, 5), (1, 4096, 4096)],
    "cpu": [(32, 2048, 1), (32, 2048, 5), (1, 8192, 1), (1, 1024, 1024)],
}


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.device, self.config = device_of(args), load_config(model_path(args.model))
        self.kernels, self.limits = kernels_for(self.device), ceilings(self.device, self.config.dtype, args.tiny)
        self.on_triton = self.kernels.name.startswith("triton")

    def random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self.device, dtype=self.config.dtype)

    def seconds(self, run: Callable[[], object]) -> float:
        """On a GPU, ten launches replay as a graph, so that Python's share is not timed."""
        if self.device.type == "cpu":
            return median_seconds(run, self.device)
        return median_seconds(cuda_recorder(self.device)(lambda: [run() for _ in range(10)]), self.device) / 10

    def paged(self, requests: int, context: int, queries: int) -> tuple[torch.Tensor, torch.Tensor, Batch]:
        config, each = self.config, context // _BLOCK
        chunks = [
            Chunk([0] * queries, context - queries, table.tolist())
            for table in torch.randperm(requests * each).split(each)
        ]
        packed = upload(pack_batch(chunks, _BLOCK, requests * queries, requests), self.device)
        qkv = self.random(requests * queries, (config.heads + 2 * config.kv_heads) * config.head_dim)
        return (
            qkv,
            self.random(requests * each, 2, config.kv_heads, _BLOCK, config.head_dim),
            view_batch(packed, requests * queries, requests, queries)[1],
        )

    def attention(self, requests: int, context: int, queries: int, sweep: bool) -> Row:
        config, (qkv, kv, batch) = self.config, self.paged(requests, context, queries)
        seconds = self.seconds(partial(self.kernels.attention, qkv, kv, batch))
        flops = 4 * requests * queries * (context - queries / 2) * config.heads * config.head_dim
        q = self.random(requests, config.heads, queries, config.head_dim)
        (k, v) = self.random(2, requests, config.kv_heads, context, config.head_dim)
        fused = self.seconds(
            partial(F.scaled_dot_product_attention, q, k, v, is_causal=queries == context, enable_gqa=True)
        )
        row: Row = {"requests": requests, "context": context, "queries": queries, "ms": seconds * 1e3}
        row |= {
            "share of bandwidth": kv.nbytes / seconds / 1e9 / self.limits["memory GB/s"],
            "GFLOP/s": flops / seconds / 1e9,
        }
        row["speed over PyTorch's, unpaged"] = fused / seconds
        return row | (self.sweep(qkv, kv, batch) if sweep and self.on_triton else {})

    def sweep(self, qkv: torch.Tensor, kv: torch.Tensor, batch: Batch) -> Row:
        from runtime.kernels.triton.attention import launch_for, paged_attention

        config, gpu = self.config, self.kernels.gpu  # type: ignore[attr-defined]
        group = config.heads // config.kv_heads
        usual = launch_for(batch.max_query_len * group, group, config.head_dim, config.dtype, gpu)
        shapes = itertools.product((32, 64, 128), (4, 8), (3, 5, 7))
        launches = [usual._replace(keys=keys, warps=warps, stages=stages) for keys, warps, stages in shapes]
        return self.best(launches, partial(paged_attention, qkv, kv, batch, gpu))

    def best(self, launches: list[Any], run: Callable[..., object]) -> Row:
        """With no GPU, the first launch alone runs, in Triton's interpreter."""
        from triton.runtime.errors import OutOfResources

        times = {}
        for launch in launches if self.device.type == "cuda" else launches[:1]:
            with suppress(OutOfResources):
                times[launch] = self.seconds(partial(run, launch=launch))
        best = min(times, key=times.__getitem__)
        return {"best launch": str(best), "its ms": times[best] * 1e3}

    def one_token(self, name: str, outputs: int, inputs: int, sweep: bool) -> Row:
        """Triton's product of one row, beside torch's. Each goes through more matrices than a GPU's cache holds."""
        from runtime.kernels.triton.one_token import Launch, row_product

        x, size = self.random(1, inputs), outputs * inputs * self.config.dtype.itemsize
        count = min(256, -(-(2**28) // size)) if self.device.type == "cuda" else 1
        matrices = [self.kernels.pack(self.random(outputs, inputs)) for _ in range(count)]

        def run(product: Callable[..., object], **options: Any) -> None:
            for matrix in matrices:
                product(x, matrix, **options)

        ours, theirs = (self.seconds(partial(run, product)) for product in (row_product, self.kernels.linear))
        row: Row = {"matrix": name, "copies": count, "ms": ours * 1e3, "speed over torch's": theirs / ours}
        row["share of bandwidth"] = count * size / ours / 1e9 / self.limits["memory GB/s"]
        launches = [Launch(rows, 256 * warps, warps) for rows, warps in itertools.product((2, 4, 8), (2, 4, 8))]
        return row | (self.best(launches, partial(run, row_product)) if sweep else {})

    def per_token(self, rows: int) -> Row:
        config, kernels = self.config, self.kernels
        hidden, gate_up = self.random(rows, config.hidden_size), self.random(rows, 2 * config.intermediate_size)
        qkv, kv, batch = self.paged(rows, _BLOCK, 1)
        rotations = rotation_table(config.rope, config.head_dim, _BLOCK).to(self.device)
        logits = 3 * self.random(rows, config.vocab_size).float()
        runs: dict[str, Callable[[], object]] = {
            "norm": partial(
                kernels.add_rms_norm, hidden, torch.zeros_like(hidden), self.random(config.hidden_size), 1e-6
            ),
            "rope and store": partial(kernels.rope_store, qkv, kv, batch, rotations, None, 1e-6),
            "silu": partial(kernels.silu_mul, gate_up),
            "gate and up": partial(
                kernels.linear, hidden, kernels.pack(self.random(gate_up.shape[1], config.hidden_size))
            ),
        }
        for name, (temperature, top_p) in {"greedy": (0.0, 1.0), "top-p": (1.0, 0.9)}.items():
            floats = torch.tensor([[temperature, top_p, 0]] * rows).view(torch.int32)
            settings = torch.cat([torch.randint(2**31, (rows, 2)).int(), torch.zeros(rows, 1).int(), floats], 1).to(
                self.device
            )
            runs[name] = partial(kernels.sample, logits, settings)
        return {"rows": rows} | {f"{name} µs": self.seconds(run) * 1e6 for name, run in runs.items()}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--model", help="a shape in bench/models; default: qwen3-8b on a GPU, else smollm2-360m")
    parser.add_argument("--sweep", action="store_true", help="also find the Triton kernels' best launch shapes")
    args = parse(parser, model="tiny")
    device = device_of(args)
    args.model = args.model or ("qwen3-8b" if device.type == "cuda" else "smollm2-360m")
    with computing_on(device):
        bench = Bench(args)
        cases = [(2, 64, 1), (1, 32, 32)] if args.tiny else _CASES[device.type]
        tables = {
            "Ceilings": [bench.limits],
            f"Attention, {args.model}, {bench.kernels.name} kernels": [
                bench.attention(*case, args.sweep) for case in cases
            ],
            "Other kernels": [bench.per_token(rows) for rows in (1, 2 if args.tiny else 32)],
        }
        if bench.on_triton:
            hidden, inner = bench.config.hidden_size, bench.config.intermediate_size
            shapes = {"gate and up": (2 * inner, hidden), "down": (hidden, inner), "square": (hidden, hidden)}
            tables["One token"] = [bench.one_token(name, *shape, args.sweep) for name, shape in shapes.items()]
    report(args, tables)


if __name__ == "__main__":
    main()
