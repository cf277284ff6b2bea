"""A card's time for a model's work. A kernel takes the longer of its bytes and its arithmetic, plus its launch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime.executor.emulated.card import Card
from runtime.kernels.interface import CELL_POSITIONS
from runtime.kernels.quantised import WeightFormat
from runtime.model.config import LayerKind, ModelConfig
from runtime.model.sharding import shard_config

Lengths = NDArray[np.int64]
_SAMPLING_KERNELS = 4  # around the head and the sampler: a norm, a selection of rows, two copies
_CANDIDATE_KERNELS = 16
_SPREADING_KERNELS = 2  # that put a shortlist's logits among all the tokens
_RATING_KERNELS = 4
_ROUND_KERNELS, _ROUND_KERNELS_A_DRAFT = 59, 17
_SCORING_PASSES = 6  # over the logits, reads and writes together
_SECTOR_BYTES = 32


class Cost(NamedTuple):
    seconds: float = 0.0  # of the card
    launches: int = 0

    def plus(self, other: "Cost", times: int = 1) -> "Cost":
        return Cost(self.seconds + times * other.seconds, self.launches + times * other.launches)


def between_forwards(card: Card, depth: int) -> Cost:
    """A whole round's work on its integers."""
    kernels = _ROUND_KERNELS + depth * _ROUND_KERNELS_A_DRAFT
    return Cost(kernels * card.kernel_seconds(0), kernels)


