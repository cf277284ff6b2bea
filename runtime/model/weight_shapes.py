"""Weights without values, on which a model of any size loads at once and its loop of layers runs on zero rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from runtime.model.config import LayerKind, ModelConfig
from runtime.model.loading.weights import WHOLE, AnyLayer, Part, Weights


class WeightShapes(Weights):
    """Each matrix has its outputs but no inputs, and so no elements. A kernel learns its inputs from the activations.

    torch's meta device would do the same, but its first `cat` imports torch's compiler, which takes seconds.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, torch.device("cpu"))
        self._layers: dict[str, Any] = {}

    def read(self, name: str, shape: tuple[int, ...], part: Part = WHOLE) -> Tensor:
        return torch.empty((*shape[:-1], 0) if len(shape) > 1 else shape, dtype=self.config.dtype)[part]

    def read_transposed(self, name: str, shape: tuple[int, ...], part: Part) -> Tensor:
        return self.read(name, (shape[0], shape[2], shape[1]), part)

    def layer(self, prefix: str, kind: LayerKind, load: Callable[[LayerKind], AnyLayer]) -> AnyLayer:
        """The one layer that stands for all of its kind, whatever their rotary embeddings."""
        kind = kind._replace(rope=None)
        if (key := repr(kind)) not in self._layers:
            self._layers[key] = load(kind)
        return self._layers[key]
