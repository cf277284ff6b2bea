"""Reads a model's tensors by role: wherever its family stores them, and only one shard's part."""

import re
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.kernels.quantised import Quantised
from runtime.model.config import LayerKind, ModelConfig
from runtime.model.families import EXPERT_ROLES, SHAPES, UNDIVIDED_SIZES
from runtime.model.loading.checkpoint import usual_name
from runtime.model.loading.weights import Weights


def _stored_with(config: ModelConfig, role: str) -> list[str]:
    """The roles that share its tensor, in the order of their rows."""
    return [other for other in SHAPES if config.names.get(other) == config.names[role]]


def is_stacked(config: ModelConfig, role: str) -> bool:
    return role in EXPERT_ROLES and "{expert}" not in config.names[role]


def _stored_shape(config: ModelConfig, role: str) -> tuple[int, ...]:
    rows = sum(config.shape(other)[0] for other in _stored_with(config, role))
    return (*[config.experts] * is_stacked(config, role), rows, *config.shape(role)[1:])


def stored_names(config: ModelConfig, role: str) -> list[str]:
    copies = config.experts if "{expert}" in config.names[role] else 1
    return [config.names[role].format(expert=expert) for expert in range(copies)]


def stored_tensors(config: ModelConfig, kind: LayerKind) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The name and shape of each of a layer's tensors, as a checkpoint has them."""
    for role in config.roles(kind):
        for name in stored_names(config, role):
            yield f"{name}.weight", _stored_shape(config, role)
            if role in config.biased:
                yield f"{name}.bias", _stored_shape(config, role)[:1]


def layer_tensor_names(config: ModelConfig) -> list[str]:
    """Of every layer's tensors, each once."""
    names = (
        f"model.layers.{layer}.{name}"
        for layer, kind in enumerate(config.kinds)
        for name, _ in stored_tensors(config, kind)
    )
    return list(dict.fromkeys(names))


def own_name(config: ModelConfig, held: str) -> str:
    """The usual name of a tensor as transformers holds it. It renames routers as it loads them."""
    name = usual_name(held)
    if not config.experts:
        return name
    return re.sub(r"(mlp\.gate|block_sparse_moe\.(gate|router(\.layer)?))(?=\.weight)", config.names["router"], name)


class Tensors:
    def __init__(self, config: ModelConfig, weights: Weights, shard: int = 0, shards: int = 1) -> None:
        """`config` is the whole model's."""
        self.config, self.weights, self._shard, self._shards = config, weights, shard, shards

    def _own(self, size: str, start: int = 0) -> slice:
        """With more shards than KV heads, each head is held by several."""
        pieces = (
            1
            if size in UNDIVIDED_SIZES
            else min(self._shards, self.config.kv_heads)
            if size == "keys"
            else self._shards
        )
        width = self.config.sizes[size] // pieces
        start += self._shard * pieces // self._shards * width
        return slice(start, start + width)

    def _own_rows(self, role: str) -> slice:
        together = _stored_with(self.config, role)
        return self._own(
            SHAPES[role][0], sum(self.config.shape(other)[0] for other in together[: together.index(role)])
        )

    def floats(self, prefix: str, role: str) -> Tensor:
        """Of a role that is no matrix."""
        name = f"{prefix}.{self.config.names[role]}.weight"
        return self.weights.read(name, _stored_shape(self.config, role), (self._own_rows(role),))

    def matrices(self, prefix: str, role: str) -> Sequence[Tensor | Quantised]:
        """One for each expert, or else only one."""
        shape = _stored_shape(self.config, role)
        part = (self._own_rows(role), self._own(SHAPES[role][1]))
        names = [f"{prefix}.{name}.weight" for name in stored_names(self.config, role)]
        if is_stacked(self.config, role):
            return self.weights.read(names[0], shape, (slice(None), *part)).unbind()
        return [self.weights.read_matrix(name, shape, part) for name in names]

    def bias(self, prefix: str, role: str) -> Tensor:
        name = f"{prefix}.{self.config.names[role]}.bias"
        shape = _stored_shape(self.config, role)[:1]
        bias = self.weights.read(name, shape, (self._own_rows(role),))
        is_summed = SHAPES[role][0] in UNDIVIDED_SIZES  # over the shards, so it must enter only once
        return torch.zeros_like(bias) if is_summed and self._shard else bias

    def vocabulary(self, name: str) -> Tensor | Quantised:
        """The embedding or the head. The last shard's is padded."""
        shape = (self.config.vocab_size, self.config.hidden_size)
        rows = -(-self.config.vocab_size // self._shards)
        own = self.weights.read_matrix(name, shape, (slice(self._shard * rows, (self._shard + 1) * rows), slice(None)))

        def padded(tensor: Tensor) -> Tensor:
            return F.pad(tensor, (0, 0, 0, rows - len(tensor))) if len(tensor) < rows else tensor

        return padded(own) if isinstance(own, Tensor) else own.mapped(padded)
