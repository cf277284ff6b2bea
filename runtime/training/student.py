"""The adapter being trained: the decoder's own loop of layers, on the differentiable reference kernels."""

import itertools
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.kernels.reference import ReferenceKernels
from runtime.model.chunk import Chunk
from runtime.model.config import ModelConfig
from runtime.model.decoder import Stage
from runtime.model.drafters.adapter import AdapterLayer
from runtime.model.kv_cache import LayerCache
from runtime.model.loading.checkpoint import FINAL_NORM
from runtime.model.loading.lora import open_weights
from runtime.model.loading.tensors import stored_tensors
from runtime.model.loading.weights import WHOLE, Part, Weights
from runtime.model.staging import pack_batch, upload, view_batch
from runtime.training.data import Answer

# A forward has at most this many rows of an answer, since the reference attention holds rows × keys scores a head.
PIECE_ROWS = 512
_RANDOM_NEGATIVES = 1536


def initial_weights(config: ModelConfig, weights: Weights, layer: int) -> dict[str, Tensor]:
    """A copy of one of the model's own later layers, behind a linear map that starts as the identity."""
    hidden = config.hidden_size
    tensors = {
        f"layer.{name}": weights.read(f"model.layers.{layer}.{name}", shape).float()
        for name, shape in stored_tensors(config, config.kinds[layer].as_adapter())
    }
    norm = weights.read(FINAL_NORM, (hidden,)).float()
    tensors["norm.weight"] = norm
    tensors["input_norm.weight"] = torch.ones_like(norm)
    tensors["input.weight"] = norm.new_zeros(hidden, hidden)
    return tensors


class Student(Weights):
    """The adapter in training. Set `weights` and `like_layer` before use.

    The student is the `Weights` that its own layer loads from, so that gradients reach its tensors.
    """

    def __init__(self, config: ModelConfig, load_format: str, device: torch.device) -> None:
        config = replace(config.unquantised(), dtype_name="float32")
        super().__init__(config, device)
        no_layers = range(config.layers, config.layers)
        self._stage = Stage(config, open_weights(config, load_format, device), ReferenceKernels(), no_layers)
        self.like_layer = 0
        self.weights: dict[str, Tensor] = {}

    def read(self, name: str, shape: tuple[int, ...], part: Part = WHOLE) -> Tensor:
        return self.weights[name][part]

    def _forward(self, adapter: AdapterLayer, answers: list[Answer], spans: list[range], cache: Tensor) -> Tensor:
        """Runs one span of each answer. The cache's blocks are single positions, answer after answer."""
        starts = itertools.accumulate((len(answer.hidden) for answer in answers), initial=0)
        chunks = [
            Chunk([0] * len(span), span.start, range(start, start + span.stop))
            for span, start in zip(spans, starts, strict=False)
        ]
        rows = torch.cat([answer.hidden[span.start : span.stop] for answer, span in zip(answers, spans, strict=True)])
        packed = upload(pack_batch(chunks, [1], len(rows), len(chunks)), self.device)
        _, batches = view_batch(packed, 1, len(rows), len(chunks), max(map(len, spans)))
        return adapter.stage.forward(adapter.inputs(rows.to(self.device).float()), batches, [LayerCache(0, cache)])

    def hidden(self, answers: list[Answer]) -> Tensor:
        """The adapter's normalised output at every position that predicts a token of an answer."""
        adapter = AdapterLayer(self._stage, self, self.like_layer)
        positions = sum(len(answer.hidden) for answer in answers)
        layout = self.config.kv_layout_of(self.like_layer, 1)
        cache = torch.zeros(positions, *layout.block_shape[1:], device=self.device)
        asked = [range(answer.first_row, len(answer.hidden)) for answer in answers]
        # Prompts give only keys and values. They run apart, so that the rest of their work needs no backward pass.
        for first in range(0, max(span.start for span in asked), PIECE_ROWS):
            pieces = [range(min(first, span.start), min(first + PIECE_ROWS, span.start)) for span in asked]
            self._forward(adapter, answers, pieces, cache)
        assert adapter.stage.final_norm
        return self._stage.kernels.rms_norm(self._forward(adapter, answers, asked, cache), adapter.stage.final_norm)

    @property
    def _head(self) -> Tensor:
        assert self._stage.head
        return self._stage.head.weights

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden * self.config.logit_scale @ self._head.T

    def loss(self, answers: list[Answer]) -> Tensor:
        """Cross-entropy against the full model's distribution.

        The whole head would cost several times the adapter, so the softmax runs over the tokens that the
        teacher names anywhere in the batch, and a random sample that is weighted to stand for the rest.
        """
        tokens = torch.cat([answer.top_tokens for answer in answers]).to(self.device)
        teacher = torch.cat([answer.top_logprobs for answer in answers]).to(self.device).float().softmax(1)
        named, columns = tokens.unique(return_inverse=True)
        is_unnamed = torch.ones(len(self._head), dtype=torch.bool, device=self.device)
        unnamed = is_unnamed.index_fill_(0, named.long(), False).nonzero()[:, 0]
        others = unnamed[torch.randperm(len(unnamed), device=self.device)[:_RANDOM_NEGATIVES]]
        log_weights = teacher.new_zeros(len(named) + len(others))
        log_weights[len(named) :] = torch.tensor(max(len(unnamed), 1) / max(len(others), 1)).log()
        hidden = self.hidden(answers) * self.config.logit_scale
        logits = F.linear(hidden, self._head[torch.cat([named, others])], log_weights)
        return -(teacher * logits.log_softmax(1).gather(1, columns)).sum(1).mean()
