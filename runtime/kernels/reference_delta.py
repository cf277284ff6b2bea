"""The gated delta rule and Mamba-2 in plain PyTorch, a position at a time."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.kernels.interface import CELL_POSITIONS, CONV_WIDTH, Batch, Cells, DeltaRule, DeltaShape

Place = tuple[Tensor, Tensor]  # blocks, and offsets in them


class _OwnCells:
    """The addresses of one request's cells in one layer."""

    def __init__(self, cells: Cells, shape: DeltaShape, dtype: torch.dtype, table_before: Tensor) -> None:
        self._cells, self._shape = cells, shape
        self.floats = cells.blocks.view(torch.float32)
        self.logged = cells.blocks.view(dtype)
        self._pair = table_before[-2 * (cells.state_blocks + cells.log_blocks) :].view(2, -1)

    def _place(self, blocks: Tensor, block_size: int, first: int, head_size: int) -> Place:
        """Where this layer's [value_heads, head_size] elements lie in `blocks`, counted from element `first`."""
        size = self._shape.value_heads * head_size
        at = first + self._cells.layer * size + torch.arange(size, device=blocks.device).view(-1, head_size)
        return blocks[at // block_size], at % block_size

    def state_at(self, position: int) -> Place:
        return self._place(self._pair[position // CELL_POSITIONS % 2], self.floats.shape[1], 0, self._shape.head_state)

    def record_at(self, position: int) -> Place:
        cell, entry = divmod(position, CELL_POSITIONS)
        block_size = self.logged.shape[1]
        log = self._pair[cell % 2, self._cells.state_blocks :]
        return self._place(log, block_size, entry * len(log) * block_size // CELL_POSITIONS, self._shape.record)


def _by_value_head(qkv: Tensor, shape: DeltaShape) -> Tensor:
    """Rearranges [rows, channels] as [rows, value_heads, the channels that each one reads]."""
    keys = shape.key_heads * shape.key_dim
    sharing = shape.value_heads // shape.key_heads
    q, k, v = qkv.tensor_split([keys, 2 * keys], dim=1)
    shared = (each.unflatten(1, (shape.key_heads, -1)).repeat_interleave(sharing, dim=1) for each in (q, k))
    return torch.cat([*shared, v.unflatten(1, (shape.value_heads, -1))], dim=2)


def _delta_step(matrix: Tensor, window: Tensor, conv: Tensor, rule: DeltaRule) -> tuple[Tensor, Tensor]:
    """The new matrices and the output. `window` is the last records, [value_heads, CONV_WIDTH, record]."""
    key_dim, channels = rule.shape.key_dim, conv.shape[2]
    q, k, v = F.silu((window[..., :channels] * conv).sum(1)).tensor_split([key_dim, 2 * key_dim], dim=1)
    q, k = (each * (each.square().sum(1, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
    b, a = window[:, -1, channels], window[:, -1, channels + 1]
    matrix = matrix * (-rule.decay_rates * F.softplus(a + rule.step_biases)).exp()[:, None, None]
    correction = b.sigmoid()[:, None] * (v - torch.einsum("hk,hkv->hv", k, matrix))
    matrix = matrix + k[:, :, None] * correction[:, None, :]
    output = torch.einsum("hk,hkv->hv", q * key_dim**-0.5, matrix)
    return matrix, F.rms_norm(output, rule.gains.shape, rule.gains, rule.eps)


def _mamba_step(matrix: Tensor, window: Tensor, conv: Tensor, rule: DeltaRule) -> tuple[Tensor, Tensor]:
    key_dim, channels = rule.shape.key_dim, conv.shape[2]
    mixed = (window[..., :channels] * conv[:, :CONV_WIDTH]).sum(1) + conv[:, CONV_WIDTH]
    q, k, v = F.silu(mixed).tensor_split([key_dim, 2 * key_dim], dim=1)
    step = F.softplus(window[:, -1, channels] + rule.step_biases).clamp(*rule.step_limits)
    matrix = matrix * (-rule.decay_rates * step).exp()[:, None, None] + k[:, :, None] * (step[:, None] * v)[:, None, :]
    return matrix, torch.einsum("hk,hkv->hv", q, matrix) + rule.gains[:, None] * v


def delta_rule(qkvz: Tensor, ba: Tensor, rule: DeltaRule, cells: Cells, batch: Batch) -> Tensor:
    shape = rule.shape
    step = _mamba_step if shape.is_mamba else _delta_step
    conv = _by_value_head(rule.conv, rule.shape).transpose(0, 1)
    qkv, z = qkvz.tensor_split([rule.conv.shape[1]], dim=1)
    gates = ba.unflatten(1, (shape.gates, -1)).transpose(1, 2).expand(-1, -1, 2)
    records = torch.cat([_by_value_head(qkv, shape), gates], dim=2)
    records = F.pad(records, (0, shape.record - records.shape[2]))
    out = qkvz.new_zeros(len(qkvz), shape.value_heads, shape.value_dim, dtype=torch.float32)
    for request, (first_row, end_row) in enumerate(pairwise(batch.query_starts.tolist())):
        if first_row == end_row:
            continue
        own = _OwnCells(cells, shape, qkvz.dtype, batch.block_ids[: batch.table_starts[request]])
        end = int(batch.kv_lens[request])
        start = end - (end_row - first_row)
        origin = start - start % CELL_POSITIONS
        state = own.floats[own.state_at(origin)] if origin else out.new_zeros(shape.value_heads, shape.head_state)
        matrix, earlier = state.tensor_split([shape.key_dim * shape.value_dim], dim=1)
        matrix = matrix.unflatten(1, (shape.key_dim, -1))
        earlier = earlier.unflatten(1, (CONV_WIDTH - 1, -1))
        for position in range(origin, end):
            row = first_row + position - start
            record = records[row] if position >= start else own.logged[own.record_at(position)]
            window = torch.cat([earlier, record[:, None].float()], dim=1)
            matrix, output = step(matrix, window, conv, rule)
            earlier = window[:, 1:]
            if position >= start:
                out[row], own.logged[own.record_at(position)] = output, record
            if (position + 1) % CELL_POSITIONS == 0:
                own.floats[own.state_at(position + 1)] = torch.cat([matrix.flatten(1), earlier.flatten(1)], dim=1)
    return (out.flatten(1) * F.silu(z.float())).to(qkvz.dtype)
