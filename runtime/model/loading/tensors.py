"""Reads a model's tensors by role: wherever its family stores them, and only one shard's part."""

import copy
from collections.abc import Iterator, Sequence
from operator import itemgetter

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.kernels.quantised import Quantised
from runtime.model.config import LayerKind, ModelConfig
from runtime.model.families import OTHER_NAMES
from runtime.model.loading.checkpoint import (
    EMBEDDING,
    FINAL_NORM,
    PER_LAYER_NORM,
    PER_LAYER_PROJECTION,
    PER_LAYER_TABLE,
    TABLES,
    canonical_name,
)
from runtime.model.loading.weights import Weights
from runtime.model.roles import EXPERT_ROLES, SHAPES, SUMMED_ROLES, UNDIVIDED_SIZES


def _stored_with(config: ModelConfig, role: str) -> list[str]:
    """The roles that share one stored tensor with `role`, itself included, in the order of their rows."""
    return [other for other, name in config.names.items() if name == config.names[role]]


def is_stacked(config: ModelConfig, role: str) -> bool:
    return role in EXPERT_ROLES and "{expert}" not in config.names[role]


def _stacked_shape(config: ModelConfig, role: str) -> tuple[int, ...]:
    """The shape of the tensor that holds a role, with its outputs before its inputs."""
    rows = sum(config.shape(other)[0] for other in _stored_with(config, role))
    shape = rows, *config.shape(role)[1:]
    return (config.experts, *shape) if is_stacked(config, role) else shape


def stored_shape(config: ModelConfig, role: str) -> tuple[int, ...]:
    shape = _stacked_shape(config, role)
    return (shape[0], shape[2], shape[1]) if is_stacked(config, role) and config.transposes_experts else shape


def _bias_shape(config: ModelConfig, role: str) -> tuple[int, ...]:
    shape = _stacked_shape(config, role)
    return shape[:2] if is_stacked(config, role) else shape[:1]


def stored_names(config: ModelConfig, role: str) -> list[str]:
    copies = config.experts if "{expert}" in config.names[role] else 1
    return [config.names[role].format(expert=expert) for expert in range(copies)]


def stored_tensors(config: ModelConfig, kind: LayerKind) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The name and shape of each of a layer's tensors, as a checkpoint has them."""
    config = config.of_layer(kind)
    for role in config.roles(kind):
        for name in stored_names(config, role):
            yield f"{name}.weight", stored_shape(config, role)
            if role in config.biased:
                yield f"{name}.bias", _bias_shape(config, role)


def outer_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """The shape of each tensor that belongs to no layer."""
    shapes: dict[str, tuple[int, ...]] = {FINAL_NORM: (config.hidden_size,)}
    shapes |= dict.fromkeys(TABLES, (config.vocab_size, config.hidden_size))
    if width := config.layers * config.per_layer_size:
        shapes[PER_LAYER_TABLE] = config.per_layer_vocab_size, width
        shapes[PER_LAYER_PROJECTION] = width, config.hidden_size
        shapes[PER_LAYER_NORM] = (config.per_layer_size,)
    return shapes


def model_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """The shape of every tensor that the model reads, by its canonical name. Fingerprints depend on their order."""
    shapes = outer_shapes(config)
    for layer, kind in enumerate(config.kinds):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in stored_tensors(config, kind)}
    return shapes


def name_in_checkpoint(config: ModelConfig, held: str) -> str:
    """The canonical name of a parameter of a live transformers model, which renames routers as it loads them."""
    name = canonical_name(held)
    for role in ("router", "router_score_biases"):
        for other in OTHER_NAMES[role] if role in config.names else ():
            name = name.replace(f".{other}.weight", f".{config.names[role]}.weight")
    return name


