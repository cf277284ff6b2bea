"""Random arguments for each kind of case, which a variant and the reference are both given."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor

from runtime.executor.proofs.measuring import TOLERANCES, Results
from runtime.executor.proofs.site import Site, Span
from runtime.kernels import cases
from runtime.kernels.interface import CONV_WIDTH, Cells, DeltaRule, Experts, Kernels, Matrix, Penalised, Rotary
from runtime.kernels.quantised import Quantised, Scaling
from runtime.kernels.reference import ReferenceKernels, from_cached
from runtime.model.chunk import Chunk
from runtime.model.sampling.rule import SamplingRule
from runtime.model.sampling.sampler import noise_key, settings_of
from runtime.paged_kv.block_pool import blocks_for
from runtime.paged_kv.groups import GroupBlocks

REFERENCE = ReferenceKernels()
Operation = Callable[..., Any]
Arguments = tuple[Any, ...]
SomeCase = TypeVar("SomeCase", bound=cases.Case)
_EIGHT_BITS = 0.05  # the tolerance where activations or KV are rounded to 8 bits, which alone gives up to 0.016
_FEW_ROWS = 7
_LARGE_MATRIX_BYTES = 2**26  # Reading a larger matrix pushes its own start out of the caches.
_LONG_CONTEXT = 9000
_ROWS_IN_A_PART = 8192


def _packed(kernels: Kernels, weights: Tensor | Quantised, bias: Tensor | None, scale: float) -> Matrix:
    """The reference gets a large matrix as floats, made in parts, since it would hold several float32 copies."""
    if kernels is REFERENCE and isinstance(weights, Quantised) and weights.codes.dim() == 2:
        whole = weights
        slices = (slice(first, first + _ROWS_IN_A_PART) for first in range(0, len(whole.codes), _ROWS_IN_A_PART))
        parts = (whole.mapped(itemgetter(rows)) for rows in slices)
        weights = torch.cat([part.dequantised().to(whole.scaling.dtype) for part in parts])
    with kernels.packing_to_copy():
        return kernels.pack(weights, bias, scale)


def _matrix_bytes(shape: cases.MatrixShape, dtype: torch.dtype) -> int:
    outputs, inputs, format, *_ = shape
    return format.bytes_of(outputs, inputs) if format else outputs * inputs * dtype.itemsize


def _matmul_tolerance(dtype: torch.dtype, is_quantised: bool, device: torch.device) -> float:
    """A CPU's quantised matmuls round their activations to 8 bits."""
    return _EIGHT_BITS if is_quantised and device.type == "cpu" else TOLERANCES[dtype]


class Trial(Generic[SomeCase]):
    tolerance = TOLERANCES[torch.float32]
    bytes_moved = 0.0  # the least that any kernel must move
    flops = 0.0

    def __init__(self, case: SomeCase, site: Site, size: Any = None) -> None:
        """A benchmark may give its own `size`: the rows, or the spans of the requests."""
        self.case = case
        self.site = site
        self._size = size
        self._prepare(case, site)

    def _prepare(self, case: SomeCase, site: Site) -> None:
        raise NotImplementedError

    def arguments(self, kernels: Kernels) -> Arguments:
        """The same values each time, in new tensors wherever the operation may write."""
        raise NotImplementedError

    def cold_arguments(self, kernels: Kernels) -> Arguments:
        """Arguments for timing, whose weights no other call has left in a cache."""
        return self.arguments(kernels)

    def enlarged(self) -> Self:
        """A trial with so many results that another order of summing is sure to round one of them otherwise."""
        return self

    def run(self, operation: Operation, arguments: Arguments) -> Results:
        return [operation(*arguments)]

    def results(self, operation: Operation, kernels: Kernels) -> Results:
        """What is compared with the reference's."""
        return self.run(operation, self.arguments(kernels))


class _OfRows(Trial[SomeCase]):
    _x: Tensor

    def enlarged(self) -> Self:
        return type(self)(self.case, self.site, max(len(self._x), min(self.site.tokens, 255)))


