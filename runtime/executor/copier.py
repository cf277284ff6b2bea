"""A cache with a copy queue to a host store: on threads of this process, or in a DMA process of its own."""

import ctypes
import itertools
import os
import time
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from runtime.errors import EngineError, check_not_forked
from runtime.executor.commands import CopiedKV, CopyKV
from runtime.executor.dma import DmaSpec, WindowedCopy
from runtime.executor.processes.channel import readable
from runtime.executor.processes.child import Child
from runtime.executor.processes.supervisor import Lost, Supervisor, Team
from runtime.executor.processes.watchdog import patience
from runtime.paged_kv import _dma  # type: ignore[attr-defined]
from runtime.paged_kv.cache import allocate_cache
from runtime.paged_kv.host_store import HostStore
from runtime.paged_kv.shared import SharedMemory

WINDOW_BYTES = 32 * 2**20
_SLOWEST_BYTES_A_SECOND = 1e8
_ENTRY = "runtime.executor.dma:serve"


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
    _supervisor: Supervisor | None = None
    _fence: Any = None

    def __init__(self, store: HostStore, num_blocks: int, device: torch.device, placement: str | None = None) -> None:
        self._owner = os.getpid()
        check_migration(device)
        # A process keeps submission off the model's CUDA context (NebulaSD appendix D). A CPU has none.
        self.placement = placement or ("process" if device.type == "cuda" else "thread")
        if self.placement not in ("process", "thread"):
            raise ValueError(f"placement must be process or thread, not {placement!r}")
        layout = store.layout
        self._store = store
        self._pending: dict[int, WindowedCopy] = {}
        self._pending_bytes = 0  # the bytes of all copies submitted since the queue was last empty
        self._progressed_at = 0.0  # when a copy last ended, or an idle queue was given one
        self._restarts = 0  # the DMA process's replacements that no answer has reported yet
        self._gpu = -1  # the GPU's index, or -1 for a CPU
        if device.type == "cuda":
            self._gpu = torch.cuda.current_device() if device.index is None else device.index
        planes = layout.layers * 2 * layout.kv_heads  # A plane is one head's keys or values in one layer.
        geometry = planes, layout.block_size, layout.head_width * layout.dtype.itemsize
        if self.placement == "process":
            raw = self._start_process(geometry, num_blocks)
            self.cache: Tensor = raw.view(layout.dtype).view(num_blocks, *layout.block_shape)
        else:
            self.cache = allocate_cache(layout, num_blocks, device)
        self._ends = _dma.Endpoints(geometry, self.cache.data_ptr(), num_blocks, store.memory.address, store.num_blocks)
        if self.placement == "thread":
            self._queue = _dma.Queue(self._ends, self._gpu, True)

    def _start_process(self, geometry: tuple[int, int, int], num_blocks: int) -> Tensor:
        """Allocates the cache and starts its DMA process. The cache belongs to this process, so outlasts that one."""
        host = self._store.memory
        size = num_blocks * self._store.layout.block_bytes
        spec = DmaSpec(self._gpu, geometry, (host.size, host.fd), self._store.num_blocks, None, num_blocks)
        if self._gpu < 0:
            self._shared = shared = SharedMemory(size)
            raw = torch.frombuffer(shared.buffer, dtype=torch.uint8)
            fds = [host.fd, shared.fd]
            spec = spec._replace(cache=(size, shared.fd))
        else:
            torch.cuda.empty_cache()  # The cache is allocated outside torch's pool.
            memory = _dma.DeviceMemory(self._gpu, size)
            self._fence = _dma.Fence(self._gpu)
            raw = torch.as_tensor(_DeviceArray(memory, size), device=torch.device("cuda", self._gpu))
            fds = [host.fd]
            spec = spec._replace(cache=memory.handle(), fence=self._fence.handle())
        self._supervisor = Supervisor()
        self._team: Team = self._supervisor.add(lambda: [Child("the DMA process", _ENTRY, spec, fds)])
        while not self._team.take_news():
            self._supervisor.wait(None)
        return raw

    @property
    def _seconds_allowed(self) -> float:
        return patience() + self._pending_bytes / _SLOWEST_BYTES_A_SECOND

    def submit(self, copy: CopyKV, window_bytes: int = WINDOW_BYTES) -> None:
        """Starts a copy, after the work now on this thread's stream. Nothing moves if it is out of range."""
        check_not_forked(self._owner)
        stream = torch.cuda.current_stream(self._gpu).cuda_stream if self._gpu >= 0 else 0
        if self._supervisor is None:
            self._queue.submit(*copy, window_bytes, stream)
        else:
            self._ends.check(copy.segments)
        if not self._pending:
            self._pending_bytes = 0
            self._progressed_at = time.monotonic()
        self._pending_bytes += len(copy.segments) * self._store.layout.block_bytes
        self._pending[copy.ticket] = windowed = WindowedCopy(copy, window_bytes, self._seconds_allowed)
        if self._fence:
            self._fence.record(stream)
        if self._supervisor:
            self._team.members[0].send(windowed)

    def finished(self, timeout: float | None, also: Iterable[Any] = ()) -> list[CopiedKV]:
        """Returns the copies that have ended. It may return none before `timeout`, as when `also` is readable."""
        if self._supervisor:
            copied = self._finished_in_process(self._supervisor, timeout, also)
        else:
            copied = self._finished_on_threads(timeout, also)
        for each in copied:
            del self._pending[each.ticket]
        return copied

    def copy_in_order(self, copies: Iterable[CopyKV]) -> list[CopiedKV]:
        """Makes the copies and waits for them. A restore may be into blocks that an earlier copy writes back."""
        copied: list[CopiedKV] = []
        submitted = 0
        for _, one_way in itertools.groupby(copies, key=lambda copy: copy.to_host):  # Each direction keeps its order.
            for copy in one_way:
                self.submit(copy)
                submitted += 1
            while len(copied) < submitted:
                copied += self.finished(None)
        return copied

    def _finished_on_threads(self, timeout: float | None, also: Iterable[Any]) -> list[CopiedKV]:
        if timeout is None and self._pending:
            timeout = self._seconds_allowed
        if self._queue.fileno() in readable([self._queue, *also], timeout):
            self._progressed_at = time.monotonic()
            return [CopiedKV(*each) for each in self._queue.take_finished()]
        if self._pending and time.monotonic() - self._progressed_at > self._seconds_allowed:
            raise EngineError(f"the DMA thread has finished no copy for {self._seconds_allowed:.0f} s")
        return []

    def _finished_in_process(
        self, supervisor: Supervisor, timeout: float | None, also: Iterable[Any]
    ) -> list[CopiedKV]:
        supervisor.wait(timeout, also)
        copied: dict[int, CopiedKV] = {}
        for _, record in self._team.take_news():
            if isinstance(record, CopiedKV):
                copied[record.ticket] = record._replace(dma_restarts=self._restarts)
                self._restarts = 0
            elif isinstance(record, Lost):  # Neither end changes before a copy is done, so it can be repeated.
                self._restarts += 1
                for ticket, windowed in self._pending.items():
                    if ticket not in copied:
                        self._team.members[0].send(windowed)
        return list(copied.values())

    def close(self) -> None:
        """Stops the queue, so that the memory can go."""
        if os.getpid() != self._owner:  # Stopping the queue would wait for threads that a forked child lacks.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._queue))
        self._queue = None
        if self._supervisor:
            self._supervisor.close()

    __del__ = close
