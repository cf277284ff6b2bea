"""Brings the parts of a matrix, as they were read, into the format that it has in memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from runtime.errors import warn_once
from runtime.kernels.interface import Kernels
from runtime.kernels.quantised import Quantised, WeightFormat, concatenate, stack
from runtime.model.loading.schemes import INT8

Parts = Sequence[Tensor | Quantised]  # the matrices of one fused matmul, such as q, k and v

_ROWS_TO_JUDGE_BY = 512
_IMPORTANCE_POWER = -4.0
_IMPORTANCE_RANGE = 1.0, 64.0


def _importance(weights: Tensor) -> Tensor:
    """The weight of each input's errors in the scale search: training leaves small weights where inputs are large.

    The sums are float64, so that the number of threads does not show in the result.
    """
    stride = max(1, len(weights) // _ROWS_TO_JUDGE_BY)
    rms = weights[::stride].double().square().nanmean(0).sqrt()
    relative = rms / rms.median()
    return relative.pow(_IMPORTANCE_POWER).nan_to_num(1).clamp(*_IMPORTANCE_RANGE).float()


def _as_floats(parts: Parts) -> Tensor:
    floats = [part if isinstance(part, Tensor) else part.dequantised().to(part.scaling.dtype) for part in parts]
    return torch.cat(floats) if len(floats) > 1 else floats[0].contiguous()


def _without_float_codes(part: Tensor | Quantised) -> Tensor | Quantised:
    return _as_floats([part]) if isinstance(part, Quantised) and part.scaling.format.is_float else part


def _same_columns(a: Quantised, b: Quantised) -> bool:
    first, second = a.scaling.order, b.scaling.order
    if first is None or second is None:
        return first is second
    return torch.equal(first, second)


def _with_their_own_codes(matrices: Sequence[Parts]) -> list[Quantised] | None:
    """Joins each matrix's parts without quantising again, if all have codes of one format in one order of inputs."""
    coded = [[part for part in parts if isinstance(part, Quantised)] for parts in matrices]
    if list(map(len, coded)) != list(map(len, matrices)):
        return None
    one_format = len({part.scaling.format for parts in coded for part in parts}) == 1
    one_order = all(_same_columns(parts[0], part) for parts in coded for part in parts)
    return list(map(concatenate, coded)) if one_format and one_order else None


def _quantised(matrices: Sequence[Parts], format: WeightFormat, kernels: Kernels) -> list[Quantised]:
    # FP8 and FP4 codes must become integers beside a part with a LoRA, and in a drafter that is quantised.
    if not format.is_float:
        matrices = [list(map(_without_float_codes, parts)) for parts in matrices]
    if kept := _with_their_own_codes(matrices):
        return kept
    if format != INT8 and any(isinstance(part, Quantised) for parts in matrices for part in parts):
        warn_once("matrices that are multiplied as one differ in their bits or groups, so they are held in 8 bits")
        format = INT8
    return [kernels.quantise(weights, format, _importance(weights)) for weights in map(_as_floats, matrices)]


def fuse_and_quantise(parts: Parts, format: WeightFormat | None, kernels: Kernels) -> Tensor | Quantised:
    """Joins the parts into one matrix along their outputs, in `format`, or in floats if that is None."""
    return _quantised([parts], format, kernels)[0] if format else _as_floats(parts)


def stack_experts(experts: Sequence[Parts], format: WeightFormat | None, kernels: Kernels) -> Tensor | Quantised:
    """Fuses and quantises each expert's parts, and stacks the results as [experts, outputs, inputs]."""
    if format:
        return stack(_quantised(experts, format, kernels))
    parts = [part for parts in experts for part in parts]
    return _as_floats(parts).unflatten(0, (len(experts), -1))
