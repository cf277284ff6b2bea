"""A case is a call of an operation without its values: all that decides which code runs, and how fast.

A kernel is proven, and chosen among its variants, for each case. A case's text is its key in the cache of proofs, so it
names every field.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from runtime.kernels.interface import DeltaShape, Gate, Matrix, query_heads
from runtime.kernels.quantised import WeightFormat, head_dim_of

# Sizes are rounded up to one of these, and the last stands for all that are larger too.
MATMUL_ROWS = 1, 16, 32, 64, 128, 256, 512, 2048
LOGITS_ROWS = MATMUL_ROWS[:-2]
EXPERT_TOKENS = 16, 64, 512, 2048
ATTENTION_ROWS = 16, 32, 64, 128  # a request's queries x the heads that share a KV head
DELTA_QUERIES = 64, 256


def bucket(size: int, buckets: Sequence[int]) -> int:
    return buckets[min(bisect_left(buckets, size), len(buckets) - 1)]


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _up_to(size: int, buckets: Sequence[int]) -> str:
    if size == buckets[-1]:
        return f">{buckets[-2]}"
    return "1" if size == 1 else f"≤{size}"


def _flags(**flags: object) -> str:
    return "".join(f" {name.replace('_', '-')}" for name, is_set in flags.items() if is_set)


class MatrixShape(NamedTuple):
    outputs: int
    inputs: int
    format: WeightFormat | None = None
    is_reordered: bool = False
    is_biased: bool = False
    scale: float = 1.0

    @classmethod
    def of(cls, matrix: Matrix, inputs: int) -> "MatrixShape":
        scaling = matrix.scaling
        is_reordered = scaling is not None and scaling.order is not None
        format = scaling.format if scaling else None
        return cls(matrix.outputs, inputs, format, is_reordered, matrix.bias is not None, matrix.scale)

    def __str__(self) -> str:
        format = f" {self.format}" if self.format else ""
        scale = f" ×{self.scale:g}" if self.scale != 1 else ""
        return f"{self.outputs}×{self.inputs}{format}{_flags(reordered=self.is_reordered, bias=self.is_biased)}{scale}"


class Heads(NamedTuple):
    """The shapes of a layer's `qkv` and `kv`."""

    dtype: torch.dtype
    heads: int
    kv_heads: int
    head_dim: int
    block_size: int = 16
    has_int8_kv: bool = False

    @classmethod
    def of(cls, qkv: Tensor, kv: Tensor) -> "Heads":
        return cls(qkv.dtype, query_heads(qkv, kv), kv.shape[2], head_dim_of(kv), kv.shape[3], kv.dtype == torch.int8)

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    def __str__(self) -> str:
        shape = f"{self.heads}:{self.kv_heads}×{self.head_dim}"
        return f"{_name(self.dtype)} {shape} block {self.block_size}{_flags(int8_KV=self.has_int8_kv)}"


@dataclass(frozen=True)
class Case:
    operation: ClassVar[str]  # the method of `Kernels`


@dataclass(frozen=True)
class LinearCase(Case):
    operation = "linear"
    rows: int
    dtype: torch.dtype
    matrix: MatrixShape
    has_norm: bool = False
    gate: Gate | None = None
    adds: bool = False
    float_out: bool = False

    def __str__(self) -> str:
        rows = _up_to(self.rows, LOGITS_ROWS if self.float_out else MATMUL_ROWS)
        gate = f" {self.gate.name.lower()}" if self.gate else ""
        flags = _flags(norm=self.has_norm, add=self.adds, logits=self.float_out)
        return f"matmul {_name(self.dtype)} {self.matrix}{gate}{flags}, rows {rows}"


@dataclass(frozen=True)
class ExpertsCase(Case):
    operation = "experts"
    tokens: int
    dtype: torch.dtype
    count: int
    chosen: int
    gate_up: MatrixShape
    down: MatrixShape
    gate: Gate = Gate.SILU
    renormalise: bool = True
    adds: bool = False

    def __str__(self) -> str:
        matrices = f"{self.gate_up} {self.gate.name.lower()} {self.down}"
        flags = _flags(renormalise=self.renormalise, add=self.adds)
        tokens = _up_to(self.tokens, EXPERT_TOKENS)
        return f"experts {_name(self.dtype)} {self.chosen} of {self.count}: {matrices}{flags}, tokens {tokens}"


@dataclass(frozen=True)
class AttentionCase(Case):
    operation = "attention_for"
    rows: int
    heads: Heads
    scale: float
    window: int = 0
    whole_prompts: bool = False
    causal: bool = True

    def __str__(self) -> str:
        window = f" window {self.window}" if self.window else ""
        flags = _flags(whole_prompts=self.whole_prompts, bidirectional=not self.causal)
        return f"attention {self.heads} ×{self.scale:.3g}{window}{flags}, rows {_up_to(self.rows, ATTENTION_ROWS)}"


@dataclass(frozen=True)
class RopeCase(Case):
    operation = "rope_store"
    heads: Heads
    rotated: int  # elements of a head
    has_norms: bool = False
    scales_queries: bool = False

    def __str__(self) -> str:
        return f"rope {self.heads} rotary {self.rotated}{_flags(norm=self.has_norms, scaled=self.scales_queries)}"


@dataclass(frozen=True)
class DeltaCase(Case):
    operation = "delta_rule"
    queries: int
    dtype: torch.dtype
    shape: DeltaShape
    block_bytes: int
    state_blocks: int
    log_blocks: int

    def __str__(self) -> str:
        shape = "{}:{}×{}:{}".format(*self.shape)
        cell = f"cell {self.state_blocks}+{self.log_blocks}×{self.block_bytes}"
        return f"delta rule {_name(self.dtype)} {shape} {cell}, queries {_up_to(self.queries, DELTA_QUERIES)}"


@dataclass(frozen=True)
class NormCase(Case):
    operation = "rms_norm"
    dtype: torch.dtype
    width: int
    adds: bool = False

    def __str__(self) -> str:
        return f"norm {_name(self.dtype)} {self.width}{_flags(add=self.adds)}"


@dataclass(frozen=True)
class ColumnsNormCase(Case):
    operation = "rms_norm_columns"
    dtype: torch.dtype
    width: int
    first: int
    columns: int

    def __str__(self) -> str:
        return f"norm {_name(self.dtype)} {self.columns} from {self.first} of {self.width}"


@dataclass(frozen=True)
class GatingCase(Case):
    operation = "sigmoid_gated"
    dtype: torch.dtype
    width: int
    gates: int

    def __str__(self) -> str:
        return f"sigmoid gate {_name(self.dtype)} {self.width} by {self.gates}"


@dataclass(frozen=True)
class PenaltiesCase(Case):
    operation = "penalise"
    vocab_size: int
    block_size: int

    def __str__(self) -> str:
        return f"penalties {self.vocab_size} block {self.block_size}"


@dataclass(frozen=True)
class MaskCase(Case):
    operation = "mask"
    vocab_size: int

    def __str__(self) -> str:
        return f"mask {self.vocab_size}"


@dataclass(frozen=True)
class SampleCase(Case):
    operation = "sample"
    vocab_size: int

    def __str__(self) -> str:
        return f"sample {self.vocab_size}"


@dataclass(frozen=True)
class ScaleSearchCase(Case):
    operation = "search_scales"
    dtype: torch.dtype
    format: WeightFormat

    def __str__(self) -> str:
        return f"quantise {_name(self.dtype)} to {self.format}"
