"""A cache with a copy queue to a host store: on threads of this process, or in a DMA process of its own."""

import ctypes
import os
from typing import Any

import torch
from torch import Tensor

from runtime.errors import check_not_forked
from runtime.paged_kv import _dma  # type: ignore[attr-defined]
from runtime.paged_kv.cache import allocate_cache
from runtime.paged_kv.extents import Segment
from runtime.paged_kv.host_store import HostStore
from runtime.paged_kv.shared import SharedMemory
from runtime.workers.launcher import Worker

WINDOW_BYTES = 32 * 2**20
Finished = tuple[int, float, float]  # ticket, start on the monotonic clock, seconds


def check_migration(device: torch.device) -> None:
    if device.type == "cuda" and (reason := getattr(_dma, "no_cuda_reason", None)):
        raise ValueError(
            f"moving KV on a GPU needs Outrider's CUDA extension, which was not built, since {reason}: "
            "install a CUDA toolkit (or set CUDA_HOME), then reinstall Outrider"
        )


class _DeviceArray:
    """Lets torch adopt, and keep alive, memory that the extension allocated."""

    def __init__(self, memory: Any, size: int) -> None:
        self._memory = memory
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (memory.address, False),
            "version": 2,
        }


class Copier:
    _queue: Any = None
    _process: Worker | None = None
    _fence: Any = None

    def __init__(self, store: HostStore, num_blocks: int, device: torch.device, placement: str | None = None) -> None:
        self._owner = os.getpid()
        check_migration(device)
        # A process keeps submission off the model's CUDA context (NebulaSD appendix D). A CPU has none.
        self.placement = placement or ("process" if device.type == "cuda" else "thread")
        if self.placement not in ("process", "thread"):
            raise ValueError(f"placement must be process or thread, not {placement!r}")
        layout, self._store = store.layout, store
        self._gpu = (
            -1 if device.type != "cuda" else torch.cuda.current_device() if device.index is None else device.index
        )
        geometry = layout.layers * 2 * layout.kv_heads, layout.block_size, layout.head_dim * layout.dtype.itemsize
        if self.placement == "process":
            raw = self._start_process(geometry, num_blocks)
            self.cache: Tensor = raw.view(layout.dtype).view(num_blocks, *layout.block_shape)
        else:
            self.cache = allocate_cache(layout, num_blocks, device)
        self._ends = _dma.Endpoints(geometry, self.cache.data_ptr(), num_blocks, store.memory.address, store.num_blocks)
        if self.placement == "thread":
            self._queue = _dma.Queue(self._ends, self._gpu, True)

    def _start_process(self, geometry: tuple[int, int, int], num_blocks: int) -> Tensor:
        host, size = self._store.memory, num_blocks * self._store.layout.block_bytes
        settings = {
            "gpu": self._gpu,
            "geometry": geometry,
            "host": (host.size, host.fd),
            "host_blocks": self._store.num_blocks,
            "cache_blocks": num_blocks,
        }
        if self._gpu < 0:
            shared = SharedMemory(size)
            raw, fds = torch.frombuffer(shared.buffer, dtype=torch.uint8), [host.fd, shared.fd]
            settings["cache"] = size, shared.fd
        else:
            torch.cuda.empty_cache()  # this allocation is outside torch's pool
            memory, self._fence = _dma.DeviceMemory(self._gpu, size), _dma.Fence(self._gpu)
            raw, fds = torch.as_tensor(_DeviceArray(memory, size), device=torch.device("cuda", self._gpu)), [host.fd]
            settings |= {"cache": memory.handle(), "fence": self._fence.handle()}
        self._process = Worker("the DMA process", "runtime.workers.dma:serve", settings, fds, own_group=False)
        while not self._process.messages():
            pass
        return raw

    def submit(self, ticket: int, to_host: bool, plan: list[Segment], window_bytes: int = WINDOW_BYTES) -> None:
        """Starts a copy, after the work now on this thread's stream. Nothing moves if the plan is out of range."""
        check_not_forked(self._owner)
        stream = torch.cuda.current_stream(self._gpu).cuda_stream if self._gpu >= 0 else 0
        if self._process is None:
            self._queue.submit(ticket, to_host, plan, window_bytes, stream)
            return
        self._ends.check(plan)
        if self._fence:
            self._fence.record(stream)
        self._process.send(ticket, to_host, plan, window_bytes)

    def fileno(self) -> int:
        """Readable when `take_finished` has news."""
        return (self._process.channel if self._process else self._queue).fileno()

    def take_finished(self) -> list[Finished]:
        """Call it when `fileno` is readable."""
        if self._process is None:
            return self._queue.take_finished()
        return [tuple(each) for _, finished in self._process.messages() for each in finished]

    def close(self) -> None:
        """Stops the queue, so that the memory can go."""
        if os.getpid() != self._owner:  # stopping the queue would wait for threads that a forked child lacks
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._queue))
        self._queue = None
        if self._process:
            self._process.close()

    __del__ = close
