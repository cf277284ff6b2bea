"""The proof of PDL: a chain of kernels whose result is right only if each waits for the one before it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.triton.gpu import Gpu, await_inputs, prefetch

_THREADS = tl.constexpr(128)
_DELAY_STEPS = tl.constexpr(2000)  # steps between a program's read and its write


@triton.jit
def _pass_on(to: tl.tensor, source: tl.tensor, PDL: tl.constexpr) -> None:
    """Each program takes its neighbour's values, and is slow to write them back with 1 added."""
    threads = tl.arange(0, _THREADS)
    neighbours = source + (tl.program_id(0) + 1) % tl.num_programs(0) * _THREADS
    prefetch(neighbours + 0 * threads, threads == 0, 4 * _THREADS)
    await_inputs(PDL)
    values = tl.load(neighbours + threads)
    noise = values
    for _ in range(_DELAY_STEPS):
        noise = tl.sqrt(noise)
    tl.store(to + tl.program_id(0) * _THREADS + threads, values + tl.where(noise < 2, 1.0, 0.0))


def run_chain(start: Tensor, links: int, gpu: Gpu) -> Tensor:
    """Gives `start.roll(-links, 0) + links`. `start` is float32 [programs, 128]."""
    buffers = start.clone(), torch.zeros_like(start)
    for link in range(links):
        _pass_on[(len(start),)](buffers[1 - link % 2], buffers[link % 2], num_warps=4, **gpu.pdl_arguments)
    return buffers[links % 2]
