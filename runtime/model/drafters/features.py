"""Features: the target's hidden states at a few layers, fused into one vector for each position, for a head to read.

The target's last stage makes them after each forward, and keeps them in its cache beside that position's KV. So they
are shared, swapped and written back with it, and computed again with it after a failure.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.kernels.interface import Batch, Norm
from runtime.model.config import ModelConfig
from runtime.model.decoder import Stage
from runtime.model.layers import norm_of
from runtime.model.loading.weights import Weights

Fuse = Callable[[Sequence[Tensor]], Tensor]  # from the taps, each [rows, tap_size], to [rows, hidden_size]


class Fusion:
    """features = hidden_norm(fc(norms([taps]))). With no `fc`, the target's final norm takes its place."""

    def __init__(self, head: ModelConfig, weights: Weights, target: Stage) -> None:
        assert head.features
        self.recipe = recipe = head.features
        self._kernels = target.kernels
        inputs = len(recipe.taps) * recipe.tap_size
        outputs = head.hidden_size

        def norm(name: str, size: int) -> Norm:
            return norm_of(head, weights.read(f"model.{name}.weight", (size,)))

        self._fc = None
        self._input_norm = target.final_norm
        self._tap_norms = []
        if recipe.fuses:
            bias = weights.read("model.fc.bias", (outputs,)) if recipe.fusion_bias else None
            self._fc = self._kernels.pack(weights.read("model.fc.weight", (outputs, inputs)), bias)
            self._input_norm = norm("input_norm", inputs) if recipe.norm_all_taps else None
            if recipe.norm_each_tap:
                self._tap_norms = [norm(f"fc_norm.{tap}", recipe.tap_size) for tap in range(len(recipe.taps))]
        self._output_norm = norm("hidden_norm", outputs) if recipe.norm_features else None

    def __call__(self, taps: Sequence[Tensor]) -> Tensor:
        kernels = self._kernels
        x = torch.cat(list(taps), dim=1)
        x = kernels.rms_norm(x, self._input_norm) if self._input_norm else x
        for tap, norm in enumerate(self._tap_norms):
            x = kernels.rms_norm_columns(x, tap * self.recipe.tap_size, norm)
        x = kernels.linear(x, self._fc) if self._fc else x
        return kernels.rms_norm(x, self._output_norm) if self._output_norm else x


class FeatureStore:
    """Features by slot, in the blocks of the target's first cache group: on its device, or in its host store."""

    def __init__(self, room: Tensor, size: int, dtype: torch.dtype) -> None:
        """`room` is the part of each block that holds them, [blocks, layers, 2, kv_heads, block_size, head_width]."""
        self.device = room.device
        self._block_size = room.shape[4]
        self._size = size
        self._rows = room.view(dtype).movedim(4, 1)  # [blocks, block_size, ...]

    def read(self, slots: Tensor) -> Tensor:
        rows = self._rows[slots // self._block_size, slots % self._block_size]
        return rows.flatten(1)[:, : self._size].contiguous()

    def write(self, slots: Tensor, features: Tensor) -> None:
        row_shape = self._rows.shape[2:]
        rows = F.pad(features, (0, row_shape.numel() - self._size)).unflatten(1, row_shape)
        self._rows[slots // self._block_size, slots % self._block_size] = rows


def store_features(
    fuse: Fuse, layers: Sequence[int], taps: Mapping[int, Tensor], store: FeatureStore, batch: Batch
) -> None:
    """Stores the features of the rows that the target has just computed."""
    slots = batch.slots
    features = fuse([taps[layer][: len(slots)] for layer in layers])
    # Padding has no slot, and a graph cannot leave rows out. So each row of padding repeats a real row.
    rows = torch.arange(len(slots), device=slots.device).where(slots >= 0, slots.argmax())
    store.write(slots[rows], features[rows])
