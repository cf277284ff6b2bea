"""The CPU back end: packs weights and calls the kernels of `csrc/cpu`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.kernels import _cpu  # type: ignore[attr-defined]  # after torch, to share its OpenMP threads
from runtime.kernels.cores import FreeCores
from runtime.kernels.interface import Attention, Batch, Forward, Kernels, Layer, Matrix, Norm, query_heads
from runtime.kernels.pages import huge_pages

_DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_PANEL = 16  # the packed layout is described in csrc/cpu/kernels.h
_SLAB_BYTES = 256 << 20


def instruction_sets() -> list[str]:
    """Those that this CPU can run, fastest first."""
    return list(_cpu.supported_kernels())


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _paged(kv: Tensor) -> tuple[int, ...]:
    _, _, kv_heads, block_size, head_dim = kv.shape
    return kv.data_ptr(), kv.stride(0), kv_heads, block_size, head_dim


def _gains(norms: tuple[Norm, Norm] | None) -> list[Tensor | None]:
    return [norm.gains for norm in norms] if norms else [None, None]


def _layer_addresses(layer: Layer) -> list[int]:
    """A `Layer` of csrc/cpu/layers.h."""
    tensors = [layer.attention_norm.gains, *_gains(layer.qk_norms), layer.mlp_norm.gains]
    for matrix in (layer.qkv, layer.attention_out, layer.gate_up, layer.down):
        tensors += matrix.weights, matrix.bias
    return list(map(_address, tensors))


class NativeKernels(Kernels):
    def __init__(self, instruction_set: str) -> None:
        self.name = instruction_set
        self._native = _cpu.supported_kernels()[instruction_set]
        self._slab = torch.empty(0, dtype=torch.uint8)
        self._cores = FreeCores()

    def computing(self) -> AbstractContextManager[None]:
        return self._cores.taken()

    def _allocate(self, size: int) -> Tensor:
        if size > len(self._slab):
            self._slab = huge_pages(max(size, _SLAB_BYTES))
        piece, self._slab = self._slab[:size], self._slab[size:]
        return piece

    def pack(self, weights: Tensor, bias: Tensor | None = None) -> Matrix:
        outputs, inputs = weights.shape
        if outputs % 64 or inputs % 2:
            weights = F.pad(weights, (0, inputs % 2, 0, -outputs % 64))
        together = 2 if weights.dtype == torch.bfloat16 else 1
        panels = weights.view(len(weights) // _PANEL, _PANEL, -1, together).transpose(1, 2)
        packed = self._allocate(weights.nbytes).view(weights.dtype).view(panels.shape)
        return Matrix(packed.copy_(panels), bias, outputs)

    def first_outputs(self, matrix: Matrix, outputs: int) -> Matrix:
        return Matrix(matrix.weights, None, outputs)

    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        return table.weights[tokens // _PANEL, :, tokens % _PANEL].flatten(1).contiguous()

    def multiply(self, x: Tensor, matrix: Matrix, float_out: bool) -> Tensor:
        rows, inputs = x.shape
        out = torch.empty(rows, matrix.outputs, dtype=torch.float32 if float_out else x.dtype)
        addresses = out.data_ptr(), x.data_ptr(), matrix.weights.data_ptr(), _address(matrix.bias)
        self._native.linear(_DTYPE_CODES[x.dtype], *addresses, rows, inputs, matrix.outputs, float_out)
        return out

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        out = torch.empty_like(x)
        addresses = out.data_ptr(), x.data_ptr(), _address(None), norm.gains.data_ptr()
        self._native.add_rms_norm(_DTYPE_CODES[out.dtype], *addresses, *out.shape, norm.eps)
        return out

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        rows, width = gate_up.shape
        out = torch.empty(rows, width // 2, dtype=gate_up.dtype)
        self._native.silu_mul(_DTYPE_CODES[out.dtype], out.data_ptr(), gate_up.data_ptr(), rows, width // 2)
        return out

    def rope_store(
        self, qkv: Tensor, kv: Tensor, batch: Batch, rotations: Tensor, norms: tuple[Norm, Norm] | None
    ) -> None:
        self._native.rope_store(
            _DTYPE_CODES[qkv.dtype],
            qkv.data_ptr(),
            *_paged(kv),
            *map(_address, _gains(norms)),
            rotations.data_ptr(),
            batch.positions.data_ptr(),
            batch.slots.data_ptr(),
            qkv.shape[0],
            query_heads(qkv, kv),
            norms[0].eps if norms else 0.0,
        )

    def attention_for(self, batch: Batch, heads: int, like_kv: Tensor) -> Attention:
        return partial(self._attention, batch, heads)

    def _attention(self, batch: Batch, heads: int, qkv: Tensor, kv: Tensor) -> Tensor:
        out = torch.empty(qkv.shape[0], heads * kv.shape[4], dtype=qkv.dtype)
        self._native.attention(
            _DTYPE_CODES[qkv.dtype],
            out.data_ptr(),
            qkv.data_ptr(),
            *_paged(kv),
            batch.query_starts.data_ptr(),
            batch.kv_lens.data_ptr(),
            batch.table_starts.data_ptr(),
            batch.block_ids.data_ptr(),
            batch.kv_lens.shape[0],
            heads,
        )
        return out

    def fuse(self, layers: Sequence[Layer], rotations: Tensor) -> Forward:
        table = torch.tensor([_layer_addresses(layer) for layer in layers])
        qkv, gate_up = layers[0].qkv.outputs, layers[0].gate_up.outputs

        def forward(hidden: Tensor, batch: Batch, cache: list[Tensor]) -> None:
            assert len(cache) == len(layers)  # which also keeps the weights alive
            _, _, kv_heads, _, head_dim = cache[0].shape
            tokens, heads = len(hidden), qkv // head_dim - 2 * kv_heads
            narrow = torch.empty_like(hidden)
            middle = hidden.new_empty(tokens, max(heads * head_dim, gate_up // 2))
            wide = hidden.new_empty(tokens, max(qkv, gate_up))
            by_request = batch.query_starts, batch.kv_lens, batch.table_starts, batch.block_ids
            self._native.layers(
                _DTYPE_CODES[hidden.dtype],
                table.data_ptr(),
                [kv.data_ptr() for kv in cache],
                *_paged(cache[0])[1:],
                *map(_address, (hidden, narrow, middle, wide, rotations, batch.positions, batch.slots, *by_request)),
                *hidden.shape,
                gate_up // 2,
                len(batch.kv_lens),
                heads,
                layers[0].mlp_norm.eps,
            )
            hidden += narrow

        return forward

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        out = torch.empty(logits.shape[0], dtype=torch.int32)
        self._native.sample(out.data_ptr(), logits.data_ptr(), settings.data_ptr(), *logits.shape)
        return out
