"""Spexis's drafting adapter and length predictor, as they run on a first stage.

    x = h + linear(norm(h));  x = decoder_layer(x);  draft logits = frozen_head(norm(x))

The paper's adapter has only the attention half of the layer.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.errors import NO_TOKEN
from runtime.kernels import Norm
from runtime.model.chunk import LENGTH_THRESHOLDS, Chunk, EarlyDraft
from runtime.model.decoder import Stage
from runtime.model.runner import Runner
from runtime.model.weights import Weights

PREDICTOR_WIDTH = 512


def predictor_shapes(hidden_size: int) -> list[tuple[int, int]]:
    width = PREDICTOR_WIDTH
    return [(width, hidden_size + 2), (width, width), (len(LENGTH_THRESHOLDS), width)]


def length_inputs(hidden: Tensor, counts: Tensor) -> Tensor:
    """The first stage's output, and `counts`: [rows, 2] the tokens of the prompt, and of the answer so far.

    The paper has no counts. A hidden state holds them only vaguely.
    """
    return torch.cat([F.rms_norm(hidden.float(), hidden.shape[-1:]), (counts.clamp(0, 1024) + 4).log()], dim=1)


def length_logits(x: Tensor, layers: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """[rows, thresholds]: whether the answer ends within that many tokens."""
    for weight, bias in layers[:-1]:
        x = F.gelu(F.linear(x, weight, bias))
    return F.linear(x, *layers[-1])


class AdapterLayer:
    """Its weights, on the kernels of `stage`, whose head it shares. Training runs this on the reference kernels."""

    def __init__(self, stage: Stage, weights: Weights, like_layer: int) -> None:
        config, self._kernels = stage.config, stage.kernels
        self._norm = Norm(weights.read("input_norm.weight", (config.hidden_size,)).float(), config.norm_eps)
        self._linear = stage.kernels.pack(weights.read("input.weight", (config.hidden_size, config.hidden_size)))
        layer = stage.load_layer(weights, "layer", config.kinds[like_layer])
        self.stage = stage.with_layers([layer], stage.load_norm(weights, "norm.weight"))

    def inputs(self, exit_hidden: Tensor) -> Tensor:
        return exit_hidden + self._kernels.linear(exit_hidden, self._linear, self._norm)


class Adapter:
    """Its `cache` is one more layer of the first stage's, so it has the same block tables and is swapped with them."""

    def __init__(self, first: Stage, cache: Tensor, weights: Weights, like_layer: int, predicts_length: bool) -> None:
        self._layer, config = AdapterLayer(first, weights, like_layer), first.config
        self.runner = Runner(self._layer.stage, cache)
        self._predictor = [
            (
                weights.read(f"length.{index}.weight", shape).float(),
                weights.read(f"length.{index}.bias", shape[:1]).float(),
            )
            for index, shape in enumerate(predictor_shapes(config.hidden_size) if predicts_length else [])
        ]

    def forward(self, chunks: Sequence[Chunk], exit_hidden: Tensor) -> Tensor:
        return self.runner.forward(chunks, hidden=self._layer.inputs(exit_hidden))

    def draft(self, chunks: Sequence[Chunk], exit_hidden: Tensor) -> list[EarlyDraft | None]:
        """One for each chunk that samples."""
        # One draft, for the last row, on the target's own noise.
        wanted = [
            chunk._replace(
                sampled=min(chunk.sampled, 1), scored=(), rule=chunk.rule._replace(logprobs=0, prompt_logprobs=None)
            )
            for chunk in chunks
        ]
        hidden = self.forward(wanted, exit_hidden)
        samples = self.runner.sample(hidden, wanted).send()
        lengths: list[list[float]] = [[] for _ in chunks]
        if self._predictor:
            last_rows = torch.tensor([len(chunk.tokens) for chunk in chunks]).cumsum(0) - 1
            counts = torch.tensor([(chunk.rule.prompt_len, chunk.end - chunk.rule.prompt_len) for chunk in chunks])
            inputs = length_inputs(exit_hidden[last_rows.to(hidden.device)], counts.to(hidden.device))
            lengths = length_logits(inputs, self._predictor).sigmoid().tolist()
        draws, _ = samples.read()
        return [
            EarlyDraft(draw.tokens[0], draw.scores[0].logprob, scores)
            if draw.tokens and draw.tokens[0] != NO_TOKEN
            else None
            for draw, scores in zip(draws, lengths, strict=True)
        ]
