"""The GPU back end: Triton kernels, with cuBLAS for the products of many rows."""

import importlib
import importlib.util
import logging
from collections.abc import Callable

import torch
import triton
from torch import Tensor

from runtime.errors import first_line
from runtime.kernels.interface import Attention, Batch, Kernels, Matrix, Norm
from runtime.kernels.triton import attention, fused, products, sample
from runtime.kernels.triton.gpu import Gpu

logger = logging.getLogger(__name__)


def _flash_attention() -> Callable[..., Tensor] | None:
    if not importlib.util.find_spec("flash_attn"):
        return None
    try:
        return importlib.import_module("flash_attn").flash_attn_varlen_func
    except (ImportError, AttributeError) as error:  # built for another torch; or flash-attn-4, which has no such call
        logger.warning("warning: flash-attn is installed but unusable, so Triton's is used: %s", first_line(error))
        return None


class TritonKernels(Kernels):
    sample = staticmethod(sample.sample)

    def __init__(self, device: torch.device) -> None:
        if device.type == "cpu" and not triton.knobs.runtime.interpret:
            raise ValueError("the Triton kernels run on a CPU only with TRITON_INTERPRET=1")
        self.gpu = Gpu(8, 0)  # with none: few processors, since the interpreter runs one program at a time
        if device.type == "cuda":
            card = torch.cuda.get_device_properties(device)
            self.gpu = Gpu(card.multi_processor_count, card.major)
        self._flash = _flash_attention()
        self.name = "triton+flash-attn" if self._flash else "triton"

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        norm: Norm | None = None,
        gated: bool = False,
        add_to: Tensor | None = None,
        float_out: bool = False,
    ) -> Tensor:
        if norm and len(x) > 1:
            x, norm = self.rms_norm(x, norm), None
        if len(x) <= (1 if x.dtype == torch.float32 else products.FEW_ROWS):  # float32 has no use for tensor cores
            shape, dtype = (len(x), matrix.outputs // (1 + gated)), torch.float32 if float_out else x.dtype
            out = x.new_empty(shape, dtype=dtype) if add_to is None else add_to
            products.product(out, x, matrix, norm, add_to is not None, self.gpu)
            return out
        if add_to is not None and matrix.bias is None and not gated:
            return add_to.addmm_(x, matrix.weights.T)
        return super().linear(x, matrix, None, gated, add_to, float_out)

    def multiply(self, x: Tensor, matrix: Matrix, float_out: bool) -> Tensor:
        if float_out and x.is_cuda and x.dtype != torch.float32 and matrix.bias is None:
            return torch.mm(x, matrix.weights.T, out_dtype=torch.float32)  # logits are never rounded to 16 bits
        return super().multiply(x, matrix, float_out)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return fused.rms_norm(x, norm, self.gpu)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        return fused.silu_mul(gate_up, self.gpu)

    def rope_store(
        self, qkv: Tensor, kv: Tensor, batch: Batch, rotations: Tensor, norms: tuple[Norm, Norm] | None
    ) -> None:
        fused.rope_store(qkv, kv, batch, rotations, norms, self.gpu)

    def attention_for(self, batch: Batch, heads: int, like_kv: Tensor) -> Attention:
        _, _, kv_heads, _, head_dim = like_kv.shape
        flash, starts, longest = self._flash, batch.query_starts, batch.max_query_len
        if not (flash and batch.all_from_start and like_kv.dtype != torch.float32 and head_dim <= 256):
            return attention.paged_attention(batch, heads, like_kv, self.gpu)

        def whole_prompts(qkv: Tensor, kv: Tensor) -> Tensor:
            q, k, v = qkv.unflatten(1, (-1, head_dim)).split([heads, kv_heads, kv_heads], dim=1)
            return flash(q, k, v, starts, starts, longest, longest, causal=True).flatten(1)

        return whole_prompts
