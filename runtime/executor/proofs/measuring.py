"""A variant's error, its repeatability and its time; and the limits of the device, to judge that time by."""

import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from runtime.executor.proofs.findings import Finding
from runtime.executor.stopwatch import Stopwatch

Results = Sequence[Tensor]
# The relative error that is allowed. Rounding alone gives about an eighth of each.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_WORST_ELEMENT = 8  # A single element's error may be this many times the tolerance.
_CYCLES_A_SECOND = 2e9


class Effort(NamedTuple):
    # This many runs must all give the same bits. With 64, a fault of one run in ten escapes one proof in 850.
    repeats: int
    timed_calls: int  # the calls in each timing
    timings: int


EFFORTS = {"cuda": Effort(64, 8, 3), "cpu": Effort(10, 2, 1)}


def is_interpreted() -> bool:
    """Whether Triton's interpreter stands in for a GPU. Its times mean nothing, so little is spent on them."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def effort_on(device: torch.device) -> Effort:
    return EFFORTS["cpu" if is_interpreted() else device.type]


def _errors(result: Tensor, expected: Tensor) -> tuple[float, float]:
    """The error's norm, and its worst element, each relative to the size of what was expected there."""
    if not expected.is_floating_point():
        share_wrong = (result != expected).float().mean().item()
        return share_wrong, math.inf if share_wrong else 0.0
    result, expected = result.float(), expected.float()
    difference = (result - expected).where(result != expected, 0).abs_().nan_to_num_(math.inf, math.inf)
    size = expected.nan_to_num(0, 0, 0).abs_()
    squares = size.square()
    typical = squares.mean(-1, keepdim=True).maximum(squares.mean()).sqrt().clamp(min=1e-30)
    return (difference.norm() / size.norm().clamp(min=1e-30)).item(), (difference / (size + typical)).max().item()


def compared(finding: Finding, results: Results, expected: Results, tolerance: float) -> Finding:
    """The finding with its error, which is a failure if it is too large."""
    errors, worst_elements = zip(*(_errors(*pair) for pair in zip(results, expected, strict=True)), strict=True)
    finding = finding._replace(error=max(errors))
    if max(errors) > tolerance:
        return finding._replace(failure=f"its error is {max(errors):.2g}, and {tolerance:g} is allowed")
    if max(worst_elements) > _WORST_ELEMENT * tolerance:
        return finding._replace(failure=f"some of its results are wrong, by up to {max(worst_elements):.2g}")
    return finding


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(torch.uint8)


def differ(results: Results, others: Results) -> Tensor:
    """Whether any bit differs, as a tensor, so that asking does not wait for the device."""
    pairs = zip(results, others, strict=True)
    return torch.stack([(_as_bytes(one) != _as_bytes(other)).any() for one, other in pairs]).any()


def repeated(finding: Finding, run: Callable[[], Results], repeats: int) -> Finding:
    """The finding with a failure, if the runs do not all give the same bits."""
    first = run()
    differences = []
    for _ in range(repeats - 1):
        results = run()
        differences.append(differ(results, first))
        for result in results:  # The next run gets this memory, and must not pass by leaving it as it is.
            result.fill_(-1)
    if count := int(torch.stack(differences).sum()):
        return finding._replace(failure=f"{count} of {repeats} runs differ from the first", is_general=True)
    return finding


def hold_up(device: torch.device, seconds: float) -> None:
    """Keeps a GPU busy, so that what is launched meanwhile then runs back to back, as in a graph."""
    if device.type == "cuda":
        torch.cuda._sleep(int(seconds * _CYCLES_A_SECOND))


@cache
def _larger_than_caches(device: torch.device) -> Tensor:
    return torch.ones(2**8 if is_interpreted() else 2**26, device=device)


def seconds_each(calls: Sequence[Callable[[], object]], device: torch.device) -> float:
    """The device's time for one of the calls, with cold caches and without the time that Python takes to launch it."""
    times = []
    launching = 0.0
    for _ in range(1 + effort_on(device).timings):
        _larger_than_caches(device).sum()
        hold_up(device, 1.5 * launching)
        started = time.perf_counter()
        watch = Stopwatch(device)
        for call in calls:
            call()
        watch.mark()
        launching = min(time.perf_counter() - started, 0.01)
        times += watch.laps()
    return min(times) / len(calls)


class Ceilings(NamedTuple):
    """The most that torch's own kernels reach on a device."""

    bytes_a_second: float
    flops_a_second: float

    def least_seconds(self, bytes_moved: float, flops: float) -> float:
        return max(bytes_moved / self.bytes_a_second, flops / self.flops_a_second)


def median_seconds(run: Callable[[], object], device: torch.device, repeats: int = 7) -> float:
    """The time of work that takes far longer than its launch."""
    run()
    watch = Stopwatch(device)
    for _ in range(repeats):
        run()
        watch.mark()
    return statistics.median(watch.laps())


def bandwidth_over(source: Tensor) -> float:
    """Bytes a second through a matrix: on a GPU by a copy, and on a CPU by the faster of two ways to read."""
    if source.is_cuda:  # A copy moves each byte twice.
        return 2 * source.nbytes / median_seconds(partial(torch.empty_like(source).copy_, source), source.device)
    reads = source.sum, partial(source.mv, source[0])
    return source.nbytes / min(median_seconds(read, source.device) for read in reads)


def matmul_rate(side: int, dtype: torch.dtype, device: torch.device) -> float:
    """FLOP a second on square matrices, in `dtype` or in float32 if that is faster."""
    squares = [torch.randn(side, side, device=device).to(each) for each in {dtype, torch.float32}]
    return 2 * side**3 / min(median_seconds(partial(torch.mm, square, square), device, 3) for square in squares)


@cache
def ceilings_of(device: torch.device, dtype: torch.dtype) -> Ceilings:
    side = 4096 if device.type == "cuda" else 512
    bandwidth = bandwidth_over(_larger_than_caches(device).view(-1, 256))
    return Ceilings(bandwidth, matmul_rate(64 if is_interpreted() else side, dtype, device))
