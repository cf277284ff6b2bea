"""Reads and writes heads of the KV cache, whether it holds floats or int8 codes with their scales."""

import triton
import triton.language as tl

from runtime.kernels.quantised import KV_GROUP

_GROUP = tl.constexpr(KV_GROUP)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # A float32 this large has no fraction, so adding it rounds.


@triton.jit
def rounded(values: tl.tensor) -> tl.tensor:
    """Rounds float32 values below 2^22 to the nearest integer, and from a tie to the even one."""
    return values + _ROUNDER - _ROUNDER


@triton.jit
def _scales_of(heads: tl.tensor, HEAD_DIM: tl.constexpr, GROUPS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of the heads' scales, [heads, GROUPS], and which of those exist."""
    groups = tl.arange(0, GROUPS)[None, :]
    return (heads + HEAD_DIM).to(tl.pointer_type(tl.float32)) + groups, groups * _GROUP < HEAD_DIM


@triton.jit
def load_heads(heads: tl.tensor, live: tl.tensor, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr) -> tl.tensor:
    """Loads [heads, PADDED_DIM] from the heads' addresses, [heads, 1], and dequantises them if they are int8."""
    dims = tl.arange(0, PADDED_DIM)[None, :]
    values = tl.load(heads + dims, mask=live & (dims < HEAD_DIM), other=0.0)
    if values.dtype == tl.int8:
        GROUPS: tl.constexpr = (PADDED_DIM + _GROUP - 1) // _GROUP
        at, exists = _scales_of(heads, HEAD_DIM, GROUPS)
        scales = tl.load(at, mask=live & exists, other=0.0)
        grouped = values.reshape(heads.shape[0], GROUPS, PADDED_DIM // GROUPS).to(tl.float32)
        values = (grouped * scales[:, :, None]).reshape(heads.shape[0], PADDED_DIM)
    return values


@triton.jit
def store_heads(heads: tl.tensor, values: tl.tensor, live: tl.tensor, HEAD_DIM: tl.constexpr) -> None:
    """Stores float32 `values`, [heads, padded] and 0 beyond HEAD_DIM, and quantises them if the cache is int8."""
    PADDED_DIM: tl.constexpr = values.shape[1]
    if heads.dtype.element_ty == tl.int8:
        GROUPS: tl.constexpr = (PADDED_DIM + _GROUP - 1) // _GROUP
        grouped = values.reshape(heads.shape[0], GROUPS, PADDED_DIM // GROUPS)
        largest = tl.max(tl.abs(grouped), 2) + tl.sum(grouped * 0.0, 2)  # The sum is NaN if a value is not finite.
        at, exists = _scales_of(heads, HEAD_DIM, GROUPS)
        tl.store(at, largest / 127, mask=live & exists)
        codes = tl.where(largest[:, :, None] > 0, grouped * (127 / largest)[:, :, None], 0.0)
        values = rounded(codes).reshape(heads.shape[0], PADDED_DIM)
    dims = tl.arange(0, PADDED_DIM)[None, :]
    tl.store(heads + dims, values, mask=live & (dims < HEAD_DIM))