class _Linear(_OfRows[cases.LinearCase]):
    def _prepare(self, case: cases.LinearCase, site: Site) -> None:
        shape = case.matrix
        rows = self._size or max(1, case.rows - 1)  # The last tile is not full.
        outputs = shape.outputs // (2 if case.gate else 1)
        self._x = site.random(rows, shape.inputs, dtype=case.dtype)
        self._bias = site.random(shape.outputs, dtype=case.dtype) if shape.is_biased else None
        self._norm = site.norm(shape.inputs) if case.has_norm else None
        self._add_to = site.random(rows, outputs, dtype=case.dtype) * shape.scale if case.adds else None
        self._matrices: dict[Kernels, Matrix] = {}
        self.tolerance = _matmul_tolerance(case.dtype, bool(shape.format), site.device)
        self.bytes_moved = _matrix_bytes(shape, case.dtype) + self._x.nbytes + rows * outputs * case.dtype.itemsize
        self.flops = 2 * rows * shape.outputs * shape.inputs

    def arguments(self, kernels: Kernels) -> Arguments:
        case = self.case
        if kernels not in self._matrices:
            weights = self.site.weights(case.matrix, case.dtype)
            self._matrices[kernels] = _packed(kernels, weights, self._bias, case.matrix.scale)
        add_to = None if self._add_to is None else self._add_to.clone()
        return self._x, self._matrices[kernels], self._norm, case.gate, add_to, case.float_out

    def cold_arguments(self, kernels: Kernels) -> Arguments:
        x, matrix, *others = self.arguments(kernels)
        return x, matrix.mapped(Tensor.clone) if matrix.weights.nbytes < _LARGE_MATRIX_BYTES else matrix, *others


class _Experts(_OfRows[cases.ExpertsCase]):
    def _prepare(self, case: cases.ExpertsCase, site: Site) -> None:
        width = case.gate_up.inputs
        self._x = site.random(self._size or case.tokens - 1, width, dtype=case.dtype)
        self._add_to = torch.randn_like(self._x) * case.down.scale / 8 if case.adds else None
        # A token's router logits are far apart, so that no rounding can change the choice of experts.
        self._logits = torch.rand(len(self._x), case.count, device=site.device).argsort() * (4 / case.count) - 2
        self._score_biases = site.random(case.count).round() if case.routing.sigmoid else None
        self._weight_scales = 1 + site.random(case.count).abs() if case.scales_weights else None
        self._biases = [
            site.random(case.count, shape.outputs, dtype=case.dtype) if shape.is_biased else None
            for shape in (case.gate_up, case.down)
        ]
        self._experts: dict[Kernels, Experts] = {}
        is_quantised = bool(case.gate_up.format or case.down.format)
        self.tolerance = _matmul_tolerance(case.dtype, is_quantised, site.device)
        used = case.count * (1 - (1 - case.routing.chosen / case.count) ** len(self._x))
        self.bytes_moved = used * (_matrix_bytes(case.gate_up, case.dtype) + _matrix_bytes(case.down, case.dtype))
        self.flops = 2 * len(self._x) * case.routing.chosen * (case.gate_up.outputs + case.down.inputs) * width

    def arguments(self, kernels: Kernels) -> Arguments:
        case = self.case
        if kernels not in self._experts:
            gate_up, down = (
                _packed(kernels, self.site.weights(shape, case.dtype, case.count), bias, shape.scale)
                for shape, bias in zip((case.gate_up, case.down), self._biases, strict=True)
            )
            by_expert = self._score_biases, self._weight_scales
            self._experts[kernels] = Experts(gate_up, down, case.activation, case.routing, *by_expert)
        return self._x, self._logits, self._experts[kernels], None if self._add_to is None else self._add_to.clone()


