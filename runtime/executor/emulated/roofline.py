"""A card's time for a stage's work: the sum of its kernels, each priced by its bytes and its arithmetic."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from runtime.executor.emulated.card import DECODE_ATTENTION, FP8_MATMUL, MATMUL, PREFILL_ATTENTION, Card
from runtime.executor.emulated.counting import AttentionKernel, CountingKernels, Kernel, Recording, matmul
from runtime.kernels.interface import Batch
from runtime.model.decoder import Stage
from runtime.model.drafters.dflash import DFlashStage
from runtime.model.drafters.features import Fusion
from runtime.model.kv_cache import CacheLayout, KVCache
from runtime.model.sharding import ShardedStage

Lengths = NDArray[Any]  # one for each request

_ATTENTION_LAUNCHES = 2  # attending, and merging the splits
_ATTENTION_TILE_ROWS = 128  # A tile has this many queries, over all the heads that share a KV head.
_MOST_DECODE_QUERIES = 32  # A request with more is priced as prefill.
# The loop of layers is recorded. The small kernels that torch launches around it are counted here.
_HEAD_KERNELS = 4  # a norm, a selection of rows, and two copies
_SPREADING_KERNELS = 2  # These put a draft vocabulary's logits among those of all tokens.
_CANDIDATE_KERNELS = 16  # With these, shards sample among their candidates.
_PROBABILITY_KERNELS = 4  # These select a draft's probability.
_LOGPROB_KERNELS = 6  # These select a draft's logprob, beside as many passes over the logits.
_PENALTY_KERNELS = 4
_RANKING_KERNELS = 10  # These leave a draft out of the ranking, and select the guesses.
_RUNNER_UP_KERNELS = 3  # These take a token out of the logits.
ROUND_KERNELS = 59  # With these, a whole round finds its positions, slots and noise.
ROUND_KERNELS_A_DRAFT = 17  # Each of a whole round's drafting steps adds these.
ROUND_KERNELS_A_BLOCK = 47  # A block drafter's one step adds these instead.
_STORING_KERNELS = 8  # These find the slots to which a head's features are written.
_GATHERING_KERNELS = 3  # These find the slots from which a head's features are read.

_SECTOR_BYTES = 32  # the least that a scattered access moves


class Cost(NamedTuple):
    seconds: float = 0.0  # the card's time
    launches: int = 0
    all_reduce_seconds: float = 0.0  # the part of `seconds` in which shards sum

    def plus(self, other: "Cost", times: int = 1) -> "Cost":
        return Cost(
            self.seconds + times * other.seconds,
            self.launches + times * other.launches,
            self.all_reduce_seconds + times * other.all_reduce_seconds,
        )


class Requests(NamedTuple):
    """The requests of a forward. A plan gives each shape once, with a count that need not be whole."""

    query_lens: Lengths
    kv_lens: Lengths
    counts: Lengths

    @classmethod
    def each_of(cls, query_lens: Lengths, kv_lens: Lengths) -> "Requests":
        """A graph's padding has no queries, and does not count."""
        return cls(query_lens, kv_lens, np.minimum(query_lens, 1.0))


def attention_work(kernel: AttentionKernel, query_lens: Lengths, kv_lens: Lengths) -> Lengths:
    """Each request's bytes, operations and tiles, [3, requests]. A query sees the keys before it, up to a window."""
    width = kernel.heads * kernel.head_dim
    window = kernel.window or np.inf
    keys = np.minimum(kv_lens, window + query_lens - 1)
    most_seen = np.minimum(kv_lens, window)
    seeing_fewer = np.maximum(most_seen - (kv_lens - query_lens) - 1, 0)
    pairs = query_lens * most_seen - seeing_fewer * (seeing_fewer + 1) / 2
    tiles = kernel.kv_heads * np.ceil(query_lens * (kernel.heads / kernel.kv_heads / _ATTENTION_TILE_ROWS))
    bytes_moved = keys * kernel.key_bytes + query_lens * (2 * width * kernel.itemsize)
    operations = pairs * (4 * width)
    return np.array([bytes_moved, operations, tiles])


