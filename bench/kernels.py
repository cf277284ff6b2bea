"""The GPU kernels where a runtime is most easily slow, beside the card's limits and vLLM's times on an H100.

Each row is a case of `outrider check` at one exact size. It gives the fastest variant, which an engine would choose.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.common import Row, device_of, parse, parser_for, report
from runtime.executor.proofs.findings import Finding
from runtime.executor.proofs.kernels import timed
from runtime.executor.proofs.measuring import ceilings_of, seconds_each
from runtime.executor.proofs.site import Site
from runtime.executor.proofs.trials import TRIALS
from runtime.kernels import cases, kernels_for
from runtime.kernels.interface import CELL_POSITIONS, PLAIN, AttentionRule, DeltaShape, Kernels, Numerics, Routing
from runtime.kernels.quantised import WHOLE_ROW, WeightFormat
from runtime.model.loading.formats import INT4
from runtime.model.loading.schemes import INT8
from runtime.model.runner import computing_on

DTYPE = torch.bfloat16
_FORMATS = {"bfloat16": None, "int8": INT8, "int4": INT4}
_FORMATS |= {"FP8 by row": WeightFormat(8, WHOLE_ROW, True), "FP8 by block": WeightFormat(8, 128, True)}
# vLLM 0.24's microseconds on an H100 SXM, from ai-dynamo/aiconfigurator@095f58a (NVIDIA, Apache-2.0).
_VLLM = {
    "attention, 64 × 4096 keys, queries: 1": 353.6,
    "attention, 1 × 32768 keys, queries: 1": 67.7,
    "attention, 1 × 4096 keys, queries: 4096": 264.3,
    "bfloat16 matmul, rows: 1": 37.3,
    "bfloat16 matmul, rows: 32": 38.9,
    "bfloat16 matmul, rows: 4096": 489.2,
    "FP8 by row matmul, rows: 1": 27.8,
    "FP8 by row matmul, rows: 32": 28.4,
    "FP8 by row matmul, rows: 4096": 417.2,
    "FP8 by block matmul, rows: 4096": 401.4,
    "experts, tokens: 1": 49.1,
    "experts, tokens: 32": 422.3,
    "experts, tokens: 4096": 836.2,
}


class Shapes(NamedTuple):
    """By default, Qwen3-8B's heads and `down`, Qwen3-30B-A3B's experts and Qwen3.5-35B-A3B's recurrent layers."""

    heads: cases.Heads = cases.Heads(DTYPE, 32, 8, 128)
    attention: tuple[tuple[int, int, int], ...] = (  # requests, and each one's keys and queries
        (64, 4096, 1),
        (64, 4096, 5),
        (1, 32768, 1),
        (1, 4096, 4096),
    )
    matrix: tuple[int, int] = 4096, 12288
    rows: tuple[int, ...] = 1, 32, 4096
    experts: tuple[int, int, int, int] = 128, 8, 2048, 768  # how many, those chosen, and the two widths
    delta: DeltaShape = DeltaShape(16, 32, 128, 128)
    delta_spans: tuple[tuple[int, int], ...] = (64, 1), (1, 2048)  # requests, and each one's queries
    quantised_rows: int = 2**15


_TINY = Shapes(
    cases.Heads(DTYPE, 2, 1, 16), ((2, 32, 1),), (16, 128), (2,), (2, 1, 16, 16), DeltaShape(1, 1, 16, 16), ((1, 2),), 1
)