class Tensors:
    def __init__(self, config: ModelConfig, weights: Weights, shard: int = 0, shards: int = 1) -> None:
        """`config` describes the whole model, not the shard."""
        self.config = config
        self.weights = weights
        self._shard = shard
        self._shards = shards

    def of_layer(self, kind: LayerKind) -> "Tensors":
        other = copy.copy(self)
        other.config = self.config.of_layer(kind)
        return other

    def _own(self, size: str, start: int = 0) -> slice:
        """This shard's slice of a dimension of that `size`, which begins at `start`."""
        config = self.config
        slices = 1 if size in UNDIVIDED_SIZES else self._shards
        # With more shards than KV heads, or than a recurrence's key heads, each head is held by several shards.
        heads = {"keys": config.kv_heads, "delta_keys": config.delta.key_heads if config.delta else 1}
        slices = min(slices, heads.get(size, slices))
        width = config.sizes[size] // slices
        start += self._shard * slices // self._shards * width
        return slice(start, start + width)

    def _own_rows(self, role: str) -> tuple[slice, slice]:
        """The run of the stored tensor's rows that holds this shard's part of a role, and the part's rows in it."""
        together = _stored_with(self.config, role)
        if is_stacked(self.config, role) and self.config.interleaves_experts:
            own = self._own(SHAPES[role][0])
            turns = len(together)
            return slice(turns * own.start, turns * own.stop), slice(together.index(role), None, turns)
        rows_before = sum(self.config.shape(other)[0] for other in together[: together.index(role)])
        return self._own(SHAPES[role][0], rows_before), slice(None)

    def floats(self, prefix: str, role: str) -> Tensor:
        """Reads a role that the kernels take only as floats, such as a norm's gains or a convolution."""
        name = f"{prefix}.{self.config.names[role]}.weight"
        return self.weights.read(name, stored_shape(self.config, role), self._own_rows(role)[:1])

    def matrices(self, prefix: str, role: str) -> Sequence[Tensor | Quantised]:
        """Reads a role's matrix for each expert, or its only one."""
        shape = stored_shape(self.config, role)
        run, rows = self._own_rows(role)
        columns = self._own(SHAPES[role][1])
        names = [f"{prefix}.{name}.weight" for name in stored_names(self.config, role)]
        if not is_stacked(self.config, role):
            return [self.weights.read_matrix(name, shape, (run, columns)) for name in names]
        if self.config.transposes_experts:
            return self.weights.read_transposed(names[0], shape, (slice(None), run, columns))[:, rows].unbind()
        stack = self.weights.read_matrix(names[0], shape, (slice(None), run, columns))
        if isinstance(stack, Tensor):
            return stack[:, rows].unbind()
        return [stack.mapped(itemgetter((expert, rows))) for expert in range(shape[0])]

    def bias(self, prefix: str, role: str) -> Tensor:
        """Reads [outputs], or [experts, outputs]."""
        run, rows = self._own_rows(role)
        shape = _bias_shape(self.config, role)
        names = [f"{prefix}.{name}.bias" for name in stored_names(self.config, role)]
        each = [self.weights.read(name, shape, (*[slice(None)] * (len(shape) - 1), run))[..., rows] for name in names]
        bias = torch.stack(each) if "{expert}" in self.config.names[role] else each[0]
        # The shards' outputs are summed, so only one adds the bias.
        return torch.zeros_like(bias) if role in SUMMED_ROLES and self._shard else bias

    def table(self, name: str) -> Tensor | Quantised:
        """Reads this shard's rows of the embedding or the head. The last shard's are padded to the others' number."""
        all_rows = self.config.vocab_size if name == EMBEDDING else self.config.head_outputs
        shape = (all_rows, self.config.hidden_size)
        rows = -(-all_rows // self._shards)
        own = self.weights.read_matrix(name, shape, (slice(self._shard * rows, (self._shard + 1) * rows), slice(None)))

        def padded(tensor: Tensor) -> Tensor:
            return F.pad(tensor, (0, 0, 0, rows - len(tensor))) if len(tensor) < rows else tensor

        return padded(own) if isinstance(own, Tensor) else own.mapped(padded)
