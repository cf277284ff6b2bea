"""The per-token operations between the matrix products, each in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.interface import Batch, Norm, query_heads
from runtime.kernels.triton.gpu import Gpu, await_inputs


@triton.jit
def _rms_norm(
    out: tl.tensor,
    rows: tl.tensor,
    gains: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(rows + at, mask=inside, other=0.0).to(tl.float32)
    gain = tl.load(gains + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + at, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain, mask=inside)


def rms_norm(x: Tensor, norm: Norm, gpu: Gpu) -> Tensor:
    rows, width = x.shape
    out, padded = torch.empty_like(x), triton.next_power_of_2(width)
    _rms_norm[(rows,)](out, x, *norm, width, padded, num_warps=max(1, min(16, padded // 512)), **gpu.early_launch)
    return out


@triton.jit
def _silu_mul(
    out: tl.tensor, gate_up: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr
) -> None:
    await_inputs(EARLY)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, mask=inside)


def silu_mul(gate_up: Tensor, gpu: Gpu) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    _silu_mul[rows, triton.cdiv(width, 1024)](out, gate_up, width, 1024, **gpu.early_launch)
    return out


@triton.jit
def _rope_store(
    qkv: tl.tensor,
    kv: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    rotations: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    block_stride: tl.tensor,
    eps: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    ROWS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """One token and KV head. The tile's rows are the group's queries, then the key, then the value."""
    await_inputs(EARLY)
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot, position = tl.load(slots + token), tl.load(positions + token)
    if slot < 0:
        return
    rows, dims = tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED_HALF)[None, :]
    in_half = dims < HALF
    inside = (rows <= GROUP + 1) & in_half
    head = tl.where(rows < GROUP, kv_head * GROUP + rows, rows * KV_HEADS + kv_head)
    at = qkv + (token * (GROUP + 2) * KV_HEADS + head) * (2 * HALF) + dims
    raw_a = tl.load(at, mask=inside, other=0.0).to(tl.float32)
    raw_b = tl.load(at + HALF, mask=inside, other=0.0).to(tl.float32)
    a, b = raw_a, raw_b
    if q_norm is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1) / (2 * HALF) + eps)[:, None]
        a *= scale * _gains(q_norm + dims, k_norm + dims, rows < GROUP, in_half)
        b *= scale * _gains(q_norm + HALF + dims, k_norm + HALF + dims, rows < GROUP, in_half)
    angles = rotations + position.to(tl.int64) * (2 * HALF) + dims
    cos, sin = tl.load(angles, mask=in_half, other=0.0), tl.load(angles + HALF, mask=in_half, other=0.0)
    rotated = rows <= GROUP
    a, b = tl.where(rotated, a * cos - b * sin, raw_a), tl.where(rotated, b * cos + a * sin, raw_b)
    a, b = _contain(a, rows, GROUP), _contain(b, rows, GROUP)
    # A small tile is held by several warps at once: all must have read it before any overwrites it.
    tl.debug_barrier()
    tl.store(at, a, mask=inside)
    tl.store(at + HALF, b, mask=inside)

    within_block = (((rows - GROUP) * KV_HEADS + kv_head) * BLOCK_SIZE + slot % BLOCK_SIZE) * (2 * HALF)
    cached = kv + (slot // BLOCK_SIZE).to(tl.int64) * block_stride + within_block + dims
    tl.store(cached, a, mask=inside & (rows >= GROUP))
    tl.store(cached + HALF, b, mask=inside & (rows >= GROUP))


@triton.jit
def _contain(tile: tl.tensor, rows: tl.tensor, KEY_ROW: tl.constexpr) -> tl.tensor:
    """Moves what is not finite from the value to the key: see `Kernels.rope_store`."""
    bad = (rows == KEY_ROW + 1) & ~(tl.abs(tile) < float("inf"))
    in_a_bad_column = tl.max(bad.to(tl.int32), 0)[None, :] > 0
    return tl.where(bad, 0.0, tl.where((rows == KEY_ROW) & in_a_bad_column, float("nan"), tile))


@triton.jit
def _gains(q_norm: tl.tensor, k_norm: tl.tensor, is_query: tl.tensor, mask: tl.tensor) -> tl.tensor:
    q_gain = tl.load(q_norm, mask=mask, other=0.0).to(tl.float32)
    return tl.where(is_query, q_gain, tl.load(k_norm, mask=mask, other=0.0).to(tl.float32))


def rope_store(
    qkv: Tensor, kv: Tensor, batch: Batch, rotations: Tensor, norms: tuple[Norm, Norm] | None, gpu: Gpu
) -> None:
    _, _, kv_heads, block_size, head_dim = kv.shape
    group = query_heads(qkv, kv) // kv_heads
    rows, padded_half = triton.next_power_of_2(group + 2), triton.next_power_of_2(head_dim // 2)
    _rope_store[len(qkv), kv_heads](
        qkv,
        kv,
        *([norm.gains for norm in norms] if norms else (None, None)),
        rotations,
        batch.positions,
        batch.slots,
        kv.stride(0),
        norms[0].eps if norms else 0.0,
        KV_HEADS=kv_heads,
        GROUP=group,
        BLOCK_SIZE=block_size,
        HALF=head_dim // 2,
        PADDED_HALF=padded_half,
        ROWS=rows,
        num_warps=max(1, min(8, rows * padded_half // 256)),
        **gpu.early_launch,
    )