class _Attention(Trial[cases.AttentionCase]):
    def _spans(self) -> list[Span]:
        """One long context, which is split, beside others of many lengths."""
        case, site = self.case, self.site
        is_prefill = case.rows == cases.ATTENTION_ROWS[-1]
        queries = max(1, case.rows // case.heads.group)
        queries = max(queries, min(700, site.tokens)) if is_prefill else queries
        if case.whole_prompts:
            return [(0, min(length, case.rule.window or length)) for length in (queries, blocks_for(queries, 3))]
        others = range(min(site.requests, 2 if is_prefill else 32) - 1)
        longest = min(site.context, 2000 if is_prefill else _LONG_CONTEXT)
        return [(longest, queries), *((33 * index % site.context, max(1, queries - index % 3)) for index in others)]

    def _prepare(self, case: cases.AttentionCase, site: Site) -> None:
        heads = case.heads
        scale, window, _, has_sinks, shares_kv = case.rule
        spans = self._size or self._spans()
        qkv, self._kv, self._batch = site.paged(heads, spans, padding=0 if case.whole_prompts else 1)
        no_rotation = Rotary(qkv.new_empty(max(map(sum, spans)), 0, dtype=torch.float32))
        self._qkv = REFERENCE.rope_store(qkv, self._kv, self._batch, no_rotation)
        q = self._qkv[:, : heads.heads * heads.head_dim].div_(scale * heads.head_dim**0.5)  # Scores vary by about 1.
        self._qkv = q.contiguous() if shares_kv else self._qkv
        self._sinks = 2 + site.random(heads.heads) if has_sinks else None
        self._lengths = [queries for _, queries in spans]
        self.tolerance = TOLERANCES[heads.dtype]
        for start, queries in spans:
            seen = min(start, window or start)
            self.bytes_moved += (seen + queries) * self._kv[0].nbytes / heads.block_size
            self.flops += 4 * queries * min(start + queries / 2, window or 2**31) * heads.heads * heads.head_dim

    def arguments(self, kernels: Kernels) -> Arguments:
        return self._batch, self._qkv, self._kv, self.case.rule

    def cold_arguments(self, kernels: Kernels) -> Arguments:
        batch, qkv, kv, *others = self.arguments(kernels)
        return batch, qkv, kv.clone() if kv.nbytes < 2 * _LARGE_MATRIX_BYTES else kv, *others

    def run(self, operation: Operation, arguments: Arguments) -> Results:
        _, qkv, kv, *_ = arguments
        return [operation(*arguments)(qkv, kv, self._sinks)[: sum(self._lengths)]]

    def results(self, operation: Operation, kernels: Kernels) -> Results:
        """Each request is judged alone, since a long context's results are far smaller than a short one's."""
        return super().results(operation, kernels)[0].split(self._lengths)


class _Rope(Trial[cases.RopeCase]):
    def _prepare(self, case: cases.RopeCase, site: Site) -> None:
        spans = [(0, 3), (2 * case.heads.block_size - 1, 3)]
        self._qkv, self._kv, self._batch = site.paged(case.heads, spans, padding=1)
        angles = 3 * site.random(sum(spans[-1]), case.rotated // 2)
        scales = 1 + site.random(len(angles)).abs() if case.scales_queries else None
        self._rotary = Rotary(torch.cat([angles.cos(), angles.sin()], dim=1), scales)
        self._norms = site.norm(case.norms, case.heads.head_dim) if case.norms else None
        if case.shares_kv:
            self._qkv = self._qkv[:, : case.heads.heads * case.heads.head_dim].contiguous()
        self.tolerance = _EIGHT_BITS if case.heads.has_int8_kv else TOLERANCES[case.heads.dtype]
        self.bytes_moved = 2 * self._qkv.nbytes

    def arguments(self, kernels: Kernels) -> Arguments:
        return self._qkv.clone(), self._kv.clone(), self._batch, self._rotary, self._norms, self.case.shares_kv

    def run(self, operation: Operation, arguments: Arguments) -> Results:
        return [operation(*arguments)[:-1], arguments[1]]

    def results(self, operation: Operation, kernels: Kernels) -> Results:
        qkv, kv = super().results(operation, kernels)
        return [qkv[:, : self.case.heads.heads * self.case.heads.head_dim], from_cached(kv)]


class _Delta(Trial[cases.DeltaCase]):
    """The reference makes the state that the variant starts from, and goes on from the state that it leaves."""

    def _spans(self) -> list[Span]:
        if self.case.queries == cases.DELTA_QUERIES[-1]:
            return [(19, self.case.queries - 5)]
        return [(0, 2), (min(29, self.site.context), 5)]

    def _step(self, spans: Sequence[Span]) -> Arguments:
        """The arguments for these positions of each request, without the cells."""
        case, site = self.case, self.site
        own = 2 * (case.state_blocks + case.log_blocks)
        chunks = [
            Chunk([0] * queries, start, [0], other_groups=[GroupBlocks(range(own * index, own * (index + 1)), -own)])
            for index, (start, queries) in enumerate(spans)
            if queries
        ]
        batch = site.batch(chunks, [max(map(sum, spans)), 0])
        values = case.shape.value_heads * case.shape.value_dim
        qkvz = site.random(len(batch.slots), self._rule.conv.shape[1] + values, dtype=case.dtype)
        ba = site.random(len(qkvz), case.shape.gates * case.shape.value_heads, dtype=case.dtype)
        return qkvz, ba, self._rule, batch

    def _prepare(self, case: cases.DeltaCase, site: Site) -> None:
        shape = case.shape
        heads = shape.value_heads
        channels = 2 * shape.key_heads * shape.key_dim + heads * shape.value_dim
        conv = site.random(CONV_WIDTH + shape.is_mamba, channels) / 2
        rates = torch.logspace(-2.5, 0, heads, device=site.device)  # Some heads remember for long, and some forget.
        gains, eps = site.norm(heads if shape.is_mamba else shape.value_dim)
        self._rule = DeltaRule(shape, conv, rates, site.random(heads), gains, eps)
        spans = self._size or self._spans()
        blocks = 2 * (case.state_blocks + case.log_blocks) * len(spans)
        memory = torch.zeros(blocks, case.block_bytes, dtype=torch.uint8, device=site.device)
        self._cells = Cells(memory, case.state_blocks, case.log_blocks, 0)
        if any(start for start, _ in spans):
            *earlier, batch = self._step([(0, start) for start, _ in spans])
            REFERENCE.delta_rule(*earlier, self._cells, batch)  # type: ignore[call-arg]
        self._own = self._step(spans)
        self._after_a_rollback = self._step([(start + queries - 1, 2) for start, queries in spans])
        self.tolerance = TOLERANCES[case.dtype]
        qkvz = self._own[0]
        self.bytes_moved = qkvz.nbytes + 4 * len(spans) * heads * shape.head_state
        self.flops = 6 * len(qkvz) * heads * shape.key_dim * shape.value_dim

    def arguments(self, kernels: Kernels) -> Arguments:
        *inputs, batch = self._own
        return *inputs, self._cells._replace(blocks=self._cells.blocks.clone()), batch

    def results(self, operation: Operation, kernels: Kernels) -> Results:
        arguments = self.arguments(kernels)
        out = operation(*arguments)
        *inputs, batch = self._after_a_rollback
        return [out, REFERENCE.delta_rule(*inputs, arguments[3], batch)]  # type: ignore[call-arg]


class _Cloned(Trial[Any]):
    """A trial whose tensors are so small that all can be copied for each run."""

    def _values(self, case: Any, site: Site) -> Arguments:
        raise NotImplementedError

    def _prepare(self, case: Any, site: Site) -> None:
        self._arguments = self._values(case, site)
        self.tolerance = TOLERANCES[self._arguments[0].dtype]
        self.bytes_moved = self._arguments[0].nbytes

    def arguments(self, kernels: Kernels) -> Arguments:
        return tuple(each.clone() if isinstance(each, Tensor) else each for each in self._arguments)

    def run(self, operation: Operation, arguments: Arguments) -> Results:
        """An operation that returns nothing has changed its first argument."""
        result = operation(*arguments)
        return [arguments[0] if result is None else result]


class _Norm(_Cloned):
    def _values(self, case: cases.NormCase, site: Site) -> Arguments:
        x, add_to = (site.random(_FEW_ROWS, case.width, dtype=case.dtype) for _ in range(2))
        return 3 * x, site.norm(case.groups, case.width // case.groups), add_to if case.adds else None


class _ColumnsNorm(_Cloned):
    def _values(self, case: cases.ColumnsNormCase, site: Site) -> Arguments:
        return 3 * site.random(_FEW_ROWS, case.width, dtype=case.dtype), case.first, site.norm(case.columns)


class _Gating(_Cloned):
    def _values(self, case: cases.GatingCase, site: Site) -> Arguments:
        gates = site.random(*((_FEW_ROWS, case.gates) if case.gates else (1,)), dtype=case.dtype)
        return site.random(_FEW_ROWS, case.width, dtype=case.dtype), gates, case.gate


class _Penalties(_Cloned):
    def _values(self, case: cases.PenaltiesCase, site: Site) -> Arguments:
        lengths = 3, min(site.context, 3000)
        blocks = blocks_for(lengths[-1], case.block_size)
        tokens = torch.randint(min(case.vocab_size, 1000), (blocks, case.block_size), dtype=torch.int32)
        rows = site.integers([(row, 0, length, length // 2) for row, length in zip((2, 0), lengths, strict=True)])
        strengths = 1 + site.random(len(rows), 3).abs()
        table = site.integers(torch.randperm(blocks).tolist())
        return site.random(3, case.vocab_size), Penalised(rows, strengths, table, tokens.to(site.device), sum(lengths))


class _Mask(_Cloned):
    def _values(self, case: cases.MaskCase, site: Site) -> Arguments:
        words = torch.randint(-(2**31), 2**31, (2, blocks_for(case.vocab_size, 32)), dtype=torch.int32)
        return site.random(3, case.vocab_size), site.integers([1, -1, 0]), words.to(site.device)


class _Sample(_Cloned):
    def _values(self, case: cases.SampleCase, site: Site) -> Arguments:
        filters = (0, 1.0, 0.0), (20, 1.0, 0.0), (0, 0.9, 0.0), (0, 1.0, 0.05), (50, 0.8, 0.0)  # top-k, top-p, min-p
        rules = [SamplingRule(), *(SamplingRule(0, 0.9, *each) for each in filters)]
        packed = b"".join(settings_of(rule, noise_key(0, row)) for row, rule in enumerate(rules))
        settings = torch.frombuffer(bytearray(packed), dtype=torch.int32).view(len(rules), -1)
        return 3 * site.random(len(rules), case.vocab_size), settings.to(site.device)


class _ScaleSearch(Trial[cases.ScaleSearchCase]):
    """Two searches may settle on different grids that are as good, so their errors are compared and not their codes."""

    def _prepare(self, case: cases.ScaleSearchCase, site: Site) -> None:
        self._weights = site.random(self._size or min(site.tokens, 64), 8 * case.format.group, dtype=case.dtype) / 50
        self.tolerance = _EIGHT_BITS
        self.bytes_moved = self._weights.nbytes + self._weights.numel()

    def arguments(self, kernels: Kernels) -> Arguments:
        weights = self._weights
        format = self.case.format
        scales = weights.new_empty(len(weights), weights.shape[1] // format.group, dtype=torch.float16)
        codes, zeros = (torch.empty_like(each, dtype=torch.uint8) for each in (weights, scales))
        return codes, scales, zeros, weights, weights.new_ones(weights.shape[1], dtype=torch.float32), format

    def run(self, operation: Operation, arguments: Arguments) -> Results:
        operation(*arguments)
        return arguments[:3]

    def results(self, operation: Operation, kernels: Kernels) -> Results:
        codes, scales, zeros = super().results(operation, kernels)
        scaling = Scaling(self.case.format, scales, zeros, None, codes.shape[1], self.case.dtype)
        return [(Quantised(codes, scaling).dequantised() - self._weights).norm(dim=1)]


# Each is proven before those after it, since a matmul's variants call the norm.
TRIALS: dict[type[cases.Case], type[Trial[Any]]] = {
    cases.NormCase: _Norm,
    cases.LinearCase: _Linear,
    cases.ExpertsCase: _Experts,
    cases.AttentionCase: _Attention,
    cases.DeltaCase: _Delta,
    cases.RopeCase: _Rope,
    cases.ColumnsNormCase: _ColumnsNorm,
    cases.GatingCase: _Gating,
    cases.PenaltiesCase: _Penalties,
    cases.MaskCase: _Mask,
    cases.SampleCase: _Sample,
    cases.ScaleSearchCase: _ScaleSearch,
}
