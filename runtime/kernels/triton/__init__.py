"""The GPU back end: Triton kernels, with cuBLAS for the matmuls of many rows and float weights."""

import importlib
import importlib.util
import logging
from collections.abc import Callable

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from runtime.errors import first_line
from runtime.kernels.interface import Attention, Batch, Cells, DeltaRule, Experts, Gate, Kernels, Matrix, Norm, Rotary
from runtime.kernels.quantised import head_dim_of
from runtime.kernels.triton import attention, fused, masks, matmul, penalties, sample, tile_matmul
from runtime.kernels.triton.codes import dequantised, in_order_of
from runtime.kernels.triton.delta_rule import delta_rule
from runtime.kernels.triton.experts import fused_moe
from runtime.kernels.triton.gpu import Gpu

logger = logging.getLogger(__name__)


def _flash_attention() -> Callable[..., Tensor] | None:
    if not importlib.util.find_spec("flash_attn"):
        return None
    try:
        return importlib.import_module("flash_attn").flash_attn_varlen_func
    # It was built for another torch, or is flash-attn-4, which has no such call.
    except (ImportError, AttributeError) as error:
        logger.warning("warning: flash-attn is installed but unusable, so Triton's is used: %s", first_line(error))
        return None


def _most_rows_in_triton(matrix: Matrix, dtype: torch.dtype) -> int:
    """The most rows that Triton multiplies. For more, cuBLAS is faster, even if it needs the matrix dequantised."""
    if matrix.scaling:
        return 16 if dtype == torch.float32 else 256
    return 1 if dtype == torch.float32 else 16  # float32 has no use for tensor cores.


def _multiply(x: Tensor, matrix: Matrix, float_out: bool) -> Tensor:
    if float_out and x.is_cuda and x.dtype != torch.float32 and matrix.bias is None:
        y = torch.mm(x, matrix.weights.T, out_dtype=torch.float32)  # Logits are never rounded to 16 bits.
    else:
        y = F.linear(x, matrix.weights, matrix.bias).to(torch.float32 if float_out else x.dtype)
    return y if matrix.scale == 1 else y.mul_(matrix.scale)


class TritonKernels(Kernels):
    penalise = staticmethod(penalties.penalise)
    mask = staticmethod(masks.mask)
    sample = staticmethod(sample.sample)

    def __init__(self, device: torch.device) -> None:
        if device.type == "cpu" and not triton.knobs.runtime.interpret:
            raise ValueError("the Triton kernels run on a CPU only with TRITON_INTERPRET=1")
        self.gpu = Gpu(8, 0)  # The interpreter runs one program at a time, so few SMs will do.
        if device.type == "cuda":
            card = torch.cuda.get_device_properties(device)
            self.gpu = Gpu(card.multi_processor_count, card.major)
        self._flash = _flash_attention()
        self.name = "triton+flash-attn" if self._flash else "triton"
        self.prefers_whole_prompts_eager = self._flash is not None

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        norm: Norm | None = None,
        gate: Gate | None = None,
        add_to: Tensor | None = None,
        float_out: bool = False,
    ) -> Tensor:
        is_reordered = matrix.scaling is not None and matrix.scaling.order is not None
        if norm and (len(x) > 1 or is_reordered):
            x, norm = self.rms_norm(x, norm), None
        x = in_order_of(matrix, x, self.gpu)
        if len(x) <= _most_rows_in_triton(matrix, x.dtype) or (matrix.scaling and float_out):
            shape = (len(x), matrix.outputs // (2 if gate else 1))
            dtype = torch.float32 if float_out else x.dtype
            out = x.new_empty(shape, dtype=dtype) if add_to is None else add_to
            if len(x) != 1:
                tile_matmul.tile_matmul(out, x, matrix, gate, add_to is not None, self.gpu)
            else:
                matmul.row_matmul(out, x, matrix, norm, gate, add_to is not None, self.gpu)
            return out
        if matrix.scaling:
            matrix = dequantised(matrix, x.shape[1])
        if add_to is not None and matrix.bias is None and not gate:
            return add_to.addmm_(x, matrix.weights.T, alpha=matrix.scale)
        y = _multiply(x, matrix, float_out)
        y = fused.gated(y, gate, self.gpu) if gate else y
        return y if add_to is None else add_to.add_(y)

    def experts(self, x: Tensor, experts: Experts, add_to: Tensor | None = None) -> Tensor:
        logits = self.linear(x, experts.router, float_out=True)
        out = torch.empty_like(x) if add_to is None else add_to
        return fused_moe(out, x, logits, experts, add_to is not None, self.gpu)

    def rms_norm(self, x: Tensor, norm: Norm, add_to: Tensor | None = None) -> Tensor:
        return fused.rms_norm(torch.empty_like(x) if add_to is None else add_to, x, norm, add_to is not None, self.gpu)

    def rms_norm_columns(self, x: Tensor, first: int, norm: Norm) -> Tensor:
        columns = x.narrow(1, first, len(norm.gains))
        fused.rms_norm(columns, columns, norm, False, self.gpu)
        return x

    def rope_store(
        self, qkv: Tensor, kv: Tensor, batch: Batch, rotary: Rotary, norms: tuple[Norm, Norm] | None = None
    ) -> Tensor:
        fused.rope_store(qkv, kv, batch, rotary, norms, self.gpu)
        return qkv

    def delta_rule(self, qkvz: Tensor, ba: Tensor, rule: DeltaRule, cells: Cells, batch: Batch) -> Tensor:
        return delta_rule(qkvz, ba, rule, cells, batch, self.gpu)

    def sigmoid_gated(self, x: Tensor, gates: Tensor) -> Tensor:
        return fused.sigmoid_gated(x, gates, self.gpu)

    def attention_for(self, batch: Batch, like_qkv: Tensor, like_kv: Tensor, scale: float, window: int) -> Attention:
        kv_heads = like_kv.shape[2]
        head_dim = head_dim_of(like_kv)
        flash, starts, longest = self._flash, batch.query_starts, batch.max_query_len
        sees_whole_prompts = batch.all_from_start and longest <= (window or longest)
        # With 8-bit KV, a prompt must see its keys as later tokens will: rounded.
        if not (flash and sees_whole_prompts and like_kv.itemsize == 2 and head_dim <= 256):
            return attention.paged_attention(batch, like_qkv, like_kv, scale, window, self.gpu)

        def whole_prompts(qkv: Tensor, kv: Tensor) -> Tensor:
            q, k, v = qkv.unflatten(1, (-1, head_dim)).tensor_split([-2 * kv_heads, -kv_heads], dim=1)
            return flash(q, k, v, starts, starts, longest, longest, softmax_scale=scale, causal=True).flatten(1)

        return whole_prompts
