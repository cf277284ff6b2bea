"""Matmuls of many rows on FP8 tensor cores: the activations are rounded to e4m3, and torch multiplies the codes.

The activations get scales as the weights have them: one for each row, or one for each group of 128 inputs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.torch_version import TorchVersion

from runtime.kernels.interface import Matrix
from runtime.kernels.quantised import FP8, LARGEST_FP8, WHOLE_ROW, WeightFormat
from runtime.kernels.triton.codes import FP8_UNIT
from runtime.kernels.triton.gpu import Gpu, await_inputs

_ALIGNMENT = 16  # torch needs a multiple of this many outputs. cuBLAS needs aligned scales, so rows are padded to it.
_CUBLAS_GROUP = 128
_VALUES_AT_ONCE = 2048
_LARGEST = tl.constexpr(LARGEST_FP8)
_LEAST_MAGNITUDE = tl.constexpr(27 << 23)  # the bits of 2^-100, which gives a group of zeros a scale


def can_multiply(format: WeightFormat, outputs: int, dtype: torch.dtype, capability: tuple[int, int]) -> bool:
    """Whether `scaled_matmul` takes such a matrix. Any number of inputs will do, since rows of codes are padded."""
    if not format.is_fp8 or dtype == torch.float32 or outputs % _ALIGNMENT:
        return False
    if format.group == WHOLE_ROW:
        return capability >= (8, 9)
    # cuBLAS takes scales by group only on Hopper, and only from CUDA 12.9 on.
    is_old_cuda = torch.version.cuda is not None and TorchVersion(torch.version.cuda) < "12.9"
    return format.group == _CUBLAS_GROUP and capability[0] == 9 and not is_old_cuda


@triton.jit
def _magnitude_bits(values: tl.tensor) -> tl.tensor:
    """The bits of float32 values without their signs. They order as the magnitudes do, with NaN above infinity."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _nearest_codes(values: tl.tensor) -> tl.tensor:
    """The nearest e4m3 codes, with ties to even. Triton's own conversion is wrong in its interpreter."""
    bits = _magnitude_bits(values * FP8_UNIT)
    rounded = (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20
    return (rounded & 127 | tl.where(values < 0, 128, 0)).to(tl.uint8)


@triton.jit(do_not_specialize=["row_count", "padded_row_count"])
def _round_to_fp8(
    codes: tl.tensor,  # [padded rows, GROUPS * GROUP]
    scales: tl.tensor,  # [GROUPS, padded rows]
    x: tl.tensor,  # [rows, INPUTS]
    row_count: tl.tensor,
    padded_row_count: tl.tensor,
    INPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one group of ROWS rows. A value that is not finite makes its group's scale so too."""
    await_inputs(PDL)
    group = tl.program_id(0) % GROUPS
    rows = (tl.program_id(0) // GROUPS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    first_inputs = group * GROUP + tl.arange(0, STEP)[None, :]
    magnitudes = tl.full([ROWS, STEP], _LEAST_MAGNITUDE, tl.int32)
    for start in range(0, GROUP, STEP):
        inputs = first_inputs + start
        values = tl.load(x + rows * INPUTS + inputs, mask=(rows < row_count) & (inputs < INPUTS), other=0.0)
        magnitudes = tl.maximum(magnitudes, _magnitude_bits(values.to(tl.float32)))
    scale = tl.max(magnitudes, 1, keep_dims=True).to(tl.float32, bitcast=True) / _LARGEST
    tl.store(scales + group * padded_row_count + rows, scale)
    for start in range(0, GROUP, STEP):
        inputs = first_inputs + start
        values = tl.load(x + rows * INPUTS + inputs, mask=(rows < row_count) & (inputs < INPUTS), other=0.0)
        nearest = _nearest_codes(values.to(tl.float32) * (1 / scale))
        tl.store(codes + rows * (GROUPS * GROUP) + inputs, nearest, mask=inputs < GROUPS * GROUP)


def rounded_activations(x: Tensor, format: WeightFormat, gpu: Gpu) -> tuple[Tensor, Tensor]:
    """FP8 codes, padded with rows and columns of zeros, and their column-major scales, [padded rows, groups]."""
    rows, inputs = x.shape
    padded_rows = rows + -rows % _ALIGNMENT
    groups = format.groups(inputs)
    codes = x.new_empty(padded_rows, format.padded(inputs), dtype=torch.uint8)
    scales = x.new_empty(groups, padded_rows, dtype=torch.float32)
    step = format.group or _VALUES_AT_ONCE
    own_rows = min(_VALUES_AT_ONCE // step, _ALIGNMENT)
    _round_to_fp8[(padded_rows // own_rows * groups,)](
        *(codes, scales, x, rows, padded_rows),
        INPUTS=inputs,
        GROUPS=groups,
        GROUP=format.group_size(inputs),
        ROWS=own_rows,
        STEP=step,
        **gpu.pdl_arguments,
    )
    # torch also checks the stride of a single column, which a transpose would not make 1.
    return codes.view(FP8), scales.T if groups > 1 else scales.view(-1, 1)


def scaled_matmul(x: Tensor, matrix: Matrix, gpu: Gpu) -> Tensor:
    """x W^T, without the matrix's bias or scale, for rows that are in the order of the matrix's columns."""
    assert matrix.scaling
    weight_scales = matrix.scaling.scales.T.contiguous()  # With one scale for each output, this copies nothing.
    codes, scales = rounded_activations(x, matrix.scaling.format, gpu)
    return torch._scaled_mm(codes, matrix.weights.view(FP8).T, scales, weight_scales, out_dtype=x.dtype)[: len(x)]
