"""Reads a model's tensors by role: wherever its family stores them, and only one shard's part."""

import re
from collections.abc import Iterator, Sequence
from operator import itemgetter

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.kernels.quantised import Quantised
from runtime.model.config import LayerKind, ModelConfig
from runtime.model.families import EXPERT_ROLES, SHAPES, UNDIVIDED_SIZES
from runtime.model.loading.checkpoint import EMBEDDING, FINAL_NORM, TABLES, canonical_name
from runtime.model.loading.weights import Weights


def _stored_with(config: ModelConfig, role: str) -> list[str]:
    """The roles that share one stored tensor with `role`, itself included, in the order of their rows."""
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
        shape = _stored_shape(config, role)
        for name in stored_names(config, role):
            yield f"{name}.weight", shape
            if role in config.biased:
                yield f"{name}.bias", shape[:1]


def model_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """The shape of every tensor that the model reads, by its canonical name. Fingerprints depend on their order."""
    shapes: dict[str, tuple[int, ...]] = {FINAL_NORM: (config.hidden_size,)}
    shapes |= dict.fromkeys(TABLES, (config.vocab_size, config.hidden_size))
    for layer, kind in enumerate(config.kinds):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in stored_tensors(config, kind)}
    return shapes


def name_in_checkpoint(config: ModelConfig, held: str) -> str:
    """The canonical name of a parameter of a live transformers model, which renames routers as it loads them."""
    name = canonical_name(held)
    if not config.experts:
        return name
    return re.sub(r"(mlp\.gate|block_sparse_moe\.(gate|router(\.layer)?))(?=\.weight)", config.names["router"], name)


class Tensors:
    def __init__(self, config: ModelConfig, weights: Weights, shard: int = 0, shards: int = 1) -> None:
        """`config` describes the whole model, not the shard."""
        self.config = config
        self.weights = weights
        self._shard = shard
        self._shards = shards

    def _own(self, size: str, start: int = 0) -> slice:
        """This shard's slice of a dimension of that `size`, which begins at `start`."""
        slices = 1 if size in UNDIVIDED_SIZES else self._shards
        if size == "keys":  # With more shards than KV heads, each head is held by several shards.
            slices = min(slices, self.config.kv_heads)
        width = self.config.sizes[size] // slices
        start += self._shard * slices // self._shards * width
        return slice(start, start + width)

    def _own_rows(self, role: str) -> slice:
        together = _stored_with(self.config, role)
        rows_before = sum(self.config.shape(other)[0] for other in together[: together.index(role)])
        return self._own(SHAPES[role][0], rows_before)

    def floats(self, prefix: str, role: str) -> Tensor:
        """Reads a role that is never quantised, such as a norm's gains or a convolution."""
        name = f"{prefix}.{self.config.names[role]}.weight"
        return self.weights.read(name, _stored_shape(self.config, role), (self._own_rows(role),))

    def matrices(self, prefix: str, role: str) -> Sequence[Tensor | Quantised]:
        """Reads a role's matrix for each expert, or its only one."""
        shape = _stored_shape(self.config, role)
        part = (self._own_rows(role), self._own(SHAPES[role][1]))
        names = [f"{prefix}.{name}.weight" for name in stored_names(self.config, role)]
        if is_stacked(self.config, role):
            stack = self.weights.read_matrix(names[0], shape, (slice(None), *part))
            if isinstance(stack, Tensor):
                return stack.unbind()
            return [stack.mapped(itemgetter(expert)) for expert in range(shape[0])]
        return [self.weights.read_matrix(name, shape, part) for name in names]

    def bias(self, prefix: str, role: str) -> Tensor:
        name = f"{prefix}.{self.config.names[role]}.bias"
        shape = _stored_shape(self.config, role)[:1]
        bias = self.weights.read(name, shape, (self._own_rows(role),))
        is_summed = SHAPES[role][0] in UNDIVIDED_SIZES  # The shards' outputs are summed, so only one adds the bias.
        return torch.zeros_like(bias) if is_summed and self._shard else bias

    def table(self, name: str) -> Tensor | Quantised:
        """Reads this shard's rows of the embedding or the head. The last shard's are padded to the others' number."""
        all_rows = self.config.vocab_size if name == EMBEDDING else self.config.head_outputs
        shape = (all_rows, self.config.hidden_size)
        rows = -(-all_rows // self._shards)
        own = self.weights.read_matrix(name, shape, (slice(self._shard * rows, (self._shard + 1) * rows), slice(None)))

        def padded(tensor: Tensor) -> Tensor:
            return F.pad(tensor, (0, 0, 0, rows - len(tensor))) if len(tensor) < rows else tensor

        return padded(own) if isinstance(own, Tensor) else own.mapped(padded)