def kernel_work(kernel: Kernel, rows: Any) -> tuple[Any, Any, Any]:
    """The bytes, operations and steps of a kernel on a number of rows, or on each of an array of them."""
    weights_read = 1 - (1 - kernel.weight_share) ** rows  # if a router has no favourite experts
    bytes_moved = rows * kernel.row_bytes + weights_read * kernel.weight_bytes
    return bytes_moved, rows * kernel.row_operations, kernel.steps + rows * kernel.row_steps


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
        # These three are a row's bytes: in the residual stream, in this shard's logits, and in all shards' logits.
        self._stream_bytes = stage.config.hidden_size * stage.config.dtype.itemsize
        self._own_logit_bytes = stage.config.vocab_size * torch.float32.itemsize
        self._logit_bytes = self._shards * self._own_logit_bytes
        self._small_kernel = self._kernel(0)

        nothing = torch.empty(0, dtype=torch.int32)
        empty = nothing, nothing, nothing, nothing, nothing, nothing
        self.batches = [Batch(*empty, max_query_len=0, group=group) for group in range(len(layout.groups))]
        cache = KVCache(layout, torch.empty(0, *layout.block.block_shape, dtype=layout.block.dtype))
        self.layer_caches = [cache.of_layer(layer) for layer in stage.layer_numbers]
        self.recording = self._record(
            partial(stage.forward, stage.new_hidden(0), self.batches, self.layer_caches, tokens=nothing)
        )

    def _record(self, work: Callable[[], object]) -> Recording:
        assert isinstance(self._stage.kernels, CountingKernels)
        recording = self._stage.kernels.recording = Recording()
        work()
        return recording

    def _kernels_of(self, recording: Recording, rows: float, requests: float = 0) -> Cost:
        total = Cost()
        for kernel, count in recording.kernels.items():
            if math.ceil(rows) in kernel.rows:
                total = total.plus(self._priced(kernel, rows, requests), count)
        return total

    def fusing(self, fusion: Fusion) -> Callable[[float], Cost]:
        """The cost, by rows, of making a head's features after a forward: copying the taps, fusing, and storing."""
        taps = len(fusion.recipe.taps)
        recording = self._record(lambda: fusion([self._stage.new_hidden(0)] * taps))

        def cost(rows: float) -> Cost:
            copies = Cost().plus(self._kernel(2 * rows * self._stream_bytes), 2 * taps + 2)
            return self._kernels_of(recording, rows).plus(copies).plus(self._small_kernel, _STORING_KERNELS)

        return cost

    def reading(self) -> Callable[[float], Cost]:
        """The cost, by rows, of a head's taking features from their store; and in DFlash, of caching their KV."""
        stage = self._stage
        recording = Recording()
        if isinstance(stage, DFlashStage):
            recording = self._record(
                lambda: stage.store_context(stage.new_hidden(0), self.batches[0], self.layer_caches)
            )

        def cost(rows: float) -> Cost:
            gathering = self._kernel(2 * rows * self._stream_bytes).plus(self._small_kernel, _GATHERING_KERNELS)
            return self._kernels_of(recording, rows).plus(gathering)

        return cost

    def _kernel(self, bytes_moved: float, operations: float = 0) -> Cost:
        return Cost(self._card.kernel_seconds(bytes_moved, operations), 1)

    def _priced(self, kernel: Kernel, rows: float, requests: float = 0) -> Cost:
        bytes_moved, operations, steps = kernel_work(kernel, rows)
        bytes_moved += requests * kernel.request_bytes
        fits = self._card.kernels
        kind = MATMUL if kernel.kind == FP8_MATMUL and FP8_MATMUL not in fits else kernel.kind
        if kind is not None and kind in fits:
            seconds = self._card.fitted_seconds(kind, (bytes_moved, operations, steps), kernel.launches)
        else:
            seconds = self._card.kernel_seconds(bytes_moved, operations, kernel.launches)
        return Cost(seconds, kernel.launches)

    def _attention(self, kernel: AttentionKernel, requests: Requests) -> Cost:
        """One launch serves prefill and decoding, so a batch with both pays one latency."""
        work = attention_work(kernel, requests.query_lens, requests.kv_lens)
        card = self._card
        if not (DECODE_ATTENTION in card.kernels and PREFILL_ATTENTION in card.kernels):
            bytes_moved, operations, _ = (work @ requests.counts).tolist()
            return Cost(card.kernel_seconds(bytes_moved, operations, _ATTENTION_LAUNCHES), _ATTENTION_LAUNCHES)
        decoding = requests.counts * (requests.query_lens <= _MOST_DECODE_QUERIES)
        seconds = card.fitted_seconds(DECODE_ATTENTION, (work @ decoding).tolist(), launches=_ATTENTION_LAUNCHES)
        seconds += card.fitted_seconds(PREFILL_ATTENTION, (work @ (requests.counts - decoding)).tolist(), launches=0)
        return Cost(seconds, _ATTENTION_LAUNCHES)

    def _all_reduce(self, size: float) -> Cost:
        seconds = self._card.all_reduce_seconds(size, self._shards)
        return Cost(seconds, 1, seconds)

    def forward(self, rows: int, requests: Requests) -> Cost:
        """The cost of the layers. `rows` includes a graph's padding."""
        total = self._kernels_of(self.recording, rows, float(requests.counts.sum()))
        for attention, count in self.recording.attentions.items():
            total = total.plus(self._attention(attention, requests), count)
        if self._measured:
            live_rows = float(requests.query_lens @ requests.counts)
            total = Cost(self._measured(live_rows) * self._measured_share, total.launches)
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
        cost = self._priced(matmul(stage.head, stage.config.hidden_size, stage.config.dtype.itemsize), rows)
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

    def ranking(self, rows: int, count: int) -> Cost:
        """The cost of that many draws from a drafter's logits, each of which is then taken out of them."""
        draw = self._kernel(rows * self._own_logit_bytes).plus(self._small_kernel, _RUNNER_UP_KERNELS)
        around = self.probabilities(rows).plus(self._small_kernel, _RANKING_KERNELS)
        return self._unless_measured(around.plus(draw, count))

    def penalties(self, rows: int, seen: int) -> Cost:
        """The cost of clearing the counts, and of four scattered accesses for each of the `seen` tokens."""
        counting = self._kernel(rows * self._logit_bytes).plus(self._kernel(4 * _SECTOR_BYTES * seen))
        return counting.plus(self._small_kernel, _PENALTY_KERNELS)

    def round_bookkeeping(self, for_a_draft: bool) -> Cost:
        """The cost of a whole round's work on its integers: for one drafting step, or for the rest of the round."""
        drafting = ROUND_KERNELS_A_BLOCK if self._stage.config.draft_block else ROUND_KERNELS_A_DRAFT
        return Cost().plus(self._small_kernel, drafting if for_a_draft else ROUND_KERNELS)

    def around_an_adapter(self, rows: int, drafts: int) -> Cost:
        """The cost of an adapter's input matmul with its norm and its sum, and of its drafts' logprobs."""
        hidden = self._stage.config.hidden_size
        cost = self._kernel((hidden + 2 * rows) * self._stream_bytes, 2 * rows * hidden * hidden)
        cost = cost.plus(self._kernel(3 * rows * self._stream_bytes), 2)
        return cost.plus(self._kernel(drafts * self._logit_bytes).plus(self._small_kernel), _LOGPROB_KERNELS)
