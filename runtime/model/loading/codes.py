"""Reads one matrix of a quantised checkpoint. Each way to lay codes out on disk is a method of `_Reader`."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.kernels.quantised import (
    FP8,
    GROUP_SIZES,
    NVFP4,
    WHOLE_ROW,
    Quantised,
    Scaling,
    WeightFormat,
    fp4_scales,
    fp4_scaling,
    fp4_values,
    has_fp8_nan,
)
from runtime.model.loading.checkpoint import Checkpoint
from runtime.model.loading.schemes import Scheme

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # the place in an int32 of each of eight consecutive outputs
_ONE_IN_EACH_CODE = {4: 0x11111111, 8: 0x01010101}
_OTHER_FP8 = (torch.float8_e4m3fnuz, torch.float8_e5m2)


class StoredMatrix(NamedTuple):
    """A matrix as a checkpoint holds it: weight = scale * (code - zero). Stacked experts add a first dimension."""

    codes: Tensor  # uint8 or FP8 [outputs, inputs]
    bits: int
    scales: Tensor  # [outputs, groups]
    zeros: Tensor  # uint8 [outputs, groups]
    groups: Tensor  # int64 [inputs]: each input's group
    fp4: WeightFormat | None = None  # With 4-bit floats, scales are bytes and weight = factor * scale * code.
    factors: Tensor | None = None  # float32 [outputs, 1]

    def keeps_its_codes(self, usual: WeightFormat) -> bool:
        """Whether a model of the `usual` format can multiply by these very codes. If not, they are quantised again."""
        if self.codes.dtype == FP8:
            return usual.is_float
        return self.codes.dtype == torch.uint8 and (self.codes.ndim == 2 or self.fp4 is not None)

    def dequantised(self) -> Tensor:
        if self.fp4 and self.factors is not None:
            scales = fp4_scales(self.scales, self.fp4) * self.factors
            return fp4_values(self.codes).mul_(scales[..., self.groups])
        return self.codes.float().sub_(self.zeros[..., self.groups]).mul_(self.scales[..., self.groups])

    def _format(self, counts: Tensor) -> WeightFormat:
        """The format for stored groups that have these numbers of inputs."""
        is_float = self.codes.dtype == FP8
        if is_float and self.scales.shape[-1] == 1:
            return WeightFormat(self.bits, WHOLE_ROW, is_float)
        whole = counts[:-1] if is_float else counts  # FP8 tensor cores need groups of 128, so a last one is padded.
        size = next((size for size in GROUP_SIZES if not (whole % size).any()), GROUP_SIZES[-1])
        return WeightFormat(self.bits, size, is_float)

    def regrouped(self, rows: slice, columns: slice, dtype: torch.dtype) -> Quantised:
        """A slice of the matrix, with each group's inputs side by side, in groups of a size that the kernels take."""
        groups = self.groups[columns]
        present, counts = groups.unique(return_counts=True)
        format = self.fp4 or self._format(counts)
        size = format.group_size(len(groups))
        subgroups = -(-counts // size)  # Each stored group becomes this many new ones, of which the last may be padded.
        padding = subgroups * size - counts
        padding_before = (padding.cumsum(0) - padding).repeat_interleave(counts)
        inputs = torch.arange(len(groups), device=groups.device)
        # `order` gives the stored input in each new column, or -1 for padding.
        order = groups.new_full((format.padded(int(subgroups.sum()) * size),), -1)
        order[inputs + padding_before] = groups.argsort(stable=True)

        is_in_order = torch.equal(order[: len(inputs)], inputs)
        codes = self.codes.view(torch.uint8)[..., rows, columns]
        codes = F.pad(codes, (0, len(order) - len(inputs))) if is_in_order else codes[..., order]
        sources = present.repeat_interleave(subgroups)  # the stored group of each new one
        scales = self.scales[..., rows, sources]
        zeros = factors = None
        if self.factors is not None:
            scales = F.pad(scales, (0, len(order) // size - len(sources)))
            factors = self.factors[..., rows, :]
        elif format.is_float:
            scales = scales.masked_fill(has_fp8_nan(codes), torch.nan)
        else:
            scales = scales.half()
            zeros = self.zeros[rows, sources] * round(1 / format.zero_unit)
        scaling = Scaling(format, scales, zeros, None if is_in_order else order.int(), len(inputs), dtype, factors)
        return Quantised(codes, scaling)


def _unpacked(words: Tensor, bits: int, count: int) -> Tensor:
    """Unpacks [..., words] to uint8 [..., count]. A word's first code is in its lowest bits."""
    codes = words.flatten().view(torch.uint8)
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=1)
    return codes.view(*words.shape[:-1], -1)[..., :count]


def _unsigned(codes: Tensor) -> Tensor:
    """Adds 128 to int8 codes, which makes them uint8."""
    return codes.view(torch.uint8) ^ 128


class _Reader:
    def __init__(
        self, checkpoint: Checkpoint, scheme: Scheme, module: str, shape: tuple[int, ...], device: torch.device
    ) -> None:
        self._checkpoint = checkpoint
        self._scheme = scheme
        self._module = module
        self._device = device
        *self._experts, self._outputs, self._inputs = shape

    def has(self, part: str) -> bool:
        return f"{self._module}.{part}" in self._checkpoint

    def _read(self, part: str, *dtypes: torch.dtype) -> Tensor:
        """Reads one of the module's tensors. It must have one of the `dtypes`, or be floats if none is given."""
        tensor = self._checkpoint.whole(f"{self._module}.{part}")
        if not (tensor.dtype in dtypes if dtypes else tensor.is_floating_point()):
            raise ValueError(f"its {part} is {tensor.dtype}")
        return tensor.to(self._device, copy=True)

    def _bits(self, words: int, codes: int) -> int:
        for bits in (4, 8):
            if -(-codes * bits // 32) == words:
                return bits
        raise ValueError(f"{words} words do not hold {codes} codes of 4 or 8 bits")

    def _scale_indices(self, size: int, scales: int) -> Tensor:
        """The index of the scale that each of `size` inputs, or outputs, takes, when there are `scales` of them."""
        for span in (size, 1, *self._scheme.spans):
            if -(-size // span) == scales:
                return torch.arange(size, device=self._device) // span
        raise ValueError(f"{scales} scales do not cover {size} weights in groups of {self._scheme.spans}")

    def _groups(self, part: str, scales: Tensor) -> Tensor:
        """Each input's group. With activation order, the tensor `part` lists them."""
        if not self.has(part):
            return self._scale_indices(self._inputs, scales.shape[-1])
        groups = self._read(part, torch.int32, torch.int64).long()
        if groups.shape != (self._inputs,) or groups.min() < 0 or groups.max() >= scales.shape[-1]:
            raise ValueError(f"its {part} does not give each input one of {scales.shape[-1]} groups")
        return groups

    def _for_each_output(self, values: Tensor) -> Tensor:
        """Expands scales or zeros to [outputs, groups]. They may be stored by tensor, output, group or block."""
        if values.ndim < len(self._experts) + 2:
            values = values.reshape(*self._experts, -1, 1)
        return values[..., self._scale_indices(self._outputs, values.shape[-2]), :]

    def gptq(self) -> StoredMatrix:
        words = self._read("qweight", torch.int32).T
        zero_words = self._read("qzeros", torch.int32)
        bits = self._bits(words.shape[1], self._inputs)
        scales = self._read("scales").T
        # GPTQ subtracts the ones from a whole word, where a zero of 0 borrows from its neighbour.
        # So they are added back before the word is unpacked.
        if self._scheme.zeros_less_one:
            zero_words += _ONE_IN_EACH_CODE[bits]
        codes = _unpacked(words, bits, self._inputs)
        zeros = _unpacked(zero_words, bits, self._outputs).T
        return StoredMatrix(codes, bits, scales, zeros, self._groups("g_idx", scales))

    def awq(self) -> StoredMatrix:
        def by_output(part: str) -> Tensor:
            words = self._read(part, torch.int32)
            codes = _unpacked(words, 4, 8 * words.shape[1]).unflatten(1, (-1, 8))
            return codes.permute(1, 2, 0)[:, _AWQ_PLACES].flatten(0, 1)

        scales = self._read("scales").T
        groups = self._scale_indices(self._inputs, scales.shape[1])
        return StoredMatrix(by_output("qweight"), 4, scales, by_output("qzeros"), groups)

    def packed(self) -> StoredMatrix:
        """Reads compressed-tensors' int32 words. It adds half the range to signed codes and zeros as it packs them."""
        words = self._read("weight_packed", torch.int32)
        scales = self._for_each_output(self._read("weight_scale"))
        bits = self._bits(words.shape[-1], self._inputs)
        zeros = torch.full_like(scales, 2 ** (bits - 1), dtype=torch.uint8)
        if self.has("weight_zero_point"):
            stored = self._read("weight_zero_point", torch.int32, torch.int8)
            if stored.dtype == torch.int32:
                zeros = _unpacked(stored.mT, bits, self._outputs).mT
            else:
                zeros += self._for_each_output(stored).view(torch.uint8)
        codes = _unpacked(words, bits, self._inputs)
        return StoredMatrix(codes, bits, scales, zeros, self._groups("weight_g_idx", scales))

    def fp4(self, format: WeightFormat) -> StoredMatrix:
        """Reads ModelOpt's, compressed-tensors' and gpt-oss's 4-bit floats. The first code is in a byte's low bits."""
        part = next(filter(self.has, ("weight_blocks", "weight_packed")), "weight")
        words = self._read(part, torch.uint8).flatten(len(self._experts) + 1)
        scales = self._read("weight_scale", FP8 if format == NVFP4 else torch.uint8).view(torch.uint8)
        if 2 * words.shape[-1] != self._inputs or scales.shape[-1] != -(-self._inputs // format.group):
            raise ValueError(f"it has {words.shape[-1]} bytes and {scales.shape[-1]} scales for each output")
        if format == NVFP4 and (scales >= 128).any():
            raise ValueError("it has a negative scale")
        factors = torch.ones(*self._experts, 1, device=self._device)
        if self.has("weight_scale_2"):
            factors = self._read("weight_scale_2").float()
        elif self.has("weight_global_scale"):
            factors = 1 / self._read("weight_global_scale").float()
        scales, factors = fp4_scaling(scales, self._for_each_output(factors), format)
        groups = torch.arange(self._inputs, device=self._device) // format.group
        no_zeros = scales.new_zeros(()).expand_as(scales)
        return StoredMatrix(_unpacked(words, 4, self._inputs), 4, scales, no_zeros, groups, format, factors)

    def unpacked(self) -> StoredMatrix:
        """Reads int8 or FP8 codes. Despite its name, `weight_scale_inv` multiplies them as `weight_scale` does."""
        codes = self._read("weight", torch.int8, FP8, *_OTHER_FP8)
        scales = self._read("weight_scale_inv" if self.has("weight_scale_inv") else "weight_scale")
        scales = self._for_each_output(scales.float())
        zeros = torch.zeros_like(scales, dtype=torch.int8)
        if codes.dtype == torch.int8:
            if self.has("weight_zero_point"):
                zeros = self._for_each_output(self._read("weight_zero_point", torch.int8))
            codes, zeros = _unsigned(codes), _unsigned(zeros)
        return StoredMatrix(codes, 8, scales, zeros.view(torch.uint8), self._groups("weight_g_idx", scales))


# A packed layout of integers is the tensor that marks it, the scheme that it needs if any, and its reader. The first
# that fits is used, and `_Reader.unpacked` if none does.
_LAYOUTS = (
    ("qweight", "awq", _Reader.awq),
    ("qweight", None, _Reader.gptq),
    ("weight_packed", None, _Reader.packed),
)


def read_stored(
    checkpoint: Checkpoint, scheme: Scheme | None, name: str, shape: tuple[int, ...], device: torch.device
) -> StoredMatrix:
    """Reads and checks a quantised matrix. `name` is the one that the matrix would have as floats."""
    if scheme is None:
        raise ValueError(f"{checkpoint.model} stores {name} quantised, but its config.json has no quantization_config")
    module = name.removesuffix(".weight")
    reader = _Reader(checkpoint, scheme, module, shape, device)
    fitting = (read for mark, needed, read in _LAYOUTS if reader.has(mark) and needed in (None, scheme.name))
    read = next(fitting, _Reader.unpacked)
    try:
        fp4 = checkpoint.fp4_format(name)
        stored = reader.fp4(fp4) if fp4 else read(reader)
        if stored.codes.shape != shape:
            raise ValueError(f"its codes have shape {list(stored.codes.shape)}")
        if not stored.scales.shape == stored.zeros.shape == (*shape[:-1], stored.scales.shape[-1]):
            raise ValueError(f"its scales have shape {list(stored.scales.shape)}, its zeros {list(stored.zeros.shape)}")
    except (ValueError, RuntimeError, IndexError) as error:
        raise ValueError(
            f"{module} of {checkpoint.model} is not a {scheme.name} matrix of shape {list(shape)}: {error}"
        ) from error
    return stored
