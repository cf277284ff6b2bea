"""The per-token operations between the matmuls, each in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.interface import Batch, Gate, Norm, Rotary, query_heads
from runtime.kernels.quantised import head_dim_of
from runtime.kernels.triton.cached import store_heads
from runtime.kernels.triton.gpu import Gpu, await_inputs

_GELU = tl.constexpr(Gate.GELU.value)


@triton.jit
def _rms_norm(
    out: tl.tensor,
    rows: tl.tensor,
    gains: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    PADDED: tl.constexpr,
    ADD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * ROW_STRIDE + columns
    x = tl.load(rows + at, mask=inside, other=0.0).to(tl.float32)
    y = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * tl.load(gains + columns, mask=inside, other=0.0)
    if ADD:
        y += tl.load(out + at, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + at, y, mask=inside)


def _normalise(out: Tensor, x: Tensor, norm: Norm, add: bool, gpu: Gpu) -> Tensor:
    """Writes the norm of `x` to `out`, or adds it there. `out` has the strides of `x`, and may be `x`."""
    rows, width = x.shape
    padded = triton.next_power_of_2(width)
    warps = max(1, min(16, padded // 512))
    _rms_norm[(rows,)](out, x, *norm, width, x.stride(0), padded, add, num_warps=warps, **gpu.pdl_arguments)
    return out


def rms_norm(x: Tensor, norm: Norm, add_to: Tensor | None, gpu: Gpu) -> Tensor:
    return _normalise(torch.empty_like(x) if add_to is None else add_to, x, norm, add_to is not None, gpu)


def rms_norm_columns(x: Tensor, first: int, norm: Norm, gpu: Gpu) -> Tensor:
    columns = x.narrow(1, first, len(norm.gains))
    _normalise(columns, columns, norm, False, gpu)
    return x


@triton.jit
def activate(x: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    """Applies SiLU or GELU, both of which are x * sigmoid(f(x))."""
    f = x
    if GATE == _GELU:
        f = 1.59576912 * (x + 0.044715 * x * x * x)
    return x * tl.sigmoid(f)


@triton.jit
def _gated(
    out: tl.tensor,
    gate_up: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    GATE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, activate(gate, GATE) * up, mask=inside)


def gated(gate_up: Tensor, gate: Gate, gpu: Gpu) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    _gated[rows, triton.cdiv(width, 1024)](out, gate_up, width, 1024, gate.value, **gpu.pdl_arguments)
    return out


@triton.jit
def _sigmoid_gated(
    x: tl.tensor,
    gates: tl.tensor,
    WIDTH: tl.constexpr,
    GATE_WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside, own = columns < WIDTH, x + row * WIDTH + columns
    gate = tl.load(gates + row * GATE_WIDTH + columns % GATE_WIDTH, mask=inside, other=0.0).to(tl.float32)
    tl.store(own, tl.load(own, mask=inside, other=0.0).to(tl.float32) * tl.sigmoid(gate), mask=inside)


def sigmoid_gated(x: Tensor, gates: Tensor, gpu: Gpu) -> Tensor:
    rows, width = x.shape
    _sigmoid_gated[rows, triton.cdiv(width, 1024)](x, gates, width, gates.shape[1], 1024, **gpu.pdl_arguments)
    return x


@triton.jit
def _rope_store(
    qkv: tl.tensor,
    kv: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    rotations: tl.tensor,
    query_scales: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    block_stride: tl.tensor,
    eps: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one token and KV head. Its tile's rows are the group's queries, the key and the value."""
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    slot = tl.load(slots + token)
    position = tl.load(positions + token).to(tl.int64)
    if slot < 0:
        return
    rows = tl.arange(0, ROWS)[:, None]
    dims = tl.arange(0, PADDED_DIM)[None, :]
    is_query = rows < GROUP
    in_head = dims < HEAD_DIM
    rotated = dims < 2 * HALF
    inside = (rows <= GROUP + 1) & in_head
    head = tl.where(is_query, kv_head * GROUP + rows, rows * KV_HEADS + kv_head)
    start = qkv + (token * (GROUP + 2) * KV_HEADS + head) * HEAD_DIM
    partner_dims = tl.where(dims < HALF, dims + HALF, dims - HALF)  # what each element is rotated with
    raw = tl.load(start + dims, mask=inside, other=0.0).to(tl.float32)
    x = raw
    partner = tl.load(start + partner_dims, mask=inside & rotated, other=0.0).to(tl.float32)
    if q_norm is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1) / HEAD_DIM + eps)[:, None]
        x *= scale * _gains(q_norm + dims, k_norm + dims, is_query, in_head)
        partner *= scale * _gains(q_norm + partner_dims, k_norm + partner_dims, is_query, rotated)
    if HALF:
        angles = rotations + position * (2 * HALF) + dims % HALF
        cos = tl.load(angles, mask=rotated, other=1.0)
        sin = tl.load(angles + HALF, mask=rotated, other=0.0)
        x = x * cos + partner * tl.where(dims < HALF, -sin, sin)
    if query_scales is not None:
        x *= tl.where(is_query, tl.load(query_scales + position), 1.0)
    x = _move_nan_to_key(tl.where(rows <= GROUP, x, raw), rows, GROUP)
    tl.debug_barrier()  # All warps must have read the tile before any overwrites it.
    tl.store(start + dims, x, mask=inside)

    within_block = (((rows - GROUP) * KV_HEADS + kv_head) * BLOCK_SIZE + slot % BLOCK_SIZE) * HEAD_WIDTH
    cached = kv + (slot // BLOCK_SIZE).to(tl.int64) * block_stride + within_block
    store_heads(cached, x, (rows == GROUP) | (rows == GROUP + 1), HEAD_DIM)


@triton.jit
def _move_nan_to_key(tile: tl.tensor, rows: tl.tensor, KEY_ROW: tl.constexpr) -> tl.tensor:
    """Moves what is not finite from the value to the key: see `Kernels.rope_store`."""
    bad = (rows == KEY_ROW + 1) & ~(tl.abs(tile) < float("inf"))
    in_a_bad_column = tl.max(bad.to(tl.int32), 0)[None, :] > 0
    return tl.where(bad, 0.0, tl.where((rows == KEY_ROW) & in_a_bad_column, float("nan"), tile))


@triton.jit
def _gains(q_norm: tl.tensor, k_norm: tl.tensor, is_query: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.where(is_query, tl.load(q_norm, mask=mask, other=0.0), tl.load(k_norm, mask=mask, other=0.0))


def rope_store(
    qkv: Tensor, kv: Tensor, batch: Batch, rotary: Rotary, norms: tuple[Norm, Norm] | None, gpu: Gpu
) -> Tensor:
    _, _, kv_heads, block_size, head_width = kv.shape
    head_dim = head_dim_of(kv)
    group = query_heads(qkv, kv) // kv_heads
    rows = triton.next_power_of_2(group + 2)
    padded_dim = triton.next_power_of_2(head_dim)
    half = rotary.table.shape[1] // 2
    _rope_store[len(qkv), kv_heads](
        qkv,
        kv,
        *([norm.gains for norm in norms] if norms else (None, None)),
        rotary.table if half else None,
        rotary.query_scales,
        batch.positions,
        batch.slots,
        kv.stride(0),
        norms[0].eps if norms else 0.0,
        KV_HEADS=kv_heads,
        GROUP=group,
        BLOCK_SIZE=block_size,
        HEAD_DIM=head_dim,
        HEAD_WIDTH=head_width,
        PADDED_DIM=padded_dim,
        HALF=half,
        ROWS=rows,
        num_warps=max(1, min(8, rows * padded_dim // 256)),
        **gpu.pdl_arguments,
    )
    return qkv
