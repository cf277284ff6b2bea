"""CUDA graphs of a forward, keyed by their tokens, over one set of static buffers.

Any ragged batch fits one. Attention's tiles depend on the longest query, so there is a series of graphs for each of a
few lengths: decoding, verifying, and one for batches with prefill in them.
"""

import gc
import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import ClassVar, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from runtime.garbage import no_collection
from runtime.kernels.interface import Batch
from runtime.model.config import ModelConfig
from runtime.model.staging import on_host, pack_batch, packed_size, view_batch

Replay = Callable[[], object]
Recorder = Callable[[Replay], Replay]  # captures a function's work as a graph, and returns what replays it
_MOST_TOKENS = 8192
_POOLED_STREAMS = 32
_LAUNCH_BOUND_FLOPS = 5e11  # On an H100, this much work takes twice as long as Python's launches for a layer.


class CaptureStream:
    """A stream that nothing else captures on. torch deals streams from a pool of 32, each with one cuBLAS workspace.

    The weak references are to this holder, since torch 2.11 leaves those to a Stream dangling (pytorch#183403).
    """

    _taken: ClassVar[WeakValueDictionary[int, "CaptureStream"]] = WeakValueDictionary()

    def __init__(self, device: torch.device) -> None:
        for attempt in range(2 * _POOLED_STREAMS):
            if attempt == _POOLED_STREAMS:
                gc.collect()  # A closed engine's graphs may still hold their streams.
            self.stream = torch.cuda.Stream(device)
            if self._taken.setdefault(self.stream.cuda_stream, self) is self:
                return
        raise ValueError("too many engines hold CUDA graphs in this process; close some, or pass enforce_eager")


@dataclass
class _Recording:
    graph: torch.cuda.CUDAGraph
    captured_on: CaptureStream  # The stream stays taken for as long as the graph lives.

    def __call__(self) -> None:
        self.graph.replay()


def cuda_recorder(device: torch.device) -> Recorder:
    pool = torch.cuda.graph_pool_handle()
    own = CaptureStream(device)

    def record(run: Replay) -> Replay:
        # Nothing can compile during a capture. This run is not on the capture's stream, so that the capture allocates
        # cuBLAS's workspace, in the graphs' pool: elsewhere torch.compile could free it (pytorch#192061).
        run()
        graph = torch.cuda.CUDAGraph()
        # Collecting an old graph would spoil the capture. With thread_local, other threads may go on using CUDA.
        with no_collection(), torch.cuda.graph(graph, pool=pool, stream=own.stream, capture_error_mode="thread_local"):
            run()
        return _Recording(graph, own)

    return record


class Shape(NamedTuple):
    """The most that a graph's batch can hold."""

    tokens: int
    requests: int
    query_len: int


def launch_bound_tokens(config: ModelConfig) -> int:
    """The most tokens that are worth a graph. With more, launches keep ahead of the device, and padding would cost."""
    layer_parameters = config.unquantised().layer_bytes // config.dtype.itemsize
    tokens = _LAUNCH_BOUND_FLOPS / (2 * layer_parameters)
    return min(_MOST_TOKENS, 128 * math.ceil(tokens / 128))


def token_counts(most: int) -> list[int]:
    """The sizes to capture, up to `most`. They are so close that padding is at most 7 tokens, or an eighth."""
    counts = [1, 2, 4, 8]
    while counts[-1] < most:
        power_of_two = 2 ** (counts[-1].bit_length() - 1)
        counts.append(counts[-1] + max(8, power_of_two // 8))
    return [count for count in counts if count < most] + [most]


class Graphs:
    def __init__(
        self,
        forward: Callable[[Tensor, Tensor, Sequence[Batch]], None],
        like_hidden: Tensor,
        max_requests: int,
        max_tokens: int,
        query_lens: Iterable[int],
        table_widths: Sequence[int],
        record: Recorder,
    ) -> None:
        """`forward` takes token ids, and a residual stream to update in place, which all graphs share."""
        device = like_hidden.device
        lengths = sorted({min(length, max_tokens) for length in (*query_lens, max_tokens)})
        self._series: dict[int, list[Shape]] = {}  # by query length, shortest first
        for shorter, length in pairwise([0, *lengths]):
            counts = (count for count in token_counts(min(max_tokens, max_requests * length)) if count > shorter)
            self._series[length] = [Shape(count, min(count, max_requests), min(count, length)) for count in counts]
        self.hidden = like_hidden.new_zeros(max_tokens, like_hidden.shape[1])
        capacity = packed_size(max_tokens, min(max_requests, max_tokens), table_widths)
        self.packed = torch.zeros(capacity, dtype=torch.int32, device=device)
        self._graphs: dict[Shape, tuple[Tensor, Replay]] = {}
        # The largest shape is captured first, so that the others fit in the memory that it leaves in their pool.
        for shape in sorted((shape for series in self._series.values() for shape in series), reverse=True):
            # The batch is all padding, which touches no KV.
            only_padding = pack_batch([], [1] * len(table_widths), shape.tokens, shape.requests)
            self.load(on_host(only_padding, device))
            ids, batches = view_batch(self.packed, len(table_widths), *shape)
            self._graphs[shape] = ids, record(partial(forward, ids, self.hidden[: shape.tokens], batches))

    def shape_for(self, tokens: int, requests: int, longest_query: int) -> Shape | None:
        """The smallest captured shape that holds such a batch."""
        series = next((series for length, series in self._series.items() if length >= longest_query), [])
        index = bisect_left(series, (tokens,))
        return series[index] if index < len(series) and series[index].requests >= requests else None

    def load(self, packed: Tensor) -> None:
        """Uploads what `pack_batch` wrote to the buffer that every graph reads."""
        self.packed[: len(packed)].copy_(packed, non_blocking=True)

    def __getitem__(self, shape: Shape) -> tuple[Tensor, Replay]:
        """The static token ids of a shape, and its replay."""
        return self._graphs[shape]
