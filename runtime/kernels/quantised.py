"""The one form that quantised weights take in memory, whatever they came from, and that of 8-bit KV.

    weight = scale * (code - zero)

An output's consecutive inputs form a group, which shares a scale and a zero. Codes are unsigned integers, or FP8
floats (e4m3), which have no zeros. Scales that a checkpoint shares among outputs are repeated for each.

4-bit floats (e2m1) have no zeros either. Their scales are bytes, and each output has one float32 factor more:

    weight = factor * scale * code
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP_SIZES = (128, 64, 32)  # the sizes of group that the kernels take
WHOLE_ROW = 0  # the `group` of an FP8 format that has one scale for each output
FP8 = torch.float8_e4m3fn
LARGEST_FP8 = 448.0
KV_GROUP = 32  # elements of a head that share a float32 scale
FP4_BLOCK = 64  # the 4-bit floats that are packed together
FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
_E4M3_ONE, _E8M0_ONE, _E8M0_NAN = 56, 127, 255
_FP4_DEVIATION = 2.93  # the standard deviation of all the codes
_FP8_NAN = 127  # With either sign, this is the only code that is not finite.
_FP8_DEVIATION = 100.0  # the standard deviation of all the finite codes


class WeightFormat(NamedTuple):
    bits: int  # 4 or 8
    group: int
    is_float: bool = False  # The codes are the bits of floats: e4m3 at 8 bits, and e2m1 at 4.

    @property
    def is_fp8(self) -> bool:
        return self.is_float and self.bits == 8

    @property
    def is_fp4(self) -> bool:
        return self.is_float and self.bits == 4

    def __str__(self) -> str:
        return f"{'fp' if self.is_float else 'int'}{self.bits}/{self.group or 'row'}"

    @property
    def zero_unit(self) -> float:
        """The value of a stored zero's last bit. A zero is a byte, so at 4 bits it can lie between two codes."""
        return 2**self.bits / 256

    @property
    def alignment(self) -> int:
        """Rows of codes are padded to a multiple of this many."""
        return FP4_BLOCK if self.is_fp4 else self.group or GROUP_SIZES[0]

    def padded(self, inputs: int) -> int:
        return inputs + -inputs % self.alignment

    def group_size(self, inputs: int) -> int:
        """The codes that share a scale, in a row of that many inputs."""
        return self.group or max(self.padded(inputs), self.alignment)

    def groups(self, inputs: int) -> int:
        return self.padded(inputs) // self.group_size(inputs)

    def bytes_of(self, outputs: int, inputs: int) -> int:
        groups = self.groups(inputs)
        # FP4 has scales of a byte and a factor, FP8 has float32 scales, and integers have float16 scales and zeros.
        scaling_bytes = groups + 4 if self.is_fp4 else 4 * groups if self.is_float else 3 * groups
        return outputs * (self.padded(inputs) * self.bits // 8 + scaling_bytes)


NVFP4 = WeightFormat(4, 16, is_float=True)  # Its scales are e4m3, and not negative.
MXFP4 = WeightFormat(4, 32, is_float=True)  # Its scales are e8m0: the exponents of powers of two.


class Scaling(NamedTuple):
    """What turns codes, [outputs, groups * group], into weights. Experts' tensors have a first dimension more."""

    format: WeightFormat
    scales: Tensor  # float16 [outputs, groups]; float32 for FP8, and uint8 for FP4
    zeros: Tensor | None  # uint8 [outputs, groups], in the format's `zero_unit`; None if the codes are floats
    order: Tensor | None  # int32 [groups * group]: the input of each column, or -1; None if padding is all at the end
    inputs: int  # the matrix's inputs, without padding
    dtype: torch.dtype  # the dtype of the dequantised weights
    factors: Tensor | None = None  # float32 [outputs, 1], for FP4

    @property
    def by_output(self) -> list[Tensor]:
        """The scales, and any zeros or factors."""
        return [tensor for tensor in (self.scales, self.zeros, self.factors) if tensor is not None]

    def with_tensors(self, scales: Tensor, other: Tensor | None = None) -> "Scaling":
        """A copy with new tensors in the places of `by_output`."""
        zeros, factors = (other, None) if self.factors is None else (None, other)
        return self._replace(scales=scales, zeros=zeros, factors=factors)

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Scaling":
        """A copy with `change` applied to each tensor of `by_output`."""
        return self.with_tensors(*map(change, self.by_output))


def fp4_values(codes: Tensor) -> Tensor:
    return torch.tensor(FP4_VALUES, device=codes.device)[codes.int()]


def fp4_scales(scales: Tensor, format: WeightFormat) -> Tensor:
    """The float32 values of the scales' bytes."""
    return scales.view(FP8).float() if format == NVFP4 else (scales.int() << 23).view(torch.float32)


def fp4_scaling(scales: Tensor, factors: Tensor, format: WeightFormat) -> tuple[Tensor, Tensor]:
    """Stored scales and factors as the kernels take them, with the same products.

    A scale that is not finite moves to its factor. An output's largest e8m0 scale becomes 2^8, so that its codes times
    its scales fit float16 as NVFP4's do.
    """
    if format == NVFP4:
        return scales, factors.masked_fill(has_fp8_nan(scales), torch.nan)
    largest = scales.amax(-1, keepdim=True).int()
    shifts = largest - (_E8M0_ONE + 8)
    shifted = (scales - shifts).clamp(min=0).to(torch.uint8)
    return shifted, (factors * shifts.float().exp2()).masked_fill(largest == _E8M0_NAN, torch.nan)


class Quantised(NamedTuple):
    """A quantised matrix, before a back end packs it."""

    codes: Tensor  # uint8, one for each weight
    scaling: Scaling

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Quantised":
        """A copy with `change`, such as a choice of rows, applied to every tensor that has a row for each output."""
        return Quantised(change(self.codes), self.scaling.mapped(change))

    def dequantised(self) -> Tensor:
        """The weights as float32 [outputs, inputs]."""
        (format, scales, zeros, order, inputs, _, factors), codes = self.scaling, self.codes
        groups = codes.unflatten(-1, (scales.shape[-1], -1))
        if factors is not None:
            steps, scales = fp4_values(groups), fp4_scales(scales, format) * factors
        else:
            steps = groups.view(FP8).float() if zeros is None else groups - zeros[..., None] * format.zero_unit
        columns = (steps * scales[..., None]).flatten(-2)
        if order is None:
            return columns[..., :inputs]
        places = order.long().remainder(inputs + 1)  # The padding goes to one more column.
        weights = columns.new_zeros(*columns.shape[:-1], inputs + 1)
        return weights.scatter_(-1, places.unsqueeze(-2).expand_as(columns), columns)[..., :inputs]


def random_quantised(
    format: WeightFormat, shape: Sequence[int], dtype: torch.dtype, device: torch.device | str
) -> Quantised:
    """A random [outputs, inputs] or [experts, outputs, inputs] matrix, of standard deviation about inputs ** -0.5.

    Every finite code is as likely as any other, and every group has a scale of its own.
    """
    *rows, inputs = shape

    def random_bytes(low: int, high: int, columns: int) -> Tensor:
        return torch.randint(low, high, (*rows, columns), dtype=torch.uint8, device=device)

    if format.is_fp4:
        one, octave = _byte_of_one(format), 8 if format == NVFP4 else 1
        scales = random_bytes(one - octave, one + octave + 1, format.groups(inputs))
        factors = (torch.rand(*rows, 1, device=device) + 0.5) * inputs**-0.5 / _FP4_DEVIATION
        codes = random_bytes(0, 16, format.padded(inputs))
        return Quantised(codes, Scaling(format, scales, None, None, inputs, dtype, factors))
    scales = (torch.rand(*rows, format.groups(inputs), device=device) + 0.5) * inputs**-0.5
    if format.is_float:
        codes = random_bytes(0, 2 * _FP8_NAN, format.padded(inputs))
        codes += codes >= _FP8_NAN
        return Quantised(codes, Scaling(format, scales / _FP8_DEVIATION, None, None, inputs, dtype))
    codes = random_bytes(0, 2**format.bits, format.padded(inputs))
    zeros = random_bytes(112, 144, format.groups(inputs))  # These lie near the middle code.
    deviation = 2**format.bits / 12**0.5
    return Quantised(codes, Scaling(format, (scales / deviation).half(), zeros, None, inputs, dtype))


def has_fp8_nan(codes: Tensor) -> Tensor:
    """Whether each row of FP8 codes has one that is not finite. The tuned kernels would read it as 480."""
    return (codes & _FP8_NAN).amax(-1, keepdim=True) == _FP8_NAN


def rounded_to_fp8(weights: Tensor, format: WeightFormat) -> Quantised:
    """Rounds [outputs, inputs] weights to the nearest codes, with each group's largest at the largest code."""
    inputs = weights.shape[1]
    groups = F.pad(weights, (0, format.padded(inputs) - inputs)).unflatten(1, (-1, format.group_size(inputs)))
    scales = (groups.abs().amax(2).float() / LARGEST_FP8).clamp(min=torch.finfo(torch.float32).tiny)
    codes = (groups / scales[..., None]).to(FP8).view(torch.uint8).flatten(1)
    return Quantised(codes, Scaling(format, scales, None, None, inputs, weights.dtype))


def rounded_to_fp4(weights: Tensor, format: WeightFormat) -> Quantised:
    """Rounds [outputs, inputs] weights to the nearest codes. Only dummy weights need this, so every scale is 1."""
    outputs, inputs = weights.shape
    padded = F.pad(weights, (0, format.padded(inputs) - inputs)).float()
    largest = F.pad(padded.abs(), (0, 1), value=torch.finfo(torch.float32).tiny).amax(1, keepdim=True)
    factors = largest / max(FP4_VALUES)
    magnitudes = torch.tensor(FP4_VALUES[:8], device=weights.device)
    codes = (
        torch.bucketize(padded.abs() / factors, (magnitudes[1:] + magnitudes[:-1]) / 2).byte() + 8 * (padded < 0).byte()
    )
    scales = codes.new_full((outputs, format.groups(inputs)), _byte_of_one(format))
    return Quantised(codes, Scaling(format, scales, None, None, inputs, weights.dtype, factors))


def _byte_of_one(format: WeightFormat) -> int:
    return _E4M3_ONE if format == NVFP4 else _E8M0_ONE


def _joined(parts: Sequence[Quantised], join: Callable[[Sequence[Tensor]], Tensor]) -> Quantised:
    """The first part, with its codes and its scaling's tensors each replaced by the `join` of all the parts' own."""
    scaling = parts[0].scaling.with_tensors(*map(join, zip(*(part.scaling.by_output for part in parts), strict=True)))
    return Quantised(join([part.codes for part in parts]), scaling)


def concatenate(parts: Sequence[Quantised]) -> Quantised:
    """Joins matrices of one format and one order of inputs along their outputs."""
    return _joined(parts, lambda tensors: torch.cat(list(tensors), dim=-2))


def stack(experts: Sequence[Quantised]) -> Quantised:
    """Stacks experts of one format. Each keeps its own order of inputs, and is padded to the widest."""

    def stacked(tensors: Sequence[Tensor], padding: int = 0) -> Tensor:
        width = max(tensor.shape[-1] for tensor in tensors)
        return torch.stack([F.pad(tensor, (0, width - tensor.shape[-1]), value=padding) for tensor in tensors])

    def order_of(expert: Quantised) -> Tensor:
        columns = torch.arange(expert.codes.shape[-1], dtype=torch.int32, device=expert.codes.device)
        return columns.where(columns < scaling.inputs, -1) if expert.scaling.order is None else expert.scaling.order

    codes, scaling = _joined(experts, stacked)
    if any(expert.scaling.order is not None for expert in experts):
        scaling = scaling._replace(order=stacked(list(map(order_of, experts)), padding=-1))
    return Quantised(codes, scaling)


def pack_codes(codes: Tensor, format: WeightFormat) -> Tensor:
    """Packs 4-bit codes two to a byte. Of each `alignment` codes, the first half takes the low nibbles."""
    if format.bits == 8:
        return codes.contiguous()
    low, high = codes.unflatten(-1, (-1, 2, format.alignment // 2)).unbind(-2)
    return (low | high << 4).flatten(-2).contiguous()


def unpack_codes(packed: Tensor, format: WeightFormat) -> Tensor:
    if format.bits == 8:
        return packed
    groups = packed.unflatten(-1, (-1, format.alignment // 2))
    return torch.cat([groups & 15, groups >> 4], dim=-1).flatten(-2)


def int8_head_width(head_dim: int) -> int:
    """The bytes of a cached head: its codes, then their scales."""
    return head_dim + 4 * -(-head_dim // KV_GROUP)


def head_dim_of(kv: Tensor) -> int:
    width = kv.shape[-1]
    return width - 4 * -(-width // (KV_GROUP + 4)) if kv.dtype == torch.int8 else width
