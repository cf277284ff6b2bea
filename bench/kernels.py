"""Each kernel's speed on real shapes, against this device's ceilings and PyTorch's fused attention."""

import argparse
import itertools
from collections.abc import Callable
from functools import partial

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
        return row | (self.sweep(qkv, kv, batch) if sweep and self.device.type == "cuda" else {})

    def sweep(self, qkv: torch.Tensor, kv: torch.Tensor, batch: Batch) -> Row:
        from triton.runtime.errors import OutOfResources

        from runtime.kernels.triton.attention import launch_for, paged_attention

        config, times = self.config, {}
        group = config.heads // config.kv_heads
        processors = torch.cuda.get_device_properties(self.device).multi_processor_count
        usual = launch_for(batch.max_query_len * group, group, config.head_dim, config.dtype)
        for keys, warps, stages in itertools.product((32, 64, 128), (4, 8), (2, 3)):
            launch = usual._replace(keys=keys, warps=warps, stages=stages)
            try:
                times[launch] = self.seconds(partial(paged_attention, qkv, kv, batch, processors, launch))
            except OutOfResources:
                continue
        best = min(times, key=times.__getitem__)
        return {"best launch": str(best), "its ms": times[best] * 1e3}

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
    parser.add_argument("--sweep", action="store_true", help="on a GPU, also find attention's best launch shape")
    args = parse(parser, model="tiny")
    device = device_of(args)
    args.model = args.model or ("qwen3-8b" if device.type == "cuda" else "smollm2-360m")
    with computing_on(device):
        bench = Bench(args)
        attention = [
            bench.attention(*case, args.sweep)
            for case in ([(2, 64, 1), (1, 32, 32)] if args.tiny else _CASES[device.type])
        ]
        others = [bench.per_token(rows) for rows in (1, 32)]
    report(
        args,
        {
            "Ceilings": [bench.limits],
            f"Attention, {args.model}, {bench.kernels.name} kernels": attention,
            "Other kernels": others,
        },
    )


if __name__ == "__main__":
    main()
