"""The command that fits cards, on tables that a known card would give."""

import numpy as np
import pytest

from bench.fit_cards import Timings, all_reduces, fit, from_memory
from runtime.costs import CostCurve
from runtime.executor.emulated.card import KernelFit

TRUE = KernelFit(latency_us=4, gb_s=2500, tflops=600, step_ns=0.5)


def test_a_fit_finds_the_figures_despite_noise_and_cached_rows():
    draw = np.random.default_rng(0)
    work = 10 ** draw.uniform([[4], [6], [2]], [[9], [12], [5]], (3, 3000))
    seconds = TRUE.seconds(*work) * draw.lognormal(0, 0.03, 3000)
    is_cached = (draw.random(3000) < 0.3) & (work[0] > 1e8)
    seconds[is_cached] = TRUE.seconds(work[0] / 5, *work[1:])[is_cached]
    fitted = fit(from_memory(Timings(work, seconds), peak_gb_s=3000), KernelFit(10, 1000, 100, 3))
    assert fitted == pytest.approx(TRUE, rel=0.03)


@pytest.mark.parametrize(("has_nvlink", "latency_us"), [(True, 4), (False, 15)])
def test_an_all_reduce_takes_the_kernels_that_outrider_would(has_nvlink, latency_us):
    elements = np.tile(2.0 ** np.arange(7, 28), 2)
    kernels = np.repeat(["NCCL", "vLLM_custom_graph"], 21)
    times = np.where(kernels == "NCCL", 15 + elements / 1e5, 4 + elements / 5e4)
    table = {"kernel": kernels, "cards": np.full(42, 4.0), "elements": elements, "us": times}
    (entry,) = all_reduces(table, has_nvlink)
    curve = CostCurve(entry["seconds"])
    assert len(entry["seconds"]) < 6 and 1e6 * curve(256) == pytest.approx(latency_us, rel=0.01)
    assert 1e6 * curve(2**25) == pytest.approx(15 + 2**24 / 1e5, rel=0.05)
