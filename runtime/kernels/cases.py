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

from runtime.kernels.interface import Activation, AttentionRule, DeltaShape, Gate, Matrix, Routing, query_heads
from runtime.kernels.quantised import WeightFormat, head_dim_of

# Sizes are rounded up to one of these, and the last stands for all that are larger too.
MATMUL_ROWS = 1, 16, 32, 64, 128, 256, 512, 2048
LOGITS_ROWS = MATMUL_ROWS[:-2]
EXPERT_TOKENS = 16, 64, 512, 2048
ATTENTION_ROWS = 16, 32, 64, 128  # a request's queries x the heads that share a KV head
DELTA_QUERIES = 64, 256
SWIGLU = Activation(Gate.SILU)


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
    def of(cls, qkv: Tensor, kv: Tensor, shares_kv: bool) -> "Heads":
        heads = query_heads(qkv, kv, shares_kv)
        return cls(qkv.dtype, heads, kv.shape[2], head_dim_of(kv), kv.shape[3], kv.dtype == torch.int8)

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
    routing: Routing
    gate_up: MatrixShape
    down: MatrixShape
    activation: Activation = SWIGLU
    adds: bool = False
    scales_weights: bool = False

    def __str__(self) -> str:
        chosen, renormalise, sigmoid, groups, chosen_groups = self.routing
        gate, has_halves, limit, alpha = self.activation
        within = f" in {chosen_groups} of {groups} groups" if (chosen_groups, groups) != (1, 1) else ""
        clamp = f" ×{alpha:g} to {limit:g}" if (alpha, limit) != (1, 0) else ""
        matrices = f"{self.gate_up} {gate.name.lower()}{clamp}{_flags(self_gated=not has_halves)} {self.down}"
        flags = _flags(sigmoid=sigmoid, renormalise=renormalise, scaled=self.scales_weights, add=self.adds)
        tokens = _up_to(self.tokens, EXPERT_TOKENS)
        return f"experts {_name(self.dtype)} {chosen} of {self.count}{within}: {matrices}{flags}, tokens {tokens}"


@dataclass(frozen=True)
class AttentionCase(Case):
    operation = "attention_for"
    rows: int
    heads: Heads
    rule: AttentionRule
    whole_prompts: bool = False

    def __str__(self) -> str:
        scale, window, causal, has_sinks, shares_kv = self.rule
        within = f" window {window}" if window else ""
        flags = _flags(whole_prompts=self.whole_prompts, bidirectional=not causal, sinks=has_sinks, shared_KV=shares_kv)
        return f"attention {self.heads} ×{scale:.3g}{within}{flags}, rows {_up_to(self.rows, ATTENTION_ROWS)}"


@dataclass(frozen=True)
class RopeCase(Case):
    operation = "rope_store"
    heads: Heads
    rotated: int  # elements of a head
    norms: int = 0  # how many of q, k and v have one
    scales_queries: bool = False
    shares_kv: bool = False

    def __str__(self) -> str:
        norms = f" norm {'qkv'[: self.norms]}" if self.norms else ""
        flags = _flags(scaled=self.scales_queries, shared_KV=self.shares_kv)
        return f"rope {self.heads} rotary {self.rotated}{norms}{flags}"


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
        rule = "Mamba-2" if self.shape.is_mamba else "delta rule"
        return f"{rule} {_name(self.dtype)} {shape} {cell}, queries {_up_to(self.queries, DELTA_QUERIES)}"


@dataclass(frozen=True)
class NormCase(Case):
    operation = "rms_norm"
    dtype: torch.dtype
    width: int
    adds: bool = False
    groups: int = 1

    def __str__(self) -> str:
        groups = f" in {self.groups} groups" if self.groups > 1 else ""
        return f"norm {_name(self.dtype)} {self.width}{groups}{_flags(add=self.adds)}"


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
    operation = "gated"
    dtype: torch.dtype
    width: int
    gates: int  # of each token; 0 if all tokens share one
    gate: Gate

    def __str__(self) -> str:
        return f"{self.gate.name.lower()} gate {_name(self.dtype)} {self.width} by {self.gates}"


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
