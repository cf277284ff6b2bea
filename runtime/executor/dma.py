"""The DMA process: maps a cache and a host store, and runs the copy queue for its parent. It needs no torch."""

from typing import Any, NamedTuple

from runtime.executor.commands import CopiedKV, CopyKV
from runtime.executor.processes import watchdog
from runtime.executor.processes.channel import Line, readable
from runtime.executor.processes.records import message
from runtime.paged_kv import _dma  # type: ignore[attr-defined]
from runtime.paged_kv.shared import SharedMemory


@message
class DmaSpec(NamedTuple):
    gpu: int  # the GPU's index, or -1 for a CPU
    geometry: tuple[int, int, int]  # planes in a block, tokens in a plane, bytes of each
    host: tuple[int, int]  # the host store's size and descriptor
    host_blocks: int
    cache: Any  # the cache's size and descriptor on a CPU; its IPC handle on a GPU
    cache_blocks: int
    fence: Any = None  # on a GPU, the IPC handle of the event that copies wait for


@message
class Mapped(NamedTuple):
    """The DMA process has mapped the cache and the host store."""


@message
class WindowedCopy(NamedTuple):
    copy: CopyKV
    window_bytes: int
    seconds_allowed: float


def serve(line: Line, spec: DmaSpec) -> None:
    host = SharedMemory(*spec.host)
    fence = None
    if spec.gpu < 0:
        cache = SharedMemory(*spec.cache)
    else:
        cache = _dma.DeviceMemory.open(spec.gpu, spec.cache)
        fence = _dma.Fence.open(spec.gpu, spec.fence)
    ends = _dma.Endpoints(spec.geometry, cache.address, spec.cache_blocks, host.address, spec.host_blocks)
    queue = _dma.Queue(ends, spec.gpu, False)
    line.send(Mapped())
    while True:
        ready = readable([line, queue])
        for copy, window_bytes, seconds_allowed in line.receive():
            watchdog.begin(copy.ticket, seconds_allowed)
            queue.submit(*copy, window_bytes, fence.relay() if fence else 0)
        if queue.fileno() in ready:
            for ticket, started, seconds in queue.take_finished():
                watchdog.end(ticket)
                line.send(CopiedKV(ticket, started, seconds))
