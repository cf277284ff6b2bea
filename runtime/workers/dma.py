"""The DMA process: maps a cache and a host store, and runs the copy queue for its parent. It needs no torch."""

import signal
from typing import Any

from runtime.paged_kv import _dma  # type: ignore[attr-defined]
from runtime.paged_kv.shared import SharedMemory
from runtime.workers.channel import Channel, readable


def serve(channel: Channel, settings: dict[str, Any]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it shares its parent's group, and the parent decides
    gpu, geometry, fence = settings["gpu"], settings["geometry"], None
    host = SharedMemory(*settings["host"])
    if gpu < 0:
        cache = SharedMemory(*settings["cache"])
    else:
        cache, fence = _dma.DeviceMemory.open(gpu, settings["cache"]), _dma.Fence.open(gpu, settings["fence"])
    ends = _dma.Endpoints(geometry, cache.address, settings["cache_blocks"], host.address, settings["host_blocks"])
    queue = _dma.Queue(ends, gpu, False)
    channel.send("ready")
    while True:
        ready = readable([channel, queue])
        if channel.fileno() in ready:
            for ticket, to_host, plan, window_bytes in channel.available():
                queue.submit(ticket, to_host, plan, window_bytes, fence.relay() if fence else 0)
        if queue.fileno() in ready:
            channel.send("finished", queue.take_finished())
