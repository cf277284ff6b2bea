"""The variants of attention, and their launch shapes."""

from collections.abc import Callable
from functools import partial

import torch
import triton
from torch import Tensor

from runtime.kernels.cases import AttentionCase, Heads
from runtime.kernels.interface import Attention, AttentionRule, Batch, Variant
from runtime.kernels.quantised import head_dim_of
from runtime.kernels.triton.gpu import Gpu
from runtime.kernels.triton.invariant_attention import invariant_attention
from runtime.kernels.triton.paged_attention import Launch, paged_attention

# The smallest shape that holds a request's queries is used, or else the last. Triton divides the stages between the
# block table's loads and the key loads that depend on them, so it takes five stages for one tile to load while another
# is used. These shapes fit sm_89's 99 KB of shared memory and sm_80's registers.
_HALF_PRECISION = (Launch(16, 64, 4, 5), Launch(32, 64, 4, 5), Launch(64, 32, 4, 5), Launch(128, 32, 8, 5))
_ON_HOPPER = (*_HALF_PRECISION[:2], Launch(64, 64, 4, 5), Launch(128, 64, 8, 5))
_WIDE_HEADS = (Launch(16, 32, 4, 5), Launch(32, 32, 8, 5))  # for a head_dim from 129 to 256
_WIDEST_HEADS = (Launch(16, 16, 8, 5),)  # for a head_dim above 256
_FLOAT32 = (Launch(16, 16, 8, 2),)


def _table_for(heads: Heads, gpu: Gpu) -> tuple[Launch, ...]:
    table = _ON_HOPPER if gpu.generation == 9 else _HALF_PRECISION
    if heads.dtype == torch.float32:
        return _FLOAT32
    if heads.head_dim > 256:
        return _WIDEST_HEADS
    if heads.head_dim > 128:
        return _WIDE_HEADS
    if gpu.has_tensor_memory:
        return table[:2]
    # With int8 KV, the widest tile's two warp groups would race (triton#11047). On sm_120 that tile spills.
    return table[:-1] if heads.has_int8_kv or gpu.generation == 12 else table


def _fitted_to_group(launch: Launch, heads: Heads, gpu: Gpu) -> Launch:
    """The launch with rows for at least one token's heads, and with warps that `Gpu.has_tensor_memory` allows."""
    launch = launch._replace(rows=max(launch.rows, triton.next_power_of_2(heads.group)))
    return launch._replace(warps=2) if gpu.has_tensor_memory and launch.rows >= 64 else launch


def launches_for(case: AttentionCase, gpu: Gpu, batch_invariant: bool) -> list[Launch]:
    """The usual launch, and then the narrowest, which is the same for any number of queries."""
    table = _table_for(case.heads, gpu)
    if batch_invariant:
        # A second accumulator would make the wide tiles spill, except Hopper's widest. Those that are left take steps
        # of one length, as they must, since the online softmax rescales once a step.
        table = tuple(launch for launch in table if launch.rows <= 32 or launch == _ON_HOPPER[-1])
    usual = next((launch for launch in table if launch.rows >= case.rows), table[-1])
    return list(dict.fromkeys(_fitted_to_group(launch, case.heads, gpu) for launch in (usual, table[0])))


def _whole_prompts(
    flash: Callable[..., Tensor], batch: Batch, like_qkv: Tensor, like_kv: Tensor, rule: AttentionRule
) -> Attention:
    """Attention by flash-attn, for a batch of whole prompts. All their keys are in `qkv`, so it reads no cache."""
    kv_heads = like_kv.shape[2]
    starts = batch.query_starts
    longest = batch.max_query_len

    def attend(qkv: Tensor, kv: Tensor, sinks: Tensor | None) -> Tensor:
        q, k, v = qkv.unflatten(1, (-1, head_dim_of(kv))).tensor_split([-2 * kv_heads, -kv_heads], dim=1)
        return flash(q, k, v, starts, starts, longest, longest, softmax_scale=rule.scale, causal=True).flatten(1)

    return attend


def variants(
    case: AttentionCase, flash: Callable[..., Tensor] | None, gpu: Gpu, batch_invariant: bool
) -> list[Variant]:
    name, prepare = ("invariant attention", invariant_attention) if batch_invariant else ("attention", paged_attention)
    launches = launches_for(case, gpu, batch_invariant)
    ours = [Variant(f"{name}: {launch}", partial(prepare, gpu=gpu, launch=launch)) for launch in launches]
    heads = case.heads
    # With 8-bit KV, a prompt must see its keys as later tokens will: rounded.
    if flash and case.whole_prompts and heads.dtype.itemsize == 2 and not heads.has_int8_kv and heads.head_dim <= 256:
        return [Variant("flash-attn", partial(_whole_prompts, flash)), *ours]
    return ours
