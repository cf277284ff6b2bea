"""The search of `kernels/scale_search.py` in one launch.

A program keeps some groups in registers through all the fits, so the weights are read once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.quantised import WeightFormat
from runtime.kernels.scale_search import OVERSHOOTS, REFITS, SMALLEST_SCALE
from runtime.kernels.triton.cached import rounded

_WEIGHTS_A_PROGRAM = 2048
_SMALLEST_SCALE = tl.constexpr(SMALLEST_SCALE)


@triton.jit
def _nearest_up_to(values: tl.tensor, TOP: tl.constexpr) -> tl.tensor:
    """The nearest integers from 0 to TOP, as floats. A NaN stays one."""
    return rounded(tl.clamp(values, 0.0, TOP, propagate_nan=tl.PropagateNan.ALL))


@triton.jit
def _stored_scale(scale: tl.tensor) -> tl.tensor:
    return tl.maximum(scale, _SMALLEST_SCALE, propagate_nan=tl.PropagateNan.ALL).to(tl.float16).to(tl.float32)


@triton.jit
def _stored_zero(zero: tl.tensor, ZERO_UNIT: tl.constexpr) -> tl.tensor:
    return _nearest_up_to(zero * (1 / ZERO_UNIT), 255.0) * ZERO_UNIT


@triton.jit
def _codes(weights: tl.tensor, scale: tl.tensor, zero: tl.tensor, TOP: tl.constexpr) -> tl.tensor:
    codes_per_unit = tl.div_rn(1.0, scale)  # Dividing each weight would be slower, and would spill registers.
    return _nearest_up_to(weights * codes_per_unit[:, None] + zero[:, None], TOP)


@triton.jit
def _fit(
    weights: tl.tensor,
    importance: tl.tensor,
    scale: tl.tensor,
    zero: tl.tensor,
    TOP: tl.constexpr,
    ZERO_UNIT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A grid's weighted squared error, and the scale and the zero that fit its codes best."""
    step = _codes(weights, scale, zero, TOP) - zero[:, None]
    miss = weights - step * scale[:, None]
    total = tl.sum(importance, 1)
    steps = tl.sum(importance * step, 1)
    misses = tl.sum(importance * miss, 1)
    covariance = total * tl.sum(importance * (step * miss), 1) - steps * misses
    variance = total * tl.sum(importance * (step * step), 1) - steps * steps
    slope = tl.div_rn(covariance, variance)
    intercept = tl.div_rn(misses - slope * steps, total)
    fitted_scale = _stored_scale(scale + slope)
    fitted_zero = _stored_zero(zero - tl.div_rn(intercept, fitted_scale), ZERO_UNIT)
    return tl.sum(importance * (miss * miss), 1), fitted_scale, fitted_zero


@triton.jit(do_not_specialize=["group_count", "groups_a_row"])
def _search_scales(
    codes: tl.tensor,  # [all rows' groups, GROUP]
    scales: tl.tensor,
    zeros: tl.tensor,
    all_weights: tl.tensor,  # [all rows' groups, GROUP]
    all_importance: tl.tensor,  # [groups_a_row, GROUP]
    overshoots: tl.tensor,  # [STARTS]
    group_count: tl.tensor,
    groups_a_row: tl.tensor,
    STARTS: tl.constexpr,
    FITS: tl.constexpr,
    TOP: tl.constexpr,
    ZERO_UNIT: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
) -> None:
    groups = tl.program_id(0).to(tl.int64) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)
    inside = groups < group_count
    within = tl.arange(0, GROUP)[None, :]
    places = groups[:, None] * GROUP + within
    weights = tl.load(all_weights + places, mask=inside[:, None], other=0.0).to(tl.float32)
    importance = tl.load(all_importance + (groups % groups_a_row)[:, None] * GROUP + within).to(tl.float32)
    low = tl.minimum(tl.min(weights, 1), 0.0)
    high = tl.maximum(tl.max(weights, 1), 0.0)
    least_error = tl.full([BLOCK_GROUPS], float("inf"), tl.float32)
    # This grid stays if a weight is not finite, since no error is then finite either.
    best_scale = tl.full([BLOCK_GROUPS], float("nan"), tl.float32)
    best_zero = tl.zeros([BLOCK_GROUPS], tl.float32)
    for start in range(STARTS):
        scale = _stored_scale(tl.div_rn(high - low, TOP + tl.load(overshoots + start)))
        zero = _stored_zero(TOP / 2 - tl.div_rn((high + low) * 0.5, scale), ZERO_UNIT)
        for _ in range(FITS):
            error, fitted_scale, fitted_zero = _fit(weights, importance, scale, zero, TOP, ZERO_UNIT)
            better = error < least_error
            least_error = tl.where(better, error, least_error)
            best_scale = tl.where(better, scale, best_scale)
            best_zero = tl.where(better, zero, best_zero)
            scale, zero = fitted_scale, fitted_zero
    best_codes = _codes(weights, best_scale, best_zero, TOP)
    best_codes = tl.where(best_codes > 0, best_codes, 0.0)  # Converting a NaN to an integer is undefined.
    tl.store(codes + places, best_codes.to(tl.uint8), mask=inside[:, None])
    tl.store(scales + groups, best_scale, mask=inside)
    tl.store(zeros + groups, (best_zero * (1 / ZERO_UNIT)).to(tl.uint8), mask=inside)


def search(
    codes: Tensor, scales: Tensor, zeros: Tensor, weights: Tensor, importance: Tensor, format: WeightFormat
) -> None:
    """Fills `codes`, `scales` and `zeros` from `weights` of whole groups. All the tensors are contiguous."""
    overshoots = torch.tensor(OVERSHOOTS[format.bits], dtype=torch.float32, device=weights.device)
    block_groups = _WEIGHTS_A_PROGRAM // format.group
    _search_scales[(triton.cdiv(scales.numel(), block_groups),)](
        codes,
        scales,
        zeros,
        weights,
        importance,
        overshoots,
        group_count=scales.numel(),
        groups_a_row=scales.shape[1],
        STARTS=len(overshoots),
        FITS=1 + REFITS[format.bits],
        TOP=2.0**format.bits - 1,
        ZERO_UNIT=format.zero_unit,
        GROUP=format.group,
        BLOCK_GROUPS=block_groups,
        enable_fp_fusion=False,  # Each product is rounded, as it is in the reference and in the interpreter.
    )