class Roofline:
    """For one shard of some layers. The kernels are those that the Triton back end launches."""

    def __init__(self, card: Card, config: ModelConfig, kinds: Sequence[LayerKind], shards: int) -> None:
        self._card = card
        self._own = shard_config(config, shards)
        self._shards = shards
        alike = [kind._replace(rope=None) for kind in kinds]  # which does not change a layer's cost
        self._kinds = [(kind, alike.count(kind)) for index, kind in enumerate(alike) if alike.index(kind) == index]
        self._layers = len(kinds)
        self._measured = card.curve_of(config)
        self._measured_share = len(kinds) / config.layers / shards
        self._element = config.dtype.itemsize
        self._kv_elements = self._own.kv_layout(1, 1).token_bytes / self._element  # as many as have a token's bytes

    def _kernel(self, elements: float, operations: float = 0) -> Cost:
        return Cost(self._card.kernel_seconds(elements * self._element, operations), 1)

    def _product(
        self, rows: float, inputs: int, outputs: int, format: WeightFormat | None = None, matrices: float = 1
    ) -> Cost:
        """Codes are unpacked to floats, so they save bytes and no arithmetic."""
        weights = matrices * self._own.matrix_bytes(format, outputs, inputs) / self._element
        return self._kernel(weights + rows * (inputs + outputs), 2 * rows * inputs * outputs)

    def _attention(self, query_lens: Lengths, kv_lens: Lengths, window: int) -> Cost:
        own = self._own
        keys = np.minimum(kv_lens, window + query_lens) if window else kv_lens
        pairs = float((query_lens * (keys - (query_lens - 1) / 2)).sum())  # of a query and a key that it sees
        return self._kernel(self._kv_elements * float(keys.sum()), 4 * pairs * own.sizes["queries"])

    def _attention_block(self, rows: int, query_lens: Lengths, kv_lens: Lengths, kind: LayerKind) -> list[Cost]:
        own, format = self._own, kind.formats.get("k")
        hidden = own.hidden_size
        queries = own.sizes["queries"]
        keys = own.sizes["keys"]
        gating = [self._product(rows, hidden, queries, format), self._kernel(3 * rows * queries)]
        return [
            self._product(rows, hidden, queries + 2 * keys, format),
            self._kernel(2 * rows * (queries + 2 * keys)),  # rotating, and storing KV
            self._attention(query_lens, kv_lens, kind.window),
            self._kernel(0),  # merging its parts
            *(gating if "gated_q" in own.names else ()),
            self._product(rows, queries, hidden, kind.formats.get("attention_out")),
        ]

    def _delta_block(self, rows: int, requests: int, kind: LayerKind) -> list[Cost]:
        """Each request reads a state and, on average, half a cell's log."""
        own, format_of = self._own, kind.formats.get
        assert own.delta
        hidden = own.hidden_size
        keys = own.sizes["delta_keys"]
        values = own.sizes["delta_values"]
        of_a_head = own.delta.head_state * 4 / self._element + own.delta.record * CELL_POSITIONS / 2
        return [
            self._product(rows, hidden, 2 * (keys + values), format_of("delta_q")),
            self._product(rows, hidden, 2 * own.delta.value_heads),
            self._kernel(requests * own.delta.value_heads * of_a_head + rows * (2 * keys + 3 * values)),
            self._product(rows, values, hidden, format_of("delta_out")),
        ]

    def _mlp(self, rows: int, inner: int, gate_up: WeightFormat | None, down: WeightFormat | None) -> list[Cost]:
        hidden = self._own.hidden_size
        gating = [self._kernel(3 * rows * inner)] * (rows > 16)  # on fewer, the product takes it in
        return [self._product(rows, hidden, 2 * inner, gate_up), *gating, self._product(rows, inner, hidden, down)]

    def _feed_forward(self, rows: int, kind: LayerKind) -> list[Cost]:
        own, hidden, format_of = self._own, self._own.hidden_size, kind.formats.get
        if not kind.sparse:
            return self._mlp(rows, own.intermediate_size, format_of("gate"), format_of("down"))
        shared = []
        if inner := own.shared_expert_size:
            shared = self._mlp(rows, inner, format_of("shared_gate"), format_of("shared_down"))
            shared += [self._product(rows, hidden, 1), self._kernel(2 * rows * inner)]
        read = own.experts * (1 - (1 - own.chosen_experts / own.experts) ** rows)  # if the router has no favourites
        choices = rows * own.chosen_experts
        return [
            self._product(rows, hidden, own.experts),
            *[self._kernel(choices)] * 2,
            self._product(choices, hidden, 2 * own.expert_size, format_of("expert_gate"), read),
            self._product(choices, own.expert_size, hidden, format_of("expert_down"), read),
            self._kernel(choices * hidden),
            *shared,
        ]

    def _all_reduce(self, rows: int) -> Cost:
        size = rows * self._own.hidden_size * self._element
        return Cost(self._card.link_seconds(2 * (self._shards - 1) / self._shards * size), 1)

    def forward(self, rows: int, query_lens: Lengths, kv_lens: Lengths) -> Cost:
        """`rows` includes a graph's padding."""
        hidden, total = self._own.hidden_size, Cost()
        for kind, count in self._kinds:
            norms = [self._kernel(2 * rows * hidden)] * 2 * (rows > 1)
            if kind.recurrent:
                mixer = self._delta_block(rows, int(np.count_nonzero(query_lens)), kind)
            else:
                mixer = self._attention_block(rows, query_lens, kv_lens, kind)
            for cost in (*norms, *mixer, *self._feed_forward(rows, kind)):
                total = total.plus(cost, count)
        if self._measured:
            total = Cost(self._measured(int(query_lens.sum())) * self._measured_share, total.launches)
        if self._shards > 1:
            total = total.plus(self._all_reduce(rows).plus(self._kernel(3 * rows * hidden)), 2 * self._layers)
        return total

    def _beside_the_curve(self, cost: Cost) -> Cost:
        """A measured forward includes its sampling."""
        return Cost(0, cost.launches) if self._measured else cost

    def embedding(self, rows: int) -> Cost:
        cost = self._beside_the_curve(self._kernel(2 * rows * self._own.hidden_size))
        return cost.plus(self._all_reduce(rows), self._shards > 1)

    def _over_logits(self, rows: int) -> Cost:
        """One pass over a shard's."""
        return Cost(self._card.kernel_seconds(4 * rows * self._own.vocab_size), 1)

    def rating(self, rows: int) -> Cost:
        """The probabilities of a drafter's draws: a softmax, which reads twice and writes once, and a selection."""
        return self._beside_the_curve(self._over_logits(3 * rows).plus(self._kernel(0), _RATING_KERNELS))

    def head(self, rows: int) -> Cost:
        own = self._own
        product = self._product(rows, own.hidden_size, own.covered_tokens, own.head_format)
        if own.draft_head_bytes:
            product = product.plus(self._over_logits(rows), _SPREADING_KERNELS)
        return self._beside_the_curve(product.plus(self._kernel(0), _SAMPLING_KERNELS))

    def sampling(self, rows: int, whole_rows: int) -> Cost:
        """`whole_rows` are those whose logits the shards exchange."""
        vocab, shards = self._own.vocab_size * self._shards, self._shards
        one_pass = Cost(self._card.kernel_seconds(4 * rows * vocab), 1)
        cost = self._beside_the_curve(one_pass)
        if shards > 1:
            exchange = Cost(self._card.link_seconds(4 * whole_rows * vocab * (shards - 1) / shards), 1)
            cost = cost.plus(one_pass, 3).plus(self._kernel(0), _CANDIDATE_KERNELS).plus(exchange)
        return cost

    def penalties(self, rows: int, seen: int) -> Cost:
        """Clearing the counts; then for each token that was seen, four scattered accesses."""
        clearing = Cost(self._card.kernel_seconds(4 * rows * self._own.vocab_size * self._shards), 1)
        return clearing.plus(Cost(self._card.kernel_seconds(4 * _SECTOR_BYTES * seen), 1)).plus(self._kernel(0), 4)

    def around_an_adapter(self, rows: int, drawn: int) -> Cost:
        """Its input map, and the logprobs of its drafts."""
        hidden = self._own.hidden_size
        vocab = self._own.vocab_size * self._shards
        input_map = self._product(rows, hidden, hidden).plus(self._kernel(3 * rows * hidden), 2)
        return input_map.plus(Cost(self._card.kernel_seconds(4 * drawn * vocab), 1), _SCORING_PASSES).plus(
            self._kernel(0), 6
        )
