"""How matmuls read quantised weights: codes are unpacked in registers, or a whole matrix into floats for cuBLAS.

A plane is the codes at one place in a group's bytes. At 4 bits there are two, each of consecutive inputs.
A kernel knows FP4 codes by their factors, and FP8 codes by their having neither zeros nor factors. FP4 is packed in
blocks of several groups, and its planes are those of a block.
"""

from dataclasses import replace
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.interface import Matrix
from runtime.kernels.quantised import FP4_BLOCK, NVFP4
from runtime.kernels.triton.gpu import IS_INTERPRETED, Gpu, await_inputs

RESTORE = tl.constexpr(2.0**69)  # the part of 2^149 that `times_codes` leaves out, to stay within float32
FP8_UNIT = tl.constexpr(2.0**-120)  # what FP8's 1 is worth when its exponent and mantissa are read as a float32's
FP4_UNIT = tl.constexpr(2.0**-126)  # the same for FP4's 1
FP4_INPUTS = tl.constexpr(FP4_BLOCK)
_NVFP4_GROUP = tl.constexpr(NVFP4.group)
_BLOCK_COLUMNS = tl.constexpr(512)  # the columns that one program reorders
_WEIGHTS_A_PROGRAM = 4096  # the weights that one program dequantises


def arguments_of(matrix: Matrix) -> dict[str, Any]:
    """The arguments that tell a kernel how the matrix is quantised. Floats have no scales."""
    if (scaling := matrix.scaling) is None:
        return {"scales": None, "zeros": None, "factors": None, "BITS": 0, "GROUP": 0}
    return {
        "scales": scaling.scales,
        "zeros": scaling.zeros,
        "factors": scaling.factors,
        "BITS": scaling.format.bits,
        "GROUP": scaling.format.group_size(scaling.inputs),
    }


