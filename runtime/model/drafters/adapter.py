"""Spexis's drafting adapter and length predictor, as they run on a first stage.

    x = h + linear(norm(h));  x = decoder_layer(x);  draft logits = frozen_head(norm(x))

The paper's adapter has only the attention half of the layer.
"""

from array import array
from collections.abc import Callable, Collection, Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.kernels.interface import Norm
from runtime.model.chunk import LENGTH_THRESHOLDS, Chunk, EarlyDrafts
from runtime.model.decoder import Stage
from runtime.model.drafters.vocabulary import draft_vocabulary_for
from runtime.model.kv_cache import KVCache
from runtime.model.loading.checkpoint import TABLES
from runtime.model.loading.weights import Weights
from runtime.model.runner import Runner
from runtime.model.staging import Download, upload
from runtime.paged_kv.groups import without_copies

PREDICTOR_WIDTH = 512


def predictor_shapes(hidden_size: int) -> list[tuple[int, int]]:
    """The length predictor's matrices. The first reads `length_inputs`."""
    width = PREDICTOR_WIDTH
    return [(width, hidden_size + 2), (width, width), (len(LENGTH_THRESHOLDS), width)]


def length_inputs(hidden: Tensor, counts: Tensor) -> Tensor:
    """The length predictor's input: the first stage's output, and the lengths of the prompt and the answer so far.

    `counts` is [rows, 2]. The paper does not give the predictor these lengths, but a hidden state holds them vaguely.
    """
    normed = F.rms_norm(hidden.float(), hidden.shape[-1:])
    log_counts = (counts.clamp(0, 1024) + 4).log()
    return torch.cat([normed, log_counts], dim=1)


def length_logits(x: Tensor, layers: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """Returns [rows, thresholds] logits of whether the answer ends within each of `LENGTH_THRESHOLDS`."""
    for weight, bias in layers[:-1]:
        x = F.gelu(F.linear(x, weight, bias))
    return F.linear(x, *layers[-1])


class AdapterLayer:
    """An adapter's weights, on the kernels of `stage`, whose head it shares. Training uses the reference kernels."""

    def __init__(self, stage: Stage, weights: Weights, like_layer: int) -> None:
        config = stage.config
        self._norm = Norm(weights.read("input_norm.weight", (config.hidden_size,)).float(), config.norm_eps)
        self._linear = stage.kernels.pack(weights.read("input.weight", (config.hidden_size, config.hidden_size)))
        layer = stage.load_layer(weights, "layer", stage.whole_config.kinds[like_layer].as_adapter())
        self.stage = stage.for_adapter(layer, stage.load_norm(weights, "norm.weight"))

    def inputs(self, exit_hidden: Tensor) -> Tensor:
        return exit_hidden + self.stage.kernels.linear(exit_hidden, self._linear, self._norm)


def one_draft_each(chunks: Sequence[Chunk], logprobs: int | None) -> list[Chunk]:
    """The chunks, changed so that each samples at most its last row. They keep the target's noise."""
    wanted = []
    for tokens, start, blocks, sampled, rule, history, _, _, other_groups in chunks:
        rule = rule._replace(logprobs=logprobs, processed_logprobs=False, prompt_logprobs=None)
        other_groups = other_groups and without_copies(other_groups)
        wanted.append(Chunk(tokens, start, blocks, min(sampled, 1), rule, history, other_groups=other_groups))
    return wanted


class Adapter:
    """The adapter is one more layer in the first stage's cache, so its KV is shared and swapped with that stage's."""

    def __init__(
        self,
        first: Stage,
        cache: KVCache,
        weights: Weights,
        like_layer: int,
        predicts_length: bool,
        draft_vocab_size: int,
    ) -> None:
        self._layer = AdapterLayer(first, weights, like_layer)
        self.vocabulary = draft_vocabulary_for(self._layer.stage, draft_vocab_size, first.own_tokens)
        self.runner = Runner(self._layer.stage, cache)
        self._predictor: list[tuple[Tensor, Tensor]] = []
        for index, shape in enumerate(predictor_shapes(first.config.hidden_size) if predicts_length else []):
            weight = weights.read(f"length.{index}.weight", shape).float()
            self._predictor.append((weight, weights.read(f"length.{index}.bias", shape[:1]).float()))

    def target_changed(self, changed: Collection[str]) -> None:
        """Copies the draft vocabulary's rows again if the target's head may have changed."""
        if self.vocabulary and any(name in changed for name in TABLES):
            self.vocabulary.refresh()

    def forward(self, chunks: Sequence[Chunk], exit_hidden: Tensor) -> Tensor:
        return self.runner.forward(chunks, hidden=self._layer.inputs(exit_hidden))

    def draft(self, chunks: Sequence[Chunk], exit_hidden: Tensor) -> Callable[[], EarlyDrafts]:
        """Launches the adapter on the first stage's output, and returns a function that waits for its drafts."""
        wanted = one_draft_each(chunks, logprobs=0)
        if self.vocabulary:
            self.vocabulary.cover(token for chunk in chunks for token in chunk.tokens)
        samples = self.runner.sample(self.forward(wanted, exit_hidden), wanted).send()
        lengths = self._predict_lengths(wanted, exit_hidden) if self._predictor and len(samples.tokens) else None
        return lambda: EarlyDrafts(*samples.read_with_logprobs(), lengths.wait().tolist() if lengths else ())

    def _predict_lengths(self, chunks: Sequence[Chunk], exit_hidden: Tensor) -> Download:
        rows = array("i")  # for each chunk that samples: its last row, the prompt's length, and the answer's
        for chunk, end in zip(chunks, accumulate(len(chunk.tokens) for chunk in chunks), strict=True):
            if chunk.sampled:
                rows.extend((end - 1, chunk.rule.prompt_len, chunk.end - chunk.rule.prompt_len))
        last_rows, counts = upload(rows, exit_hidden.device).view(-1, 3).split([1, 2], dim=1)
        inputs = length_inputs(exit_hidden[last_rows[:, 0]], counts)
        return Download(length_logits(inputs, self._predictor).sigmoid())
