"""A card's time for a stage's work. A kernel takes the longer of its bytes and its arithmetic, plus its launch."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from runtime.executor.emulated.card import Card
from runtime.executor.emulated.counting import CountingKernels, Recording, matmul
from runtime.kernels.interface import Batch
from runtime.model.decoder import Stage
from runtime.model.kv_cache import CacheLayout, KVCache
from runtime.model.sharding import ShardedStage

Lengths = NDArray[np.int64]  # one for each request

# The loop of layers is recorded. The small kernels that torch launches around it are counted here.
_HEAD_KERNELS = 4  # a norm, a selection of rows, and two copies
_SPREADING_KERNELS = 2  # that put a draft vocabulary's logits among those of all tokens
_CANDIDATE_KERNELS = 16  # with which shards sample among their candidates
_PROBABILITY_KERNELS = 4  # that select a draft's probability
_LOGPROB_KERNELS = 6  # that select a draft's logprob. There are as many passes over the logits
_PENALTY_KERNELS = 4
_ROUND_KERNELS, _ROUND_KERNELS_A_DRAFT = 59, 17  # with which a whole round finds its positions, slots and noise
_SECTOR_BYTES = 32  # the least that a scattered access moves


class Cost(NamedTuple):
    seconds: float = 0.0  # of the card's time
    launches: int = 0

    def plus(self, other: "Cost", times: int = 1) -> "Cost":
        return Cost(self.seconds + times * other.seconds, self.launches + times * other.launches)


class Roofline:
    """Records a stage's real loop of layers once, and prices that recording for any batch.

    The stage must have been loaded from `WeightShapes` onto `CountingKernels`.
    """

    def __init__(self, card: Card, stage: Stage, layout: CacheLayout) -> None:
        assert isinstance(stage.kernels, CountingKernels)
        self._card = card
        self._stage = stage
        self._shards = stage.kernels.size if isinstance(stage, ShardedStage) else 1
        self._measured = card.curve_of(stage.config)
        self._measured_share = len(stage.layers) / stage.config.layers / self._shards
        self._stream_bytes = stage.config.hidden_size * stage.config.dtype.itemsize  # of a row
        self._own_logit_bytes = stage.config.vocab_size * torch.float32.itemsize  # of a row, on this shard
        self._logit_bytes = self._shards * self._own_logit_bytes
        self._small_kernel = self._kernel(0)

        nothing = torch.empty(0, dtype=torch.int32)
        empty = nothing, nothing, nothing, nothing, nothing, nothing
        batches = [Batch(*empty, max_query_len=0, group=group) for group in range(len(layout.groups))]
        cache = KVCache(layout, torch.empty(0, *layout.block.block_shape, dtype=layout.block.dtype))
        layer_caches = [cache.of_layer(layer) for layer in stage.layer_numbers]
        self.recording = stage.kernels.recording = Recording()
        stage.forward(stage.new_hidden(0), batches, layer_caches)

    def _kernel(self, bytes_moved: float, operations: float = 0) -> Cost:
        return Cost(self._card.kernel_seconds(bytes_moved, operations), 1)

    def _recorded_kernels(self, rows: int, query_lens: Lengths, kv_lens: Lengths) -> Cost:
        seconds = 0.0
        launches = 0
        for kernel, count in self.recording.kernels.items():
            if rows < kernel.least_rows:
                continue
            weights_read = 1 - (1 - kernel.weight_share) ** rows  # if a router has no favourite experts
            bytes_moved = rows * kernel.row_bytes + weights_read * kernel.weight_bytes
            operations = rows * kernel.row_operations
            if kernel.request_bytes:
                bytes_moved += int(np.count_nonzero(query_lens)) * kernel.request_bytes
            if kernel.key_bytes:
                keys = np.minimum(kv_lens, kernel.window + query_lens) if kernel.window else kv_lens
                bytes_moved += float(keys.sum()) * kernel.key_bytes
                operations += float(query_lens @ (keys - (query_lens - 1) / 2)) * kernel.pair_operations
            seconds += count * self._card.kernel_seconds(bytes_moved, operations)
            launches += count
        return Cost(seconds, launches)

    def _all_reduce(self, size: int) -> Cost:
        """The cost of a ring all-reduce of `size` bytes."""
        return Cost(self._card.link_seconds(2 * (self._shards - 1) / self._shards * size), 1)

    def forward(self, rows: int, query_lens: Lengths, kv_lens: Lengths) -> Cost:
        """The cost of the layers. `rows` includes a graph's padding."""
        total = self._recorded_kernels(rows, query_lens, kv_lens)
        if self._measured:
            total = Cost(self._measured(int(query_lens.sum())) * self._measured_share, total.launches)
        for row_bytes, count in self.recording.all_reduces.items():
            adding_to_the_stream = self._kernel(3 * rows * row_bytes)
            total = total.plus(self._all_reduce(rows * row_bytes).plus(adding_to_the_stream), count)
        return total

    def _unless_measured(self, cost: Cost) -> Cost:
        """A measured forward already includes its embedding and its sampling, so those cost only their launches."""
        return Cost(0, cost.launches) if self._measured else cost

    def embedding(self, rows: int) -> Cost:
        cost = self._unless_measured(self._kernel(2 * rows * self._stream_bytes))
        return cost.plus(self._all_reduce(rows * self._stream_bytes)) if self._shards > 1 else cost

    def head(self, rows: int) -> Cost:
        stage = self._stage
        assert stage.head is not None
        head = matmul(stage.head, stage.config.hidden_size, stage.config.dtype.itemsize)
        cost = self._kernel(head.weight_bytes + rows * head.row_bytes, rows * head.row_operations)
        if stage.head_tokens is not None:
            cost = cost.plus(self._kernel(rows * self._own_logit_bytes), _SPREADING_KERNELS)
        return self._unless_measured(cost.plus(self._small_kernel, _HEAD_KERNELS))

    def sampling(self, rows: int, whole_rows: int = 0) -> Cost:
        """The cost of sampling `rows` tokens. The shards exchange whole logits for `whole_rows` of them."""
        one_pass = self._kernel(rows * self._logit_bytes)
        cost = self._unless_measured(one_pass)
        if self._shards == 1:
            return cost
        exchange = Cost(self._card.link_seconds(whole_rows * (self._logit_bytes - self._own_logit_bytes)), 1)
        return cost.plus(one_pass, 3).plus(self._small_kernel, _CANDIDATE_KERNELS).plus(exchange)

    def probabilities(self, rows: int) -> Cost:
        """The cost of a drafter's probabilities. Their softmax reads the logits twice and writes them once."""
        softmax = self._kernel(3 * rows * self._own_logit_bytes)
        return self._unless_measured(softmax.plus(self._small_kernel, _PROBABILITY_KERNELS))

    def penalties(self, rows: int, seen: int) -> Cost:
        """The cost of clearing the counts, and of four scattered accesses for each of the `seen` tokens."""
        counting = self._kernel(rows * self._logit_bytes).plus(self._kernel(4 * _SECTOR_BYTES * seen))
        return counting.plus(self._small_kernel, _PENALTY_KERNELS)

    def round_bookkeeping(self, for_a_draft: bool) -> Cost:
        """The cost of a whole round's work on its integers: for one drafting step, or for the rest of the round."""
        return Cost().plus(self._small_kernel, _ROUND_KERNELS_A_DRAFT if for_a_draft else _ROUND_KERNELS)

    def around_an_adapter(self, rows: int, drafts: int) -> Cost:
        """The cost of an adapter's input matmul with its norm and its sum, and of its drafts' logprobs."""
        hidden = self._stage.config.hidden_size
        cost = self._kernel((hidden + 2 * rows) * self._stream_bytes, 2 * rows * hidden * hidden)
        cost = cost.plus(self._kernel(3 * rows * self._stream_bytes), 2)
        return cost.plus(self._kernel(drafts * self._logit_bytes).plus(self._small_kernel), _LOGPROB_KERNELS)
