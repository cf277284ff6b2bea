"""Each kernel in plain PyTorch: the definition that the tuned ones are tested against."""

from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.kernels.interface import NO_TOKEN, Attention, Batch, Kernels, Norm, query_heads

_WORD = 0xFFFFFFFF


def _rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return F.rms_norm(x.float(), norm.gains.shape, norm.gains.float(), norm.eps)


def _mix(x: Tensor) -> Tensor:
    """Chris Wellons' lowbias32 hash, on 32-bit words held in int64."""
    x = (x ^ x >> 16) * 0x7FEB352D & _WORD
    x = (x ^ x >> 15) * 0x846CA68B & _WORD
    return x ^ x >> 16


def gumbel(keys: Tensor, vocab: int) -> Tensor:
    """[rows, vocab] Gumbel noise that depends only on each row's key, [rows, 2], and the token id."""
    low, high = (keys.long() & _WORD).split(1, dim=1)
    bits = _mix(_mix(torch.arange(vocab, device=keys.device) ^ low) + high & _WORD)
    # The largest noise comes from the smallest v, where float32 is finest. The factor keeps v below 1.
    v = ((bits >> 1).float() + 0.5) * ((1 - 2**-24) * 2**-31)
    return -torch.log(-torch.log1p(-v))


class ReferenceKernels(Kernels):
    name = "reference"

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return _rms_norm(x, norm).to(x.dtype)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.float().chunk(2, dim=1)
        return (F.silu(gate) * up).to(gate_up.dtype)

    def rope_store(
        self, qkv: Tensor, kv: Tensor, batch: Batch, rotations: Tensor, norms: tuple[Norm, Norm] | None
    ) -> None:
        _, _, kv_heads, block_size, head_dim = kv.shape
        q, k, v = qkv.unflatten(1, (-1, head_dim)).split([query_heads(qkv, kv), kv_heads, kv_heads], dim=1)
        cos, sin = rotations[batch.positions, None].chunk(2, dim=2)
        for index, heads in enumerate((q, k)):
            a, b = (_rms_norm(heads, norms[index]) if norms else heads.float()).chunk(2, dim=2)
            heads.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], dim=2))
        k.masked_fill_(~v.isfinite(), torch.nan)
        v.nan_to_num_(0, 0, 0)
        live = batch.slots >= 0
        slots = batch.slots[live]
        kv[slots // block_size, :, :, slots % block_size] = torch.stack([k, v], dim=1)[live]

    def attention_for(self, batch: Batch, heads: int, like_kv: Tensor) -> Attention:
        return partial(self._attention, batch)

    def _attention(self, batch: Batch, qkv: Tensor, kv: Tensor) -> Tensor:
        _, _, _, block_size, head_dim = kv.shape
        q = qkv.unflatten(1, (-1, head_dim))[:, : query_heads(qkv, kv)]
        out = torch.zeros_like(q)
        for request, (start, end) in enumerate(pairwise(batch.query_starts.tolist())):
            if start == end:
                continue
            positions = torch.arange(int(batch.kv_lens[request]), device=kv.device)
            blocks = batch.block_ids[batch.table_starts[request] + positions // block_size]
            k, v = kv[blocks, :, :, positions % block_size].float().permute(1, 2, 0, 3)  # [kv_heads, keys, head_dim]
            visible = positions <= positions[start - end :, None]
            queries = q[start:end].float().unflatten(1, (len(k), -1))  # [queries, kv_heads, group, head_dim]
            scores = torch.einsum("qhgd,hkd->hgqk", queries, k).where(visible, -torch.inf) / head_dim**0.5
            out[start:end] = torch.einsum("hgqk,hkd->qhgd", scores.softmax(3), v).flatten(1, 2)
        return out.flatten(1)

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        """The filters run in vLLM's order: min-p, top-k, top-p. Tokens tied at a cut-off are all kept."""
        vocab = logits.shape[1]
        top_k = settings[:, 2:3].long()
        temperature, top_p, min_p = settings.view(torch.float32)[:, 3:].split(1, dim=1)
        scaled = (logits - logits.amax(1, keepdim=True)) / temperature.where(temperature > 0, 1)
        ranked = scaled.sort(descending=True).values
        floor = ranked.gather(1, top_k.where(top_k > 0, vocab).clamp(max=vocab) - 1).maximum(min_p.log())
        probabilities = ranked.where(ranked >= floor, -torch.inf).double().softmax(1)
        in_nucleus = (probabilities.cumsum(1) - probabilities < top_p) | (top_p >= 1)
        floor = floor.maximum(ranked.gather(1, in_nucleus.sum(1, keepdim=True).clamp(min=1) - 1))
        noisy = (scaled + gumbel(settings[:, :2], vocab)).where(scaled >= floor, -torch.inf)
        return noisy.where(temperature > 0, logits).argmax(1).int().where(logits.amax(1).isfinite(), NO_TOKEN)