def _work(shapes: Shapes) -> Iterator[tuple[str, cases.Case, Any]]:
    """Each row's name, case and size."""
    heads = shapes.heads
    for requests, keys, queries in shapes.attention:
        rows = cases.bucket(queries * heads.group, cases.ATTENTION_ROWS)
        case = cases.AttentionCase(rows, heads, AttentionRule(heads.head_dim**-0.5))
        yield f"attention, {requests} × {keys} keys, queries: {queries}", case, [(keys - queries, queries)] * requests
    for name, format in _FORMATS.items():
        for rows in shapes.rows:
            matrix = cases.MatrixShape(*shapes.matrix, format)
            yield (
                f"{name} matmul, rows: {rows}",
                cases.LinearCase(cases.bucket(rows, cases.MATMUL_ROWS), DTYPE, matrix),
                rows,
            )
    count, chosen, hidden, inner = shapes.experts
    matrices = cases.MatrixShape(2 * inner, hidden), cases.MatrixShape(hidden, inner)
    for tokens in shapes.rows:
        experts = cases.ExpertsCase(cases.bucket(tokens, cases.EXPERT_TOKENS), DTYPE, count, Routing(chosen), *matrices)
        yield f"experts, tokens: {tokens}", experts, tokens
    delta = shapes.delta
    block_bytes = 4 * delta.value_heads * max(delta.head_state, CELL_POSITIONS * delta.record)
    for requests, queries in shapes.delta_spans:
        rule = cases.DeltaCase(cases.bucket(queries, cases.DELTA_QUERIES), DTYPE, delta, block_bytes, 1, 1)
        yield f"delta rule, {requests} × queries: {queries}", rule, [(0, queries)] * requests
    weights = shapes.quantised_rows * 8 * INT4.group
    yield f"quantising {weights:,} weights to int4", cases.ScaleSearchCase(DTYPE, INT4), shapes.quantised_rows


def _pytorch_attention(site: Site, heads: cases.Heads, spans: list[tuple[int, int]]) -> float:
    """The seconds of PyTorch's flash attention on keys that are not paged."""
    start, queries = spans[0]
    q = site.random(len(spans), heads.heads, queries, heads.head_dim, dtype=DTYPE)
    k, v = site.random(2, len(spans), heads.kv_heads, start + queries, heads.head_dim, dtype=DTYPE)
    attend = partial(F.scaled_dot_product_attention, q, k, v, is_causal=not start, enable_gqa=True)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH], set_priority=True):
        return seconds_each([attend] * 4, site.device)


def _measure(kernels: Kernels, site: Site, name: str, case: cases.Case, size: Any) -> Row:
    trial = TRIALS[type(case)](case, site, size)
    is_compared_with_plain = isinstance(case, cases.ScaleSearchCase)
    variants = [variant for variant in kernels.variants(case) if variant.name != PLAIN or is_compared_with_plain]
    findings = [timed(Finding(name, variant.name), trial, kernels, variant, DTYPE) for variant in variants]
    best, *others = sorted(findings, key=lambda finding: finding.seconds or 0)
    row: Row = {"work": name, "variant": best.variant, "µs": 1e6 * (best.seconds or 0)}
    row |= {"share of limit": best.share_of_limit, "vLLM's µs": _VLLM.get(name)}
    times = {other.variant: other.seconds or 0 for other in others}
    if isinstance(case, cases.AttentionCase):
        times["PyTorch's flash, unpaged"] = _pytorch_attention(site, case.heads, size)
    return row | {"others' µs": "; ".join(f"{variant} {1e6 * seconds:,.0f}" for variant, seconds in times.items())}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--batch-invariant", action="store_true", help="time the variants that this option allows")
    args = parse(parser)
    device = device_of(args)
    with computing_on(device):
        kernels = kernels_for(device, "triton", Numerics(args.batch_invariant, fp8_activations=True))
        site = Site(device, context=2**20, requests=2**10, tokens=2**14)
        limits = ceilings_of(device, DTYPE)
        rows = [_measure(kernels, site, *work) for work in _work(_TINY if args.tiny else Shapes())]
    ceilings = {"memory GB/s": limits.bytes_a_second / 1e9, "matmul GFLOP/s": limits.flops_a_second / 1e9}
    report(args, {"Ceilings": [ceilings], "Kernels": rows})


if __name__ == "__main__":
    main()
