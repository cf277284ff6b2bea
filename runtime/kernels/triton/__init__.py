"""The GPU back end: Triton kernels, with cuBLAS for the matrix products."""

import importlib
import importlib.util

import torch
import triton
from torch import Tensor

from runtime.kernels.interface import Batch, Kernels, query_heads
from runtime.kernels.triton import attention, fused, sample

_STAND_IN_PROCESSORS = 8  # with no GPU: few, so that tests reach both sides of the split-KV choice


class TritonKernels(Kernels):
    add_rms_norm = staticmethod(fused.add_rms_norm)
    silu_mul = staticmethod(fused.silu_mul)
    rope_store = staticmethod(fused.rope_store)
    sample = staticmethod(sample.sample)

    def __init__(self, device: torch.device) -> None:
        if device.type == "cpu" and not triton.knobs.runtime.interpret:
            raise ValueError("the Triton kernels run on a CPU only with TRITON_INTERPRET=1")
        on_gpu = device.type == "cuda"
        self.processors = (
            torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else _STAND_IN_PROCESSORS
        )
        self._flash = None
        if importlib.util.find_spec("flash_attn"):
            try:
                self._flash = importlib.import_module("flash_attn").flash_attn_varlen_func
            except (ImportError, AttributeError) as error:
                raise ValueError(f"flash-attn is installed but unusable ({error}): reinstall or remove it") from error
        self.name = "triton+flash-attn" if self._flash else "triton"

    def attention(self, qkv: Tensor, kv: Tensor, batch: Batch) -> Tensor:
        _, _, kv_heads, _, head_dim = kv.shape
        if self._flash and batch.all_from_start and qkv.dtype != torch.float32 and head_dim <= 256:
            q, k, v = qkv.unflatten(1, (-1, head_dim)).split([query_heads(qkv, kv), kv_heads, kv_heads], dim=1)
            starts, longest = batch.query_starts, batch.max_query_len
            return self._flash(q, k, v, starts, starts, longest, longest, causal=True).flatten(1)
        return attention.paged_attention(qkv, kv, batch, self.processors)
