"""CUDA graphs of a forward, keyed by (requests, query length), over one set of static buffers."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from runtime.kernels import Batch
from runtime.model.staging import on_host, pack_batch, packed_size, view_batch

Replay = Callable[[], object]
Recorder = Callable[[Replay], Replay]
MOST_TOKENS = 512  # beyond this the device, not the launches, sets the pace


class _CaptureStream:
    """A stream that nothing else captures on. torch deals them from a pool of 32, each with one cuBLAS workspace.

    The weak references are to this holder, since torch 2.11 leaves those to a Stream dangling (pytorch#183403).
    """

    _taken: ClassVar[WeakValueDictionary[int, "_CaptureStream"]] = WeakValueDictionary()

    def __init__(self, device: torch.device) -> None:
        for attempt in range(64):
            if attempt == 32:
                gc.collect()  # a closed engine's graphs may be waiting for it
            self.stream = torch.cuda.Stream(device)
            if self._taken.setdefault(self.stream.cuda_stream, self) is self:
                return
        raise ValueError("too many engines hold CUDA graphs in this process; close some, or pass enforce_eager")


@dataclass
class _Recording:
    graph: torch.cuda.CUDAGraph
    captured_on: _CaptureStream  # which stays taken for as long as the graph lives

    def __call__(self) -> None:
        self.graph.replay()


def cuda_recorder(device: torch.device) -> Recorder:
    pool, own = torch.cuda.graph_pool_handle(), _CaptureStream(device)

    def record(run: Replay) -> Replay:
        # Nothing can compile during a capture. This run is not on the capture's stream, so that the capture allocates
        # cuBLAS's workspace, in the graphs' pool: elsewhere torch.compile could free it (pytorch#192061).
        run()
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # collecting an old graph during a capture would spoil it
        try:  # thread_local: a host program's other threads may go on using CUDA
            with torch.cuda.graph(graph, pool=pool, stream=own.stream, capture_error_mode="thread_local"):
                run()
        finally:
            if collecting:
                gc.enable()
        return _Recording(graph, own)

    return record


class Graphs:
    def __init__(
        self,
        forward: Callable[[Tensor, Batch], None],
        like_hidden: Tensor,
        max_requests: int,
        query_lens: Iterable[int],
        blocks_each: int,
        record: Recorder,
    ) -> None:
        """`forward` updates its first argument in place, so one buffer is every graph's input and output."""
        sizes = [1, 2, 4, *range(8, 64, 8), *range(64, MOST_TOKENS + 1, 32)]
        self._sizes = [size for size in sizes if size < max_requests] + [max_requests]
        self._query_lens = sorted(set(query_lens))
        shapes = [(size, length) for size in self._sizes for length in self._query_lens if size * length <= MOST_TOKENS]
        device = like_hidden.device
        self.hidden = like_hidden.new_zeros(MOST_TOKENS, like_hidden.shape[1])
        capacity = packed_size(MOST_TOKENS, min(max_requests, MOST_TOKENS), blocks_each)
        self.packed = torch.zeros(capacity, dtype=torch.int32, device=device)
        self._graphs: dict[tuple[int, int], tuple[Tensor, Replay]] = {}
        # Largest first, so that the others fit in the memory that it leaves in the shared pool.
        for requests, length in sorted(shapes, key=lambda shape: -shape[0] * shape[1]):
            tokens = requests * length
            self.load(on_host(pack_batch([], 1, tokens, requests), device))  # all padding: no KV is touched
            ids, batch = view_batch(self.packed, tokens, requests, length)
            self._graphs[requests, length] = ids, record(partial(forward, self.hidden[:tokens], batch))

    def shape_for(self, requests: int, max_query_len: int) -> tuple[int, int] | None:
        """The smallest captured shape that holds such a batch."""
        size, length = bisect_left(self._sizes, requests), bisect_left(self._query_lens, max_query_len)
        if size == len(self._sizes) or length == len(self._query_lens):
            return None
        shape = self._sizes[size], self._query_lens[length]
        return shape if shape in self._graphs else None

    def load(self, packed: Tensor) -> None:
        self.packed[: len(packed)].copy_(packed, non_blocking=True)

    def __getitem__(self, shape: tuple[int, int]) -> tuple[Tensor, Replay]:
        """The static token ids of a shape, and its replay."""
        return self._graphs[shape]
