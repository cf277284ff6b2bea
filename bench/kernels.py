"""Each kernel's speed on real shapes, against this device's ceilings and PyTorch's fused attention."""

import argparse
import itertools
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.common import Row, ceilings, device_of, median_seconds, model_path, parse, parser_for, random_block, report
from runtime.executor.memory import free_host_bytes
from runtime.kernels import kernels_for
from runtime.kernels.interface import (
    CELL_POSITIONS,
    CONV_WIDTH,
    Batch,
    Cells,
    DeltaRule,
    DeltaShape,
    Experts,
    Gate,
    Matrix,
    Norm,
)
from runtime.kernels.quantised import stack
from runtime.model.chunk import Chunk
from runtime.model.graphs import cuda_recorder
from runtime.model.loading.describe import load_config
from runtime.model.loading.formats import INT4
from runtime.model.loading.quantising import fuse_and_quantise
from runtime.model.loading.schemes import INT8
from runtime.model.rope import rotary_for
from runtime.model.runner import computing_on
from runtime.model.staging import pack_batch, upload, view_batch
from runtime.paged_kv.cache import allocate_cache
from runtime.paged_kv.groups import GroupBlocks

_BLOCK = 16
# For each case, every request's context, and how many queries each has.
_CASES = {
    "cuda": [
        *(([4096] * 64, queries) for queries in (1, 5)),
        *(([32768], queries) for queries in (1, 5)),
        ([32768] + [512] * 63, 1),
        ([4096], 4096),
    ],
    "cpu": [([2048] * 32, 1), ([2048] * 32, 5), ([8192], 1), ([1024], 1024)],
}
_SAMPLING = {"greedy": (0, 0.0, 1.0), "top-p": (0, 1.0, 0.9), "top-k and top-p": (20, 0.6, 0.95)}

# Qwen3-30B-A3B's experts (how many, those chosen, and the two widths) and Qwen3.5-35B-A3B's recurrent layers.
_EXPERTS, _DELTA = (128, 8, 2048, 768), DeltaShape(16, 32, 128, 128)
_TINY_EXPERTS, _TINY_DELTA = (2, 1, 64, 64), DeltaShape(1, 1, 16, 16)


