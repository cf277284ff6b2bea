"""Chooses each group's scale and zero with no calibration data. A CPU runs the same search in `csrc/cpu`.

Rounding between a group's extremes wastes codes on them. So the search starts from several narrower and wider grids,
fits each to the codes that it gives by least squares, and keeps the one with the least error.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from runtime.kernels.quantised import WeightFormat

# By how many codes a starting grid is too short to span its group.
OVERSHOOTS = {4: (0.0, -0.6, -0.3, 0.3, 0.6, 1.0, 1.5, 2.0), 8: (0.0, -1.0, -2.0, -3.0)}
REFITS = {4: 2, 8: 1}
_WEIGHTS_AT_ONCE = 2**22
SMALLEST_SCALE = 2**-24  # the smallest float16


class _Grid(NamedTuple):
    scale: Tensor  # [outputs, groups, 1]
    zero: Tensor  # [outputs, groups, 1], in units of one code


class _Search:
    def __init__(self, weights: Tensor, importance: Tensor, format: WeightFormat) -> None:
        self._weights = weights.float().unflatten(1, (-1, format.group))
        self._importance = importance.view(-1, format.group)
        self._format = format
        self._top = 2**format.bits - 1

    def codes(self, grid: _Grid) -> Tensor:
        return (self._weights / grid.scale + grid.zero).clamp_(0, self._top).round_()

    def best(self) -> _Grid:
        low = self._weights.amin(2, keepdim=True).clamp(max=0)
        high = self._weights.amax(2, keepdim=True).clamp(min=0)
        least_error = torch.full_like(low, torch.inf)
        # This grid stays if a weight is not finite.
        best = _Grid(torch.full_like(low, torch.nan), torch.zeros_like(low))
        for overshoot in OVERSHOOTS[self._format.bits]:
            scale = self._stored_scale((high - low) / (self._top + overshoot))
            grid = _Grid(scale, self._stored_zero(self._top / 2 - (high + low) / 2 / scale))
            for _ in range(1 + REFITS[self._format.bits]):
                error, fitted = self._fit(grid)
                better = error < least_error
                best = _Grid(grid.scale.where(better, best.scale), grid.zero.where(better, best.zero))
                least_error, grid = error.where(better, least_error), fitted
        return best

    def _stored_scale(self, scale: Tensor) -> Tensor:
        return scale.clamp(min=SMALLEST_SCALE).half().float()

    def _stored_zero(self, zero: Tensor) -> Tensor:
        return (zero / self._format.zero_unit).clamp(0, 255).round() * self._format.zero_unit

    def _fit(self, grid: _Grid) -> tuple[Tensor, _Grid]:
        """A grid's weighted squared error, and the grid that fits its codes best: miss ~ slope * step + intercept."""

        def weighted(values: Tensor) -> Tensor:
            return (self._importance * values).sum(2, keepdim=True)

        step = self.codes(grid) - grid.zero
        miss = self._weights - step * grid.scale
        total = self._importance.sum(1, keepdim=True)
        steps = weighted(step)
        misses = weighted(miss)
        covariance = total * weighted(step * miss) - steps * misses
        variance = total * weighted(step * step) - steps * steps
        slope = covariance / variance
        intercept = (misses - slope * steps) / total
        scale = self._stored_scale(grid.scale + slope)
        return weighted(miss * miss), _Grid(scale, self._stored_zero(grid.zero - intercept / scale))


def search(
    codes: Tensor, scales: Tensor, zeros: Tensor, weights: Tensor, importance: Tensor, format: WeightFormat
) -> None:
    """Fills `codes`, `scales` and `zeros` from `weights` of whole groups. Errors are weighted by `importance`."""
    rows_at_once = max(1, _WEIGHTS_AT_ONCE // weights.shape[1])
    for first in range(0, len(weights), rows_at_once):
        rows = slice(first, first + rows_at_once)
        own = _Search(weights[rows], importance, format)
        grid = own.best()
        codes[rows] = own.codes(grid).flatten(1)
        scales[rows], zeros[rows] = grid.scale[..., 0], grid.zero[..., 0] / format.zero_unit
