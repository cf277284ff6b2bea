"""Makes the random tensors, matrices and batches that trials are built from."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from runtime.kernels import cases
from runtime.kernels.interface import Batch, Norm
from runtime.kernels.quantised import Quantised, random_quantised
from runtime.kernels.reference import as_cached
from runtime.model.chunk import Chunk
from runtime.model.staging import pack_batch, upload, view_batch
from runtime.paged_kv.block_pool import blocks_for

Span = tuple[int, int]  # a request's earlier positions, and its queries


class Site:
    """The device that trials run on, and the largest batches that its engine will see."""

    def __init__(self, device: torch.device, context: int, requests: int, tokens: int) -> None:
        self.device = device
        self.context = context
        self.requests = requests
        self.tokens = tokens
        self._weights: dict[object, Tensor | Quantised] = {}
        self._making_weights = threading.Lock()

    def random(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=dtype)

    def integers(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32).to(self.device)

    def norm(self, *shape: int) -> Norm:
        return Norm(1 + 0.2 * self.random(*shape), 1e-6)

    def weights(self, shape: cases.MatrixShape, dtype: torch.dtype, *experts: int) -> Tensor | Quantised:
        """A random matrix, which all the cases of that shape share."""
        with self._making_weights:  # Otherwise each compiling thread could make a head of its own.
            if (key := (shape, dtype, experts)) not in self._weights:
                self._weights[key] = self._new_weights(shape, dtype, experts)
        return self._weights[key]

    def _new_weights(self, shape: cases.MatrixShape, dtype: torch.dtype, experts: Sequence[int]) -> Tensor | Quantised:
        size = *experts, shape.outputs, shape.inputs
        if shape.format is None:
            return self.random(*size, dtype=dtype).mul_(shape.inputs**-0.5)
        codes, scaling = random_quantised(shape.format, size, dtype, self.device)
        if not shape.is_reordered:
            return Quantised(codes, scaling)
        order = torch.rand(*experts, codes.shape[-1], device=self.device).argsort().int()
        return Quantised(codes, scaling._replace(order=order.where(order < shape.inputs, -1)))

    def batch(self, chunks: Sequence[Chunk], block_sizes: Sequence[int], padding: int = 0) -> Batch:
        """The last cache group's batch, with that many tokens and requests of padding."""
        lengths = [len(chunk.tokens) for chunk in chunks]
        sizes = sum(lengths) + padding, len(chunks) + padding
        packed = upload(pack_batch(chunks, block_sizes, *sizes), self.device)
        from_start = not padding and not any(chunk.start for chunk in chunks)
        _, batches = view_batch(packed, len(block_sizes), *sizes, max(lengths), from_start)
        return batches[-1]

    def paged(self, heads: cases.Heads, spans: Sequence[Span], padding: int) -> tuple[Tensor, Tensor, Batch]:
        """`qkv`, a layer's `kv` with random values, and a batch whose blocks lie in no order."""
        counts = [blocks_for(start + queries, heads.block_size) for start, queries in spans]
        tables = torch.randperm(sum(counts)).split(counts)
        placed = zip(spans, tables, strict=True)
        chunks = [Chunk([0] * queries, start, table.tolist()) for (start, queries), table in placed]
        batch = self.batch(chunks, [heads.block_size], padding)
        kv = self.random(sum(counts), 2, heads.kv_heads, heads.block_size, heads.head_dim, dtype=heads.dtype)
        qkv = self.random(len(batch.slots), (heads.heads + 2 * heads.kv_heads) * heads.head_dim, dtype=heads.dtype)
        return qkv, as_cached(kv, torch.int8 if heads.has_int8_kv else heads.dtype), batch
