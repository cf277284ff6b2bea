"""Weights without values, on which a model of any size loads at once and its loop of layers runs on zero rows."""

import torch
from torch import Tensor

from runtime.kernels.interface import Kernels, Rotary
from runtime.model.config import LayerKind, ModelConfig
from runtime.model.layers import Layer, load_layer
from runtime.model.loading.tensors import Tensors
from runtime.model.loading.weights import WHOLE, Part, Weights


class WeightShapes(Weights):
    """Each matrix has its outputs but no inputs, and so no elements. A kernel learns its inputs from the activations.

    torch's meta device would do the same, but its first `cat` imports torch's compiler, which takes seconds.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, torch.device("cpu"))
        self._layers: dict[str, Layer] = {}

    def read(self, name: str, shape: tuple[int, ...], part: Part = WHOLE) -> Tensor:
        return torch.empty((*shape[:-1], 0) if len(shape) > 1 else shape, dtype=self.config.dtype)[part]

    def layer_of(self, kind: LayerKind, tensors: Tensors, kernels: Kernels) -> Layer:
        """The one layer that stands for all of its kind, whatever their rotary embeddings."""
        if (key := repr(kind._replace(rope=None))) not in self._layers:
            self._layers[key] = load_layer(tensors, "", kind, Rotary(torch.empty(0)), kernels)
        return self._layers[key]