@triton.jit
def times_codes(packed: tl.tensor, factors: tl.tensor, PLACE: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Computes factors * (the codes at bit PLACE) / RESTORE, in float32.

    Converting an integer would be the slowest instruction of all. But its bits, as they lie, are the subnormal float
    code * 2^(PLACE - 149), which a GPU multiplies exactly and at full speed.
    """
    subnormals = (packed & ((1 << BITS) - 1 << PLACE)).to(tl.float32, bitcast=True)
    return subnormals * (factors * (2.0 ** (149 - PLACE) / RESTORE))


@triton.jit
def fp8_in_units(words: tl.tensor, BYTE: tl.constexpr) -> tl.tensor:
    """The FP8 code in that byte of each int32, times FP8_UNIT, in float32. Subnormal codes become subnormal floats.

    The shift to the right keeps the sign in the top bit, and the mask clears its copies.
    """
    SIGN_AND_MAGNITUDE: tl.constexpr = -(1 << 31) | 127 << 20
    return (words << 24 - 8 * BYTE >> 4 & SIGN_AND_MAGNITUDE).to(tl.float32, bitcast=True)


@triton.jit
def fp4_in_units(words: tl.tensor, NIBBLE: tl.constexpr) -> tl.tensor:
    """The FP4 code in that nibble of each int32, times FP4_UNIT, in float32: as `fp8_in_units` does it."""
    SIGN_AND_MAGNITUDE: tl.constexpr = -(1 << 31) | 7 << 22
    return (words << 28 - 4 * NIBBLE >> 6 & SIGN_AND_MAGNITUDE).to(tl.float32, bitcast=True)


@triton.jit
def fp4_scale_at(scales: tl.tensor, mask: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """Loads FP4's scales, e4m3 or e8m0, as float32."""
    bits = tl.load(scales, mask=mask, other=0).to(tl.int32)
    return (
        fp8_in_units(bits, 0) * (1 / FP8_UNIT) if GROUP == _NVFP4_GROUP else (bits << 23).to(tl.float32, bitcast=True)
    )


@triton.jit
def fp4_plane(
    packed: tl.tensor, scales: tl.tensor, mask: tl.tensor, PLANE: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    """Computes code * scale for one plane of some blocks, [blocks, FP4_INPUTS / 2]. It is exact in 16 bits too.

    `scales` has the address of each block's first scale, [blocks, 1].
    """
    at = scales + PLANE * FP4_INPUTS // 2 // GROUP
    scale = fp4_scale_at(at, mask, GROUP)
    if GROUP == _NVFP4_GROUP:
        scale = tl.where(tl.arange(0, FP4_INPUTS // 2)[None, :] < GROUP, scale, fp4_scale_at(at + 1, mask, GROUP))
    return fp4_in_units(packed.to(tl.int32), PLANE) * (1 / FP4_UNIT) * scale


@triton.jit
def fp8_values(packed: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The exact values of FP8 codes. No instruction converts them on Ampere, or to bfloat16 on Hopper.

    `prmt` extends two codes to 16 bits each with their signs, and they then move into place as in `fp8_in_units`.
    The product makes up for the wider exponent's bias.
    """
    if IS_INTERPRETED or DTYPE.is_fp32():
        values = (fp8_in_units(packed.to(tl.int32), 0) * (1 / FP8_UNIT)).to(DTYPE)
    else:
        PAIR: tl.constexpr = "bf16x2" if DTYPE.is_bf16() else "f16x2"
        SHIFT: tl.constexpr = 4 if DTYPE.is_bf16() else 7
        FACTOR: tl.constexpr = 0x7B80 if DTYPE.is_bf16() else 0x5C00  # 2^120 or 2^8
        values = tl.inline_asm_elementwise(
            f"""{{
            .reg .b32 first, second, factors, negative_zeros;
            mov.b32 factors, {FACTOR * 0x10001};
            mov.b32 negative_zeros, 0x80008000;
            prmt.b32 first, $2, 0, 0x9180;
            prmt.b32 second, $2, 0, 0xb3a2;
            shl.b32 first, first, {SHIFT};
            shl.b32 second, second, {SHIFT};
            and.b32 first, first, {(0x8000 | 127 << SHIFT) * 0x10001};
            and.b32 second, second, {(0x8000 | 127 << SHIFT) * 0x10001};
            fma.rn.{PAIR} $0, first, factors, negative_zeros;
            fma.rn.{PAIR} $1, second, factors, negative_zeros;
            }}""",
            "=r,=r,r",
            [packed],
            dtype=DTYPE.value,
            is_pure=True,
            pack=4,
        )
    return values


@triton.jit
def scaling_at(scales: tl.tensor, zeros: tl.tensor, mask: tl.tensor, BITS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Loads scales and zeros as float32. The zeros are in units of one code."""
    scale = tl.load(scales, mask=mask, other=0.0)
    zero = tl.load(zeros, mask=mask, other=0)
    return scale.to(tl.float32), zero.to(tl.float32) * ((1 << BITS) / 256)


@triton.jit
def _offset_nibbles(packed: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The low and the high half of each byte as 16-bit floats: plus 128 in bfloat16, and plus 1024 in float16.

    At that size a float's last bit is worth 1, so a nibble becomes one when the right high byte is put beside it.
    `prmt` does that for two at once. Its selector, read from the right, takes a nibble's byte and then the high byte.
    """
    HIGH_BYTE: tl.constexpr = 0x43 if DTYPE.is_bf16() else 0x64
    return tl.inline_asm_elementwise(
        f"""{{
        .reg .b32 low, high;
        and.b32 low, $4, 0x0f0f0f0f;
        shr.u32 high, $4, 4;
        and.b32 high, high, 0x0f0f0f0f;
        prmt.b32 $0, low, {HIGH_BYTE}, 0x4140;
        prmt.b32 $1, low, {HIGH_BYTE}, 0x4342;
        prmt.b32 $2, high, {HIGH_BYTE}, 0x4140;
        prmt.b32 $3, high, {HIGH_BYTE}, 0x4342;
        }}""",
        "=r,=r,=r,=r,r",
        [packed],
        dtype=(DTYPE.value, DTYPE.value),
        is_pure=True,
        pack=4,
    )


@triton.jit
def minus_zero(
    packed: tl.tensor, zero: tl.tensor, BITS: tl.constexpr, DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Computes code - zero for the low and the high half of each byte. At 8 bits, both results are the whole byte's.

    The difference has at most 8 significant bits, so it is exact in bfloat16 too, and so is each step on the way.
    """
    if IS_INTERPRETED or DTYPE.is_fp32():
        OFFSET: tl.constexpr = 0
        low, high = (packed & 15).to(DTYPE), (packed >> 4).to(DTYPE)
    else:
        OFFSET: tl.constexpr = 128 if DTYPE.is_bf16() else 1024  # type: ignore[no-redef]
        low, high = _offset_nibbles(packed, DTYPE)
    if BITS == 8:
        # 16 high + low carries 17 offsets. They are taken off first, so that no sum needs more than 8 bits.
        low = high * 16 - 17 * OFFSET + low - zero.to(DTYPE)
        high = low
    else:
        low = low - OFFSET - zero.to(DTYPE)
        high = high - OFFSET - zero.to(DTYPE)
    return low, high


@triton.jit
def _dequantise(
    out: tl.tensor,  # [all rows' runs, RUN]
    weights: tl.tensor,
    run_count: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    factors: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,  # the format's alignment: a group, a part of a row that has one scale, or a block of FP4
    RUNS_A_ROW: tl.constexpr,
    BLOCK_RUNS: tl.constexpr,
) -> None:
    RUN_BYTES: tl.constexpr = RUN * BITS // 8
    runs = tl.program_id(0).to(tl.int64) * BLOCK_RUNS + tl.arange(0, BLOCK_RUNS)[:, None]
    inside = runs < run_count
    # A thread takes 8 bytes, so that each of its stores is 16 bytes and a warp's are contiguous.
    places = tl.max_contiguous(tl.arange(0, RUN_BYTES), 8)[None, :]
    packed = tl.load(weights + runs * RUN_BYTES + places, mask=inside, other=0).to(tl.int32)
    at = out + runs * RUN + places
    if factors is not None:  # The codes are FP4.
        factor = tl.load(factors + runs // RUNS_A_ROW, mask=inside, other=0.0)
        for plane in tl.static_range(2):
            values = fp4_plane(packed, scales + runs * (RUN // GROUP), inside, plane, GROUP) * factor
            tl.store(at + plane * RUN_BYTES, values, mask=inside)
    elif zeros is None:  # The codes are FP8.
        scale = tl.load(scales + runs // (GROUP // RUN), mask=inside, other=0.0)
        tl.store(at, fp8_values(packed, tl.float32) * scale, mask=inside)
    else:
        scale, zero = scaling_at(scales + runs, zeros + runs, inside, BITS)
        for plane in tl.static_range(8 // BITS):
            values = times_codes(packed, scale, BITS * plane, BITS) * RESTORE - zero * scale
            tl.store(at + plane * RUN_BYTES, values, mask=inside)


def dequantised(matrix: Matrix, inputs: int) -> Matrix:
    """The same matrix in floats, for activations of `inputs` columns that are in the order of its own."""
    assert matrix.scaling
    format, scales = matrix.scaling.format, matrix.scaling.scales
    floats = scales.new_empty(len(scales), format.padded(inputs), dtype=matrix.scaling.dtype)
    runs = floats.numel() // format.alignment
    block_runs = _WEIGHTS_A_PROGRAM // format.alignment
    sizes = {"RUN": format.alignment, "RUNS_A_ROW": runs // len(floats), "BLOCK_RUNS": block_runs}
    _dequantise[(triton.cdiv(runs, block_runs),)](floats, matrix.weights, runs, **arguments_of(matrix), **sizes)
    return replace(matrix, weights=floats[:, :inputs], scaling=None)


@triton.jit
def _reorder(
    out: tl.tensor,  # [rows, COLUMNS]
    x: tl.tensor,  # [rows / COPIES, INPUTS]
    orders: tl.tensor,  # [experts, COLUMNS]
    experts: tl.tensor,  # [rows]; None if there is one order
    COPIES: tl.constexpr,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _BLOCK_COLUMNS + tl.arange(0, _BLOCK_COLUMNS)
    if experts is not None:
        orders += tl.load(experts + row) * COLUMNS
    inputs = tl.load(orders + columns, mask=columns < COLUMNS, other=-1)
    values = tl.load(x + row // COPIES * INPUTS + inputs, mask=inputs >= 0, other=0.0)
    tl.store(out + row * COLUMNS + columns, values, mask=columns < COLUMNS)


def in_order_of(matrix: Matrix, x: Tensor, gpu: Gpu, experts: Tensor | None = None) -> Tensor:
    """Activations in the order of the matrix's columns. Experts each have their own, so each choice gets a row."""
    if matrix.scaling is None or (order := matrix.scaling.order) is None:
        return x
    rows = len(x if experts is None else experts)
    columns = order.shape[-1]
    out = x.new_empty(rows, columns)
    grid = (rows, triton.cdiv(columns, _BLOCK_COLUMNS.value))
    _reorder[grid](out, x, order, experts, rows // len(x), x.shape[1], columns, **gpu.pdl_arguments)
    return out
