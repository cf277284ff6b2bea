"""Kernels that compute nothing, and only note what the Triton back end would launch in their place."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from runtime.executor.emulated.card import EXPERTS, FP8_MATMUL, MATMUL
from runtime.kernels.interface import (
    CELL_POSITIONS,
    Attention,
    AttentionRule,
    Batch,
    Cells,
    DeltaRule,
    Experts,
    Gate,
    Kernels,
    Matrix,
    Norm,
    Numerics,
    Rotary,
    query_heads,
)
from runtime.kernels.quantised import head_dim_of

# A matmul takes in its norm on one row, and its gate on up to 16. On more rows, each is a kernel of its own.
_NORM_APART_FROM, _GATE_APART_FROM = 2, 17
_FP8_FROM = 257  # From this many rows on, a checkpoint that was made for FP8 activations uses them.
_EXPERT_LAUNCHES = 5  # choosing, listing, two matmuls and summing


class Kernel(NamedTuple):
    """The bytes that one operation moves and the arithmetic that it does, in terms that hold for any batch."""

    row_bytes: float = 0
    row_operations: float = 0
    weight_bytes: float = 0
    weight_share: float = 1  # the part of the weights that one row reads: less than all for experts
    request_bytes: float = 0
    kind: str | None = None  # which of the card's fits prices it
    steps: float = 0  # as `KernelFit` counts them
    row_steps: float = 0
    launches: int = 1
    rows: range = range(2**62)  # On other numbers of rows, the kernel is not launched.


class AttentionKernel(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    itemsize: int  # the bytes of a query's element
    key_bytes: int  # the bytes that are read for each cached position that a request sees
    window: int


def matmul(matrix: Matrix, inputs: int, itemsize: int) -> Kernel:
    """Quantised weights are unpacked to floats, so they save bytes and no arithmetic."""
    outputs = matrix.outputs
    weight_bytes = matrix.scaling.format.bytes_of(outputs, inputs) if matrix.scaling else outputs * inputs * itemsize
    return Kernel((inputs + outputs) * itemsize, 2 * inputs * outputs, weight_bytes, kind=MATMUL, steps=inputs)


def _from(least_rows: int) -> range:
    return range(least_rows, Kernel().rows.stop)


def _row_bytes(*tensors: Tensor) -> int:
    """The bytes that tensors with no rows would have for each row."""
    return sum(math.prod(filter(None, each.shape)) * each.itemsize for each in tensors)


@dataclass
class Recording:
    kernels: Counter[Kernel] = field(default_factory=Counter)
    attentions: Counter[AttentionKernel] = field(default_factory=Counter)
    all_reduces: Counter[int] = field(default_factory=Counter)  # by the bytes of a row
    windows: dict[int, int] = field(default_factory=dict)  # by the cache groups that attention reads; 0 for no window


class CountingKernels(Kernels):
    """Activations have no rows. The object also stands for the first of `size` shards, to count their all-reduces."""

    name = "emulated"
    rank = 0
    penalise = mask = sample = gather = NotImplemented  # The loop of layers calls none of these.

    def __init__(self, shards: int, numerics: Numerics = Numerics()) -> None:
        self.size = shards
        self._has_fp8_activations = numerics.fp8_activations and not numerics.batch_invariant
        self.recording = Recording()  # A `Roofline` replaces this before each forward that it records.

    def _launch(self, *kernels: Kernel) -> None:
        self.recording.kernels.update(kernels)

    def sum(self, tensor: Tensor) -> Tensor:
        self.recording.all_reduces[_row_bytes(tensor)] += 1
        return tensor

    def search_scales(self, *_: object, **__: object) -> None:
        """Weights without values have no scales to find."""

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        norm: Norm | None = None,
        gate: Gate | None = None,
        add_to: Tensor | None = None,
        float_out: bool = False,
    ) -> Tensor:
        out = x.new_empty(0, matrix.outputs // 2 if gate else matrix.outputs)
        if norm:
            self._launch(Kernel(_row_bytes(x, x), rows=_from(_NORM_APART_FROM)))
        kernel = matmul(matrix, x.shape[1], x.itemsize)
        if self._has_fp8_activations and matrix.scaling and matrix.scaling.format.is_fp8:
            rounding = Kernel(1.5 * _row_bytes(x), rows=_from(_FP8_FROM))
            self._launch(rounding, kernel._replace(kind=FP8_MATMUL, rows=_from(_FP8_FROM)))
            kernel = kernel._replace(rows=range(_FP8_FROM))
        self._launch(kernel)
        if gate:
            self._launch(Kernel(3 * _row_bytes(out), rows=_from(_GATE_APART_FROM)))
        return out

    def experts(self, x: Tensor, router_logits: Tensor, experts: Experts, add_to: Tensor | None = None) -> Tensor:
        count = router_logits.shape[1]
        chosen = experts.routing.chosen
        gate_up = matmul(experts.gate_up, x.shape[1], x.itemsize)
        down = matmul(experts.down, experts.activation.width(experts.gate_up.outputs), x.itemsize)
        layer = Kernel(
            row_bytes=chosen * (gate_up.row_bytes + down.row_bytes + _row_bytes(x)),
            row_operations=chosen * (gate_up.row_operations + down.row_operations),
            weight_bytes=count * (gate_up.weight_bytes + down.weight_bytes),
            weight_share=chosen / count,
            kind=EXPERTS,
            row_steps=chosen,
            launches=_EXPERT_LAUNCHES,
        )
        self._launch(layer)
        return x

    def rms_norm(self, x: Tensor, norm: Norm, add_to: Tensor | None = None) -> Tensor:
        self._launch(Kernel(_row_bytes(x, x) if add_to is None else _row_bytes(x, x, add_to)))
        return x

    def rms_norm_columns(self, x: Tensor, first: int, norm: Norm) -> Tensor:
        self.rms_norm(x[:, : len(norm.gains)], norm)
        return x

    def rope_store(
        self, qkv: Tensor, kv: Tensor, batch: Batch, rotary: Rotary, norms: Norm | None = None, shares_kv: bool = False
    ) -> Tensor:
        self._launch(Kernel(_row_bytes(qkv, qkv)))
        return qkv

    def attention_for(self, batch: Batch, like_qkv: Tensor, like_kv: Tensor, rule: AttentionRule) -> Attention:
        self.recording.windows[batch.group] = rule.window
        heads = query_heads(like_qkv, like_kv, rule.shares_kv)
        head_dim = head_dim_of(like_kv)
        key_bytes = _row_bytes(like_kv[:, :, :, 0])
        kernel = AttentionKernel(heads, like_kv.shape[2], head_dim, like_qkv.itemsize, key_bytes, rule.window)

        def attend(qkv: Tensor, kv: Tensor, sinks: Tensor | None) -> Tensor:
            self.recording.attentions[kernel] += 1
            return qkv.new_empty(0, heads * head_dim)

        return attend

    def delta_rule(self, qkvz: Tensor, ba: Tensor, rule: DeltaRule, cells: Cells, batch: Batch) -> Tensor:
        """Each request reads a float32 state and, on average, half of a cell's log."""
        shape = rule.shape
        head_bytes = 4 * shape.head_state + shape.record * qkvz.itemsize * CELL_POSITIONS / 2
        out = qkvz.new_empty(0, shape.value_heads * shape.value_dim)
        self._launch(Kernel(_row_bytes(qkvz, out), request_bytes=shape.value_heads * head_bytes))
        return out

    def gated(self, x: Tensor, gates: Tensor, gate: Gate) -> Tensor:
        self._launch(Kernel(_row_bytes(x, gates, x)))
        return x
