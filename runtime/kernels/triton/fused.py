"""The per-token operations between the matmuls, each in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.interface import Batch, Gate, Norm, Rotary, gate_stride, query_heads
from runtime.kernels.quantised import head_dim_of
from runtime.kernels.triton.cached import store_heads
from runtime.kernels.triton.gpu import Gpu, await_inputs

_SILU = tl.constexpr(Gate.SILU.value)
_GELU = tl.constexpr(Gate.GELU.value)
_RELU = tl.constexpr(Gate.RELU.value)
_SIGMOID = tl.constexpr(Gate.SIGMOID.value)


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
    """A program takes one group of WIDTH columns of one row."""
    await_inputs(PDL)
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    group = tl.program_id(1) * WIDTH + columns
    at = tl.program_id(0).to(tl.int64) * ROW_STRIDE + group
    x = tl.load(rows + at, mask=inside, other=0.0).to(tl.float32)
    y = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * tl.load(gains + group, mask=inside, other=0.0)
    if ADD:
        y += tl.load(out + at, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + at, y, mask=inside)


def _normalise(out: Tensor, x: Tensor, norm: Norm, add: bool, gpu: Gpu) -> Tensor:
    """Writes the norm of `x` to `out`, or adds it there. `out` has the strides of `x`, and may be `x`."""
    width = norm.gains.shape[-1]
    padded = triton.next_power_of_2(width)
    warps = max(1, min(16, padded // 512))
    grid = len(x), x.shape[1] // width
    _rms_norm[grid](out, x, *norm, width, x.stride(0), padded, add, num_warps=warps, **gpu.pdl_arguments)
    return out


def rms_norm(x: Tensor, norm: Norm, add_to: Tensor | None, gpu: Gpu) -> Tensor:
    return _normalise(torch.empty_like(x) if add_to is None else add_to, x, norm, add_to is not None, gpu)


def rms_norm_columns(x: Tensor, first: int, norm: Norm, gpu: Gpu) -> Tensor:
    columns = x.narrow(1, first, len(norm.gains))
    _normalise(columns, columns, norm, False, gpu)
    return x


@triton.jit
def activate(x: tl.tensor, GATE: tl.constexpr) -> tl.tensor:
    if GATE == _SILU:
        x *= tl.sigmoid(x)
    elif GATE == _GELU:  # This is the tanh approximation, since (1 + tanh(u)) / 2 = sigmoid(2 u).
        x *= tl.sigmoid(1.59576912 * (x + 0.044715 * x * x * x))
    elif GATE == _RELU:
        x = tl.where(x < 0, 0.0, x)
    elif GATE == _SIGMOID:
        x = tl.sigmoid(x)
    return x


@triton.jit
def _gated(
    out: tl.tensor,  # This may be `x`.
    x: tl.tensor,
    gates: tl.tensor,
    WIDTH: tl.constexpr,
    GATE_WIDTH: tl.constexpr,
    X_STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    GATE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    own_gates = gates + row * GATE_STRIDE + columns * (GATE_WIDTH > 1)
    gate = tl.load(own_gates, mask=inside, other=0.0).to(tl.float32)
    values = tl.load(x + row * X_STRIDE + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, activate(gate, GATE) * values, mask=inside)


def _gate(out: Tensor, x: Tensor, gates: Tensor, gate: Gate, gpu: Gpu) -> Tensor:
    rows, width = x.shape
    sizes = width, gates.shape[-1], x.stride(0), gate_stride(gates)
    _gated[rows, triton.cdiv(width, 1024)](out, x, gates, *sizes, 1024, gate.value, **gpu.pdl_arguments)
    return out


def gated(x: Tensor, gates: Tensor, gate: Gate, gpu: Gpu) -> Tensor:
    return _gate(x, x, gates, gate, gpu)


def gate_halves(gate_up: Tensor, gate: Gate, gpu: Gpu) -> Tensor:
    """Computes gate(left half) * right half, into a new tensor."""
    left, right = gate_up.chunk(2, dim=1)
    return _gate(gate_up.new_empty(right.shape), right, left, gate, gpu)


@triton.jit
def _rope_store(
    qkv: tl.tensor,
    kv: tl.tensor,
    gains: tl.tensor,  # [NORMS, HEAD_DIM]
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
    HALF: tl.constexpr,  # half the elements of a head that rotate
    NORMS: tl.constexpr,  # how many of the query, the key and the value are normed, in that order
    NEW_HEADS: tl.constexpr,  # 2, for a key and a value; 0 if the KV is shared
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one token and KV head. Its tile's rows are the group's queries, the key and the value."""
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    slot = tl.load(slots + token)
    position = tl.load(positions + token).to(tl.int64)
    if slot < 0:  # The token is padding.
        return
    rows = tl.arange(0, ROWS)[:, None]
    dims = tl.arange(0, PADDED_DIM)[None, :]
    is_query = rows < GROUP
    in_head = dims < HEAD_DIM
    rotated = dims < 2 * HALF
    inside = (rows < GROUP + NEW_HEADS) & in_head
    head = tl.where(is_query, kv_head * GROUP + rows, rows * KV_HEADS + kv_head)
    start = qkv + (token * (GROUP + NEW_HEADS) * KV_HEADS + head) * HEAD_DIM
    partner_dims = tl.where(dims < HALF, dims + HALF, dims - HALF)  # what each element is rotated with
    x = tl.load(start + dims, mask=inside, other=0.0).to(tl.float32)
    partner = tl.load(start + partner_dims, mask=inside & rotated, other=0.0).to(tl.float32)
    if NORMS:
        part = tl.maximum(rows - GROUP + 1, 0)  # 0 for a query, 1 for the key and 2 for the value
        has_norm = part < NORMS
        scale = tl.where(has_norm, tl.rsqrt(tl.sum(x * x, 1) / HEAD_DIM + eps)[:, None], 1.0)
        x *= scale * tl.load(gains + part * HEAD_DIM + dims, mask=has_norm & in_head, other=1.0)
        partner *= scale * tl.load(gains + part * HEAD_DIM + partner_dims, mask=has_norm & rotated, other=1.0)
    if HALF:
        angles = rotations + position * (2 * HALF) + dims % HALF
        cos = tl.load(angles, mask=rotated, other=1.0)
        sin = tl.load(angles + HALF, mask=rotated, other=0.0)
        x = tl.where(rows <= GROUP, x * cos + partner * tl.where(dims < HALF, -sin, sin), x)
    if query_scales is not None:
        x *= tl.where(is_query, tl.load(query_scales + position), 1.0)
    x = _move_nan_to_key(x, rows, GROUP)
    tl.debug_barrier()  # All warps must have read the tile before any overwrites it.
    tl.store(start + dims, x, mask=inside)

    if NEW_HEADS:
        within_block = (((rows - GROUP) * KV_HEADS + kv_head) * BLOCK_SIZE + slot % BLOCK_SIZE) * HEAD_WIDTH
        cached = kv + (slot // BLOCK_SIZE).to(tl.int64) * block_stride + within_block
        store_heads(cached, x, (rows == GROUP) | (rows == GROUP + 1), HEAD_DIM)


@triton.jit
def _move_nan_to_key(tile: tl.tensor, rows: tl.tensor, KEY_ROW: tl.constexpr) -> tl.tensor:
    """Moves what is not finite from the value to the key: see `Kernels.rope_store`."""
    bad = (rows == KEY_ROW + 1) & ~(tl.abs(tile) < float("inf"))
    in_a_bad_column = tl.max(bad.to(tl.int32), 0)[None, :] > 0
    return tl.where(bad, 0.0, tl.where((rows == KEY_ROW) & in_a_bad_column, float("nan"), tile))


def rope_store(
    qkv: Tensor, kv: Tensor, batch: Batch, rotary: Rotary, norms: Norm | None, shares_kv: bool, gpu: Gpu
) -> Tensor:
    _, _, kv_heads, block_size, head_width = kv.shape
    head_dim = head_dim_of(kv)
    group = query_heads(qkv, kv, shares_kv) // kv_heads
    new_heads = 0 if shares_kv else 2
    gains, eps = norms or (None, 0.0)
    rows = triton.next_power_of_2(group + new_heads)
    padded_dim = triton.next_power_of_2(head_dim)
    half = rotary.table.shape[1] // 2
    _rope_store[len(qkv), kv_heads](
        qkv,
        kv,
        gains,
        rotary.table if half else None,
        rotary.query_scales,
        batch.positions,
        batch.slots,
        kv.stride(0),
        eps,
        KV_HEADS=kv_heads,
        GROUP=group,
        BLOCK_SIZE=block_size,
        HEAD_DIM=head_dim,
        HEAD_WIDTH=head_width,
        PADDED_DIM=padded_dim,
        HALF=half,
        NORMS=0 if gains is None else len(gains),
        NEW_HEADS=new_heads,
        ROWS=rows,
        num_warps=max(1, min(8, rows * padded_dim // 256)),
        **gpu.pdl_arguments,
    )
    return qkv