def _neighbours_of(launch: Any) -> list[Any]:
    """A launch shape, and each that has one of its fields doubled or halved."""
    changes = [(name, int(value * factor)) for name, value in launch._asdict().items() for factor in (2, 0.5)]
    return [launch, *(launch._replace(**{name: value}) for name, value in changes if value and name != "rows")]


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.device = device_of(args)
        self.config = load_config(model_path(args.model), kv_cache_dtype=args.kv_cache_dtype)
        self.format = {"int4": INT4, "int8": INT8, None: None}[args.quantization]
        self.kernels = kernels_for(self.device)
        self.limits = ceilings(self.device, self.config.dtype, args.tiny)
        self.on_gpu = self.device.type == "cuda"
        self.on_triton = self.kernels.name.startswith("triton")
        self.free_bytes = torch.cuda.mem_get_info(self.device)[0] if self.on_gpu else free_host_bytes()

    def random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self.device, dtype=self.config.dtype)

    def seconds(self, run: Callable[[], object], calls: int = 10) -> float:
        """The time of one call. On a GPU the calls replay as a graph, so that Python's share is not timed."""
        if not self.on_gpu:
            return median_seconds(run, self.device, repeats=1 if self.on_triton else 7)  # the interpreter is slow
        return median_seconds(cuda_recorder(self.device)(lambda: [run() for _ in range(calls)]), self.device) / calls

    def paged(self, contexts: list[int], queries: int) -> tuple[torch.Tensor, list[torch.Tensor], Batch]:
        """A batch on shuffled blocks of the engine's own cache, with as many of the model's layers as fit."""
        config = self.config
        counts = [context // _BLOCK for context in contexts]
        tokens = len(contexts) * queries
        tables = torch.randperm(sum(counts)).split(counts)
        chunks = [Chunk([0] * queries, len(table) * _BLOCK - queries, table.tolist()) for table in tables]
        packed = upload(pack_batch(chunks, [_BLOCK], tokens, len(chunks)), self.device)
        fitting = int(0.6 * self.free_bytes) // (sum(counts) * config.kv_layout(_BLOCK, 1).block_bytes)
        cache = allocate_cache(config.kv_layout(_BLOCK, min(config.layers, max(1, fitting))), sum(counts), self.device)
        qkv = self.random(tokens, (config.heads + 2 * config.kv_heads) * config.head_dim)
        return (
            qkv,
            list(cache.copy_(random_block(cache)).unbind(1)),
            view_batch(packed, 1, tokens, len(chunks), queries)[1][0],
        )

    def attention(self, contexts: list[int], queries: int, sweep: bool) -> Row:
        """A layer's time, in a pass through all the cache's layers."""
        config = self.config
        qkv, layers, batch = self.paged(contexts, queries)

        def run(prepare: Callable[..., Any], **options: Any) -> None:
            attend = prepare(batch, qkv, layers[0], config.attention_scale, 0, **options)
            for kv in layers:
                attend(qkv, kv)

        seconds = self.seconds(partial(run, self.kernels.attention_for), 1) / len(layers)
        flops = sum(4 * queries * (context - queries / 2) * config.heads * config.head_dim for context in contexts)
        described = " + ".join(f"{contexts.count(context)} × {context}" for context in dict.fromkeys(contexts))
        row: Row = {"contexts": described, "queries": queries, "layers": len(layers), "µs": seconds * 1e6}
        row["share of bandwidth"] = layers[0].nbytes / seconds / 1e9 / self.limits["memory GB/s"]
        row["GFLOP/s"] = flops / seconds / 1e9
        if len(set(contexts)) == 1:
            theirs = self.pytorch_seconds(len(contexts), contexts[0], queries)
            row["speed over PyTorch's flash, unpaged"] = theirs[0] / seconds
            row["over its best"] = min(theirs) / seconds
        if sweep and self.on_triton:
            from runtime.kernels.triton.attention import launch_for, paged_attention

            gpu, group = self.kernels.gpu, config.heads // config.kv_heads  # type: ignore[attr-defined]
            usual = launch_for(queries * group, group, layers[0], config.dtype, gpu)
            shapes = itertools.product((32, 64, 128), (4, 8), (3, 5, 7))
            launches = [usual._replace(keys=keys, warps=warps, stages=stages) for keys, warps, stages in shapes]
            row |= self.best(launches, partial(run, paged_attention, gpu=gpu), len(layers))
        return row

    def pytorch_seconds(self, requests: int, context: int, queries: int) -> list[float]:
        """The times of PyTorch's flash attention and, on a GPU, of its cuDNN attention."""
        config, times = self.config, []
        q = self.random(requests, config.heads, queries, config.head_dim)
        k, v = self.random(2, requests, config.kv_heads, context, config.head_dim)
        attend = partial(F.scaled_dot_product_attention, q, k, v, is_causal=queries == context, enable_gqa=True)
        for backend in [SDPBackend.FLASH_ATTENTION, *[SDPBackend.CUDNN_ATTENTION] * self.on_gpu]:
            with sdpa_kernel([backend, SDPBackend.MATH], set_priority=True):
                times.append(self.seconds(attend))
        return times

    def best(self, launches: list[Any], run: Callable[..., object], launches_a_run: int) -> Row:
        """The fastest of the launch shapes. With no GPU only the first runs, in Triton's interpreter."""
        from triton.compiler.errors import CompilationError
        from triton.runtime.errors import OutOfResources

        times = {}
        for launch in launches if self.on_gpu else launches[:1]:
            with suppress(OutOfResources, CompilationError):
                times[launch] = self.seconds(partial(run, launch=launch), 1) / launches_a_run
        best = min(times, key=times.__getitem__)
        return {"best launch": str(best), "its µs": times[best] * 1e6}

    def held(self, floats: torch.Tensor) -> Matrix:
        """Packs a matrix, or the experts' matrices, as the engine would, in the format asked for."""
        if floats.dim() == 2:
            return self.kernels.pack(fuse_and_quantise([floats], self.format, self.kernels))
        # Quantising each expert would take most of the run.
        one = fuse_and_quantise([floats[0]], self.format, self.kernels)
        return self.kernels.pack(floats if isinstance(one, torch.Tensor) else stack([one] * len(floats)))

    def linear(self, name: str, rows: int, outputs: int, inputs: int, sweep: bool) -> Row:
        """Our matmul beside torch's of floats. Each goes through more matrices than a GPU's cache holds."""
        x = self.random(rows, inputs)
        size = self.config.matrix_bytes(self.format, outputs, inputs)
        count = min(256, -(-(2**28) // size)) if self.on_gpu else 1
        floats = [self.random(outputs, inputs) for _ in range(count)]
        first = self.held(floats[0])
        matrices = [first.mapped(torch.clone) for _ in range(count)]
        ours = self.seconds(lambda: [self.kernels.linear(x, matrix) for matrix in matrices], 1) / count
        theirs = self.seconds(lambda: [F.linear(x, weights) for weights in floats], 1) / count
        row: Row = {"matrix": name, "rows": rows, "µs": ours * 1e6, "speed over torch's": theirs / ours}
        row["share of bandwidth"] = size / ours / 1e9 / self.limits["memory GB/s"]
        if sweep and rows <= 64:
            row |= self.best_matmul(x, matrices)
        return row

    def best_matmul(self, x: torch.Tensor, matrices: list[Matrix]) -> Row:
        from runtime.kernels.triton import matmul, tile_matmul

        gpu = self.kernels.gpu  # type: ignore[attr-defined]
        out = self.random(len(x), matrices[0].outputs)
        multiply: Callable[..., None]
        if len(x) > 1:
            usual: Any = tile_matmul.launch_for(len(x), matrices[0], x.dtype, gpu)
            multiply = partial(tile_matmul.tile_matmul, out, x)
        else:
            usual = matmul.launch_for(matrices[0], gate=None)
            multiply = partial(matmul.row_matmul, out, x, norm=None)

        def run(launch: Any) -> None:
            for matrix in matrices:
                multiply(matrix, gate=None, add=False, gpu=gpu, launch=launch)

        return self.best(_neighbours_of(usual), run, len(matrices))

    def experts(self, tokens: int, count: int, chosen: int, hidden: int, inner: int) -> Row:
        """Times one layer of experts with its router. Random tokens spread evenly over the experts."""
        gate_up, down = (self.held(self.random(count, *shape)) for shape in ((2 * inner, hidden), (hidden, inner)))
        experts = Experts(self.kernels.pack(self.random(count, hidden)), gate_up, down, Gate.SILU, chosen, True)
        batches = [self.random(tokens, hidden) for _ in range(8 if self.on_gpu else 1)]
        seconds = self.seconds(lambda: [self.kernels.experts(x, experts) for x in batches], 1) / len(batches)
        share_read = 1 - (1 - chosen / count) ** tokens
        size = share_read * sum(part.nbytes for matrix in (gate_up, down) for part in matrix.by_output)
        return {
            "tokens": tokens,
            "µs": seconds * 1e6,
            "share of bandwidth": size / seconds / 1e9 / self.limits["memory GB/s"],
            "GFLOP/s": 6 * tokens * chosen * hidden * inner / seconds / 1e9,
        }

    def delta_rule(self, shape: DeltaShape, requests: int, start: int, queries: int) -> Row:
        """Times one gated delta layer. A request's cells are a block each for the state and the log."""
        heads, tokens = shape.value_heads, requests * queries
        channels = 2 * shape.key_heads * shape.key_dim + heads * shape.value_dim
        block_bytes = 4 * heads * max(shape.head_state, CELL_POSITIONS * shape.record)
        cells = Cells(torch.zeros(4 * requests, block_bytes, dtype=torch.uint8, device=self.device), 1, 1, 0)
        own_blocks = torch.arange(4 * requests).view(requests, 4).tolist()
        chunks = [Chunk([0] * queries, start, [0], other_groups=[GroupBlocks(blocks, -4)]) for blocks in own_blocks]
        packed = upload(pack_batch(chunks, [start + queries, 0], tokens, requests), self.device)
        _, (_, batch) = view_batch(packed, 2, tokens, requests, queries)
        conv, rates, biases, gains = (
            self.random(*size).float() for size in ((CONV_WIDTH, channels), (heads,), (heads,), (shape.value_dim,))
        )
        rule = DeltaRule(shape, conv, rates.abs(), biases, Norm(gains, 1e-6))
        qkvz, ba = self.random(tokens, channels + heads * shape.value_dim), self.random(tokens, 2 * heads)
        seconds = self.seconds(partial(self.kernels.delta_rule, qkvz, ba, rule, cells, batch))
        return {"requests": requests, "earlier positions": start, "queries": queries, "µs": seconds * 1e6}

    def per_token(self, rows: int) -> Row:
        config, kernels = self.config, self.kernels
        hidden = self.random(rows, config.hidden_size)
        qkv, layers, batch = self.paged([_BLOCK] * rows, 1)
        rotary = rotary_for(config.kinds[0].rope, _BLOCK, self.device)
        logits = 3 * self.random(rows, config.vocab_size).float()
        runs: dict[str, Callable[[], object]] = {
            "norm": partial(kernels.rms_norm, hidden, Norm(self.random(config.hidden_size).float(), 1e-6)),
            "rope and store": partial(kernels.rope_store, qkv, layers[0], batch, rotary),
        }
        for name, (top_k, temperature, top_p) in _SAMPLING.items():
            floats = torch.tensor([[temperature, top_p, 0]] * rows).view(torch.int32)
            settings = torch.cat([torch.randint(2**31, (rows, 2)).int(), torch.full((rows, 1), top_k).int(), floats], 1)
            runs[name] = partial(kernels.sample, logits, settings.to(self.device))
        return {"rows": rows} | {f"{name} µs": self.seconds(run) * 1e6 for name, run in runs.items()}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--model", help="a bundled shape; default: qwen3-8b on a GPU, else smollm2-360m")
    parser.add_argument("--sweep", action="store_true", help="also find the Triton kernels' best launch shapes")
    parser.add_argument("--quantization", choices=("int8", "int4"), help="the format of the matmuls' weights")
    parser.add_argument("--kv-cache-dtype", default="auto", choices=("auto", "int8"))
    args = parse(parser, model="tiny")
    device = device_of(args)
    args.model = args.model or ("qwen3-8b" if device.type == "cuda" else "smollm2-360m")
    with computing_on(device):
        bench = Bench(args)
        cases = [([32, 32], 1), ([32], 32)] if args.tiny else _CASES[device.type]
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
            heights = (1, 8) if args.tiny else (1, 8, 32, 64, 4096) if args.quantization else (1, 8, 32)
            tables["Matmuls"] = [
                bench.linear(name, rows, *shape, args.sweep) for rows in heights for name, shape in shapes.items()
            ]
            experts, delta = (_TINY_EXPERTS, _TINY_DELTA) if args.tiny else (_EXPERTS, _DELTA)
            tables["Experts"] = [bench.experts(tokens, *experts) for tokens in ((2,) if args.tiny else (1, 32, 4096))]
            spans = [(1, 0, 2)] if args.tiny else [(1, 1000, 1), (64, 1000, 1), (1, 0, 2048), (8, 0, 2048)]
            tables["The gated delta rule"] = [bench.delta_rule(delta, *span) for span in spans]
    report(args, tables)


if __name__ == "__main__":
    main()
