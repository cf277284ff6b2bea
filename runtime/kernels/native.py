"""The CPU back end: packs weights and calls the kernels of `csrc/cpu`."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.kernels import _cpu  # type: ignore[attr-defined]  # after torch, to share its OpenMP threads
from runtime.kernels.cores import FreeCores
from runtime.kernels.interface import (
    Attention,
    AttentionRule,
    Batch,
    Cells,
    DeltaRule,
    Experts,
    Forward,
    Gate,
    Kernels,
    Matrix,
    Norm,
    Penalised,
    Rotary,
    gate_stride,
    query_heads,
)
from runtime.kernels.pages import huge_pages, untouched_pages_count
from runtime.kernels.quantised import Quantised, WeightFormat, head_dim_of
from runtime.kernels.scale_search import OVERSHOOTS, REFITS

_DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_PANEL, _STRIP = 16, 64  # csrc/cpu/kernels.h describes the packed layout.
_SLAB_BYTES = 256 << 20
_MOST_REPLAYED_TOKENS = 256  # With more tokens, Python's share of a forward's time does not show.


def instruction_sets() -> list[str]:
    """The instruction sets that this CPU can run, fastest first."""
    return list(_cpu.supported_kernels())


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _paged(kv: Tensor) -> Any:
    return _cpu.PagedKv(kv.data_ptr(), kv.stride(0), *kv.shape[2:], head_dim_of(kv))


def _weights(matrix: Matrix) -> Any:
    values, scaling = matrix.weights, matrix.scaling
    if scaling is None:
        return _cpu.Weights(values.data_ptr(), values.shape[1] * values.shape[3])
    addresses = map(_address, (values, scaling.scales, scaling.zeros, scaling.factors, scaling.order))
    bits, group, _ = scaling.format
    return _cpu.Weights(*addresses, scaling.scales.shape[1] * group, bits, group)


def _batch(batch: Batch) -> Any:
    tensors = batch.positions, batch.slots, batch.query_starts, batch.kv_lens, batch.table_starts, batch.block_ids
    return _cpu.Batch(*map(_address, tensors), len(batch.slots), len(batch.kv_lens), batch.group)


def _new(rows: int, width: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(rows, width, dtype=dtype)


class _RecordedBuffers:
    """The memory of a recording's activations. A buffer outlives its tensor, and then serves a later call."""

    def __init__(self) -> None:
        self._unused: dict[int, list[Tensor]] = defaultdict(list)

    def new(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        unused = self._unused[size := rows * width * dtype.itemsize]
        buffer = unused.pop() if unused else torch.empty(size, dtype=torch.uint8)
        loan = buffer.numpy().data
        weakref.finalize(loan, unused.append, buffer)
        return torch.frombuffer(loan, dtype=dtype).view(rows, width)


class NativeKernels(Kernels):
    def __init__(self, instruction_set: str) -> None:
        self.name = instruction_set
        self._table = _cpu.supported_kernels()[instruction_set]
        self._queue = _cpu.Queue(self._table, False)
        self._new: Callable[[int, int, torch.dtype], Tensor] = _new
        self._slab = torch.empty(0, dtype=torch.uint8)
        self._packs_to_copy = False
        self._cores = FreeCores()

    def computing(self) -> AbstractContextManager[None]:
        return self._cores.taken()

    def replayed(self, forward: Forward, like_hidden: Tensor, groups: int) -> Forward:
        recording = _cpu.Queue(self._table, True)
        buffers = _RecordedBuffers()
        immediate = self._queue
        static = like_hidden.new_empty(_MOST_REPLAYED_TOKENS, like_hidden.shape[1])
        nothing = torch.empty(0, dtype=torch.int32)
        empty = Batch(nothing, nothing, nothing, nothing, nothing, nothing, max_query_len=0)
        self._queue, self._new = recording, buffers.new
        try:
            forward(static, [replace(empty, group=group) for group in range(groups)])
        finally:
            self._queue, self._new = immediate, _new

        def replay(hidden: Tensor, batches: Sequence[Batch], kept_alive: object = buffers) -> None:
            if len(hidden) > _MOST_REPLAYED_TOKENS:
                forward(hidden, batches)
                return
            rows = static[: len(hidden)].copy_(hidden)
            recording.replay(list(map(_batch, batches)))
            hidden.copy_(rows)

        return replay

    @contextmanager
    def packing_to_copy(self) -> Iterator[None]:
        self._packs_to_copy = True
        try:
            yield
        finally:
            self._packs_to_copy = False

    def _allocate(self, size: int) -> Tensor:
        if self._packs_to_copy:  # Touching a new page costs more than filling it.
            return torch.empty(size, dtype=torch.uint8)
        if size > len(self._slab):
            self._slab = huge_pages(size if untouched_pages_count() else max(size, _SLAB_BYTES))
        piece, self._slab = self._slab[:size], self._slab[size:]
        return piece

    def search_scales(
        self, codes: Tensor, scales: Tensor, zeros: Tensor, weights: Tensor, importance: Tensor, format: WeightFormat
    ) -> None:
        addresses = map(_address, (codes, scales, zeros, weights, importance))
        settings = OVERSHOOTS[format.bits], REFITS[format.bits]
        self._queue.quantise(
            _DTYPE_CODES[weights.dtype], *addresses, *weights.shape, format.bits, format.group, *settings
        )

    def _in_panels(self, matrix: Tensor) -> Tensor:
        """Packs [outputs, columns] as [panels, columns, _PANEL, 1], in huge pages."""
        if matrix.shape[-2] % _STRIP:
            matrix = F.pad(matrix, (0, 0, 0, -matrix.shape[-2] % _STRIP))
        panels = matrix.reshape(-1, _PANEL, matrix.shape[-1], 1).transpose(1, 2)
        return self._allocate(matrix.nbytes).view(matrix.dtype).view(panels.shape).copy_(panels)

    def pack(self, weights: Tensor | Quantised, bias: Tensor | None = None, scale: float = 1.0) -> Matrix:
        if isinstance(weights, Tensor):
            pairs = F.pad(weights, (0, 1)) if weights.shape[-1] % 2 else weights
            # Two bfloat16 neighbours stay together, as one word.
            words = pairs.contiguous().view(torch.int32) if weights.dtype == torch.bfloat16 else pairs
            packed = self._in_panels(words).view(weights.dtype)
            return Matrix(packed, bias, weights.shape[-2], scale)
        codes, scaling = weights
        assert not scaling.format.is_fp8, "the native kernels have no FP8"
        quads = codes.contiguous().view(torch.int32)
        if scaling.format.bits == 4:
            quads = (quads[..., 1::2] << 4).bitwise_or_(quads[..., 0::2])
        return Matrix(self._in_panels(quads), bias, codes.shape[-2], scale, scaling.mapped(self._in_panels))

    def first_outputs(self, matrix: Matrix, outputs: int) -> Matrix:
        panels = -(-outputs // _STRIP) * (_STRIP // _PANEL)
        return replace(matrix.mapped(lambda tensor: tensor[:panels]), outputs=outputs)

    def copy_outputs(self, source: Matrix, outputs: Tensor, to: Matrix, places: Tensor) -> None:
        for whole, part in zip(source.by_output, to.by_output, strict=True):
            part[places // _PANEL, :, places % _PANEL] = whole[outputs // _PANEL, :, outputs % _PANEL]

    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        panel, place = tokens // _PANEL, tokens % _PANEL

        def rows_of(panels: Tensor) -> Tensor:
            return panels[panel, :, place].flatten(1).contiguous()

        rows, scaling = rows_of(table.weights), table.scaling
        if scaling is None:
            return rows
        quads = rows if scaling.format.bits == 8 else torch.stack([rows, rows >> 4], dim=2).flatten(1) & 0x0F0F0F0F
        return Quantised(quads.view(torch.uint8), scaling.mapped(rows_of)).dequantised().to(scaling.dtype).contiguous()

    def copy(self, x: Tensor, to: Tensor) -> None:
        self._normalise(to, x, None, add=False)

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        norm: Norm | None = None,
        gate: Gate | None = None,
        add_to: Tensor | None = None,
        float_out: bool = False,
    ) -> Tensor:
        x = self.rms_norm(x, norm) if norm else x
        rows, inputs = x.shape
        dtype = _DTYPE_CODES[x.dtype]
        adding = add_to is not None
        y = self._new(rows, matrix.outputs, torch.float32 if float_out else x.dtype) if add_to is None else add_to
        operands = y.data_ptr(), x.data_ptr(), _weights(matrix), _address(matrix.bias)
        self._queue.linear(dtype, *operands, rows, inputs, matrix.outputs, matrix.scale, float_out, adding)
        if gate is None:
            return y
        assert not (adding or float_out)
        left, right = y.chunk(2, dim=1)
        return self._gate(self._new(rows, matrix.outputs // 2, x.dtype), right, left, gate)

    def _gate(self, out: Tensor, x: Tensor, gates: Tensor, gate: Gate) -> Tensor:
        strides = x.stride(0), gate_stride(gates)
        self._queue.gated(
            _DTYPE_CODES[x.dtype], *map(_address, (out, x, gates)), *x.shape, gates.shape[-1], *strides, gate
        )
        return out

    def experts(self, x: Tensor, router_logits: Tensor, experts: Experts, add_to: Tensor | None = None) -> Tensor:
        gate_up, down = experts.gate_up, experts.down
        out = self._new(len(x), x.shape[1], x.dtype) if add_to is None else add_to
        self._queue.experts(
            _DTYPE_CODES[x.dtype],
            *map(_address, (out, x, router_logits, gate_up.bias, down.bias)),
            *map(_weights, (gate_up, down)),
            *x.shape,
            experts.activation.width(gate_up.outputs),
            router_logits.shape[1],
            _cpu.Activation(*experts.activation),
            _cpu.Router(*experts.routing, _address(experts.score_biases), _address(experts.weight_scales)),
            down.scale,
            add_to is not None,
        )
        return out

    def _normalise(self, out: Tensor, x: Tensor, norm: Norm | None, add: bool) -> Tensor:
        gains, eps = norm or (None, 0.0)
        addresses = map(_address, (out, x, gains))
        width = x.shape[1] if gains is None else gains.shape[-1]
        self._queue.rms_norm(
            _DTYPE_CODES[x.dtype], *addresses, len(x), x.shape[1] // width, width, x.stride(0), eps, add
        )
        return out

    def rms_norm(self, x: Tensor, norm: Norm, add_to: Tensor | None = None) -> Tensor:
        out = self._new(len(x), x.shape[1], x.dtype) if add_to is None else add_to
        return self._normalise(out, x, norm, add=add_to is not None)

    def rms_norm_columns(self, x: Tensor, first: int, norm: Norm) -> Tensor:
        columns = x.narrow(1, first, len(norm.gains))
        self._normalise(columns, columns, norm, add=False)
        return x

    def rope_store(
        self, qkv: Tensor, kv: Tensor, batch: Batch, rotary: Rotary, norms: Norm | None = None, shares_kv: bool = False
    ) -> Tensor:
        gains, eps = norms or (None, 0.0)
        self._queue.rope_store(
            _DTYPE_CODES[qkv.dtype],
            qkv.data_ptr(),
            _paged(kv),
            _batch(batch),
            *map(_address, (gains, *rotary)),
            0 if gains is None else len(gains),
            query_heads(qkv, kv, shares_kv),
            rotary.table.shape[1] // 2,
            eps,
            shares_kv,
        )
        return qkv

    def attention_for(self, batch: Batch, like_qkv: Tensor, like_kv: Tensor, rule: AttentionRule) -> Attention:
        heads = query_heads(like_qkv, like_kv, rule.shares_kv)

        def attend(qkv: Tensor, kv: Tensor, sinks: Tensor | None) -> Tensor:
            out = self._new(len(qkv), heads * head_dim_of(kv), qkv.dtype)
            operands = out.data_ptr(), qkv.data_ptr(), _address(sinks), _paged(kv), _batch(batch)
            sizes = heads, qkv.shape[1]
            self._queue.attention(_DTYPE_CODES[qkv.dtype], *operands, *sizes, rule.scale, rule.window, rule.causal)
            return out

        return attend

    def delta_rule(self, qkvz: Tensor, ba: Tensor, rule: DeltaRule, cells: Cells, batch: Batch) -> Tensor:
        shape, (blocks, *counts) = rule.shape, cells
        out = self._new(len(qkvz), shape.value_heads * shape.value_dim, qkvz.dtype)
        self._queue.delta_rule(
            _DTYPE_CODES[qkvz.dtype],
            *map(_address, (out, qkvz, ba, rule.conv, rule.decay_rates, rule.step_biases, rule.gains)),
            _cpu.Cells(blocks.data_ptr(), blocks.stride(0), blocks.shape[1], *counts),
            _batch(batch),
            *shape,
            shape.record,
            rule.eps,
            *rule.step_limits,
        )
        return out

    def gated(self, x: Tensor, gates: Tensor, gate: Gate) -> Tensor:
        return self._gate(x, x, gates, gate)

    def penalise(self, logits: Tensor, penalised: Penalised) -> None:
        rows, strengths, block_ids, tokens, _ = penalised
        addresses = map(_address, (logits, rows, strengths, block_ids, tokens))
        _cpu.penalise(*addresses, len(rows), logits.shape[1], tokens.shape[1])

    def mask(self, logits: Tensor, chosen: Tensor, masks: Tensor) -> None:
        _cpu.mask(*map(_address, (logits, chosen, masks)), *logits.shape, masks.shape[1])

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        out = torch.empty(logits.shape[0], dtype=torch.int32)
        self._queue.sample(out.data_ptr(), logits.data_ptr(), settings.data_ptr(), *logits.shape)
        return out
