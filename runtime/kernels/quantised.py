"""The one form that quantised weights take in memory, whatever they came from, and that of 8-bit KV.

    weight = scale * (code - zero)

An output's consecutive inputs form a group, which shares a scale and a zero.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP_SIZES = (128, 64, 32)  # the sizes of group that the kernels take
KV_GROUP = 32  # elements of a head that share a float32 scale
_BYTES_A_GROUP = 3  # a scale and a zero


class WeightFormat(NamedTuple):
    bits: int  # 4 or 8
    group: int

    @property
    def zero_unit(self) -> float:
        """The value of a stored zero's last bit. A zero is a byte, so at 4 bits it can lie between two codes."""
        return 2**self.bits / 256

    def padded(self, inputs: int) -> int:
        return inputs + -inputs % self.group

    def bytes_of(self, outputs: int, inputs: int) -> int:
        groups = outputs * self.padded(inputs) // self.group
        return groups * (self.group * self.bits // 8 + _BYTES_A_GROUP)


class Scaling(NamedTuple):
    """What turns codes, [outputs, groups * group], into weights. Experts' tensors have a first dimension more."""

    format: WeightFormat
    scales: Tensor  # float16 [outputs, groups]
    zeros: Tensor  # uint8 [outputs, groups], in the format's `zero_unit`
    order: Tensor | None  # int32 [groups * group]: the input of each column, or -1; None if padding is all at the end
    inputs: int  # the matrix's inputs, without padding
    dtype: torch.dtype  # the dtype of the dequantised weights

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Scaling":
        """A copy with `change` applied to the scales and to the zeros."""
        return self._replace(scales=change(self.scales), zeros=change(self.zeros))


class Quantised(NamedTuple):
    """A quantised matrix, before a back end packs it."""

    codes: Tensor  # uint8, one for each weight
    scaling: Scaling

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Quantised":
        """A copy with `change`, such as a choice of rows, applied to every tensor that has a row for each output."""
        return Quantised(change(self.codes), self.scaling.mapped(change))

    def dequantised(self) -> Tensor:
        """The weights as float32 [outputs, inputs]."""
        (format, scales, zeros, order, inputs, _), codes = self.scaling, self.codes
        steps = codes.unflatten(-1, (-1, format.group)) - zeros[..., None] * format.zero_unit
        columns = (steps * scales[..., None]).flatten(-2)
        if order is None:
            return columns[..., :inputs]
        places = order.long().remainder(inputs + 1)  # The padding goes to one more column.
        weights = columns.new_zeros(*columns.shape[:-1], inputs + 1)
        return weights.scatter_(-1, places.unsqueeze(-2).expand_as(columns), columns)[..., :inputs]


def concatenate(parts: Sequence[Quantised]) -> Quantised:
    """Joins matrices of one format and one order of inputs along their outputs."""
    scales = torch.cat([part.scaling.scales for part in parts], dim=-2)
    zeros = torch.cat([part.scaling.zeros for part in parts], dim=-2)
    codes = torch.cat([part.codes for part in parts], dim=-2)
    return Quantised(codes, parts[0].scaling._replace(scales=scales, zeros=zeros))


def stack(experts: Sequence[Quantised]) -> Quantised:
    """Stacks experts of one format. Each keeps its own order of inputs, and is padded to the widest."""

    def stacked(tensors: list[Tensor], padding: int = 0) -> Tensor:
        width = max(tensor.shape[-1] for tensor in tensors)
        return torch.stack([F.pad(tensor, (0, width - tensor.shape[-1]), value=padding) for tensor in tensors])

    def order_of(expert: Quantised) -> Tensor:
        columns = torch.arange(expert.codes.shape[-1], dtype=torch.int32, device=expert.codes.device)
        return columns.where(columns < first.inputs, -1) if expert.scaling.order is None else expert.scaling.order

    first = experts[0].scaling
    scalings = [expert.scaling for expert in experts]
    is_ordered = any(scaling.order is not None for scaling in scalings)
    scaling = first._replace(
        scales=stacked([scaling.scales for scaling in scalings]),
        zeros=stacked([scaling.zeros for scaling in scalings]),
        order=stacked(list(map(order_of, experts)), padding=-1) if is_ordered else None,
    )
    return Quantised(stacked([expert.codes for expert in experts]), scaling)


def pack_codes(codes: Tensor, format: WeightFormat) -> Tensor:
    """Packs 4-bit codes two to a byte: the first half of a group in the low nibbles, and the second in the high."""
    if format.bits == 8:
        return codes.contiguous()
    low, high = codes.unflatten(-1, (-1, 2, format.group // 2)).unbind(-2)
    return (low | high << 4).flatten(-2).contiguous()


def unpack_codes(packed: Tensor, format: WeightFormat) -> Tensor:
    if format.bits == 8:
        return packed
    groups = packed.unflatten(-1, (-1, format.group // 2))
    return torch.cat([groups & 15, groups >> 4], dim=-1).flatten(-2)


def int8_head_width(head_dim: int) -> int:
    """The bytes of a cached head: its codes, then their scales."""
    return head_dim + 4 * -(-head_dim // KV_GROUP)


def head_dim_of(kv: Tensor) -> int:
    width = kv.shape[-1]
    return width - 4 * -(-width // (KV_GROUP + 4)) if kv.dtype == torch.int8 else width
