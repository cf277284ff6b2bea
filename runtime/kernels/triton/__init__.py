"""The GPU back end: Triton kernels, with cuBLAS for the products of more than one row."""

import importlib
import importlib.util
from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from runtime.kernels.interface import Batch, Forward, Kernels, Layer, Matrix, query_heads
from runtime.kernels.triton import attention, fused, sample
from runtime.kernels.triton.one_token import row_product


class TritonKernels(Kernels):
    add_rms_norm = staticmethod(fused.add_rms_norm)
    silu_mul = staticmethod(fused.silu_mul)
    rope_store = staticmethod(fused.rope_store)
    sample = staticmethod(sample.sample)

    def __init__(self, device: torch.device) -> None:
        if device.type == "cpu" and not triton.knobs.runtime.interpret:
            raise ValueError("the Triton kernels run on a CPU only with TRITON_INTERPRET=1")
        self.gpu = attention.Gpu(8, 0)  # with none: few processors, so that tests reach both sides of the split choice
        if device.type == "cuda":
            card = torch.cuda.get_device_properties(device)
            self.gpu = attention.Gpu(card.multi_processor_count, card.major)
        self._flash = None
        if importlib.util.find_spec("flash_attn"):
            try:
                self._flash = importlib.import_module("flash_attn").flash_attn_varlen_func
            except (ImportError, AttributeError) as error:
                raise ValueError(f"flash-attn is installed but unusable ({error}): reinstall or remove it") from error
        self.name = "triton+flash-attn" if self._flash else "triton"

    def linear(self, x: Tensor, matrix: Matrix, float_out: bool = False) -> Tensor:
        if float_out and x.is_cuda and x.dtype != torch.float32 and matrix.bias is None:
            return torch.mm(x, matrix.weights.T, out_dtype=torch.float32)  # logits are never rounded to 16 bits
        return super().linear(x, matrix, float_out)

    def fuse(self, layers: Sequence[Layer], rotations: Tensor, eps: float) -> Forward:
        def forward(hidden: Tensor, batch: Batch, cache: list[Tensor]) -> bool:
            if len(hidden) > 1:
                return False
            for layer, kv in zip(layers, cache, strict=True):
                qkv = row_product(hidden, layer.qkv, layer.attention_norm, eps)
                self.rope_store(qkv, kv, batch, rotations, layer.qk_norms, eps)
                row_product(self.attention(qkv, kv, batch), layer.attention_out, add_to=hidden)
                inner = row_product(hidden, layer.gate_up, layer.mlp_norm, eps, gated=True)
                row_product(inner, layer.down, add_to=hidden)
            return True

        return forward

    def attention(self, qkv: Tensor, kv: Tensor, batch: Batch) -> Tensor:
        _, _, kv_heads, _, head_dim = kv.shape
        if self._flash and batch.all_from_start and qkv.dtype != torch.float32 and head_dim <= 256:
            q, k, v = qkv.unflatten(1, (-1, head_dim)).split([query_heads(qkv, kv), kv_heads, kv_heads], dim=1)
            starts, longest = batch.query_starts, batch.max_query_len
            return self._flash(q, k, v, starts, starts, longest, longest, causal=True).flatten(1)
        return attention.paged_attention(qkv, kv, batch, self.gpu)
