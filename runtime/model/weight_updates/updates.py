"""Checks new values for a model's tensors, from a trainer or a folder, and writes them to the engine's update file."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from runtime.model.config import DTYPES, ModelConfig
from runtime.model.drafters.mtp import MTP_PREFIX, mtp_shapes
from runtime.model.loading.checkpoint import EMBEDDING, NOT_TEXT, TABLES
from runtime.model.loading.describe import load_config
from runtime.model.loading.lora import PEFT_CONFIG, open_weights
from runtime.model.loading.tensors import is_stacked, model_shapes, name_in_checkpoint, stored_names, stored_shape
from runtime.model.loading.weights import keeps_float32
from runtime.model.weight_updates.trainers import NewTensor, Parameters, trainers_tensors
from runtime.model.weight_updates.update_file import UpdateFile, mapped

NewWeights = str | os.PathLike[str] | Parameters
_Named = tuple[str, Tensor]
# These fields of `ModelConfig` change what a model computes, and its tensors' shapes do not show them.
_SETTINGS = (
    "layers", "heads", "kv_heads", "head_dim", "norm_eps", "activation", "attention_scale", "biased", "embedding_scale",
    "residual_scale", "logit_scale", "gain_offset", "chosen_experts", "renormalise", "delta", "logit_cap",
    "expert_groups", "chosen_groups", "routed_scale", "swiglu_limit", "swiglu_alpha", "least_step", "most_step",
)  # fmt: skip
_STACKED = re.compile(
    r"(.*layers\.\d+)\.(?:\w+\.)?(experts\.(?:gate_up|up|down)_proj|input_linear|output_linear)\.weight"
)
_ONE_EXPERT = re.compile(r"(.*layers\.\d+)\.(?:\w+\.)?experts\.(\d+)\.(\w+)\.weight")
_ROLE_OF_EXPERT_MATRIX = {
    "gate_proj": "expert_gate",
    "up_proj": "expert_up",
    "down_proj": "expert_down",
    "w1": "expert_gate",
    "w3": "expert_up",
    "w2": "expert_down",
}


def _difference(config: ModelConfig, other: ModelConfig) -> str | None:
    """Why `other` would compute something else than `config` does with the same weights, if it would."""
    for name in _SETTINGS:
        if getattr(other, name) != getattr(config, name):
            return f"its {name} is {getattr(other, name)}, not {getattr(config, name)}"
    for layer, (ours, theirs) in enumerate(zip(config.kinds, other.kinds, strict=True)):
        if ours.rope != theirs.rope:
            return f"its rotary embedding has {theirs.rope}, not {ours.rope}"
        if ours.window != theirs.window:
            return f"its layer {layer} has a sliding window of {theirs.window or None}, not {ours.window or None}"
        if (config.roles(ours), ours.kv_from) != (other.roles(theirs), theirs.kv_from):
            return f"its layer {layer} has other parts"
    return None


def _folders_tensors(folder: str | os.PathLike[str], config: ModelConfig) -> Iterator[NewTensor]:
    """The tensors of the model that the folder would load as, with any adapter merged. It may store only some."""
    path = Path(folder).expanduser()
    if not any((path / name).is_file() for name in ("config.json", PEFT_CONFIG)):
        raise ValueError(f"{path} is not a checkpoint's folder: it has no config.json")
    other = load_config(str(path), "float32", config.context, load_format="safetensors")
    if other.scheme:
        raise ValueError(f"{path} is stored quantised; an update must be floats")
    if difference := _difference(config, other):
        raise ValueError(f"{path} is another model than {config.name}, so it needs a new engine: {difference}")
    checkpoint = other.checkpoint()
    shapes = model_shapes(other)
    merged = open_weights(other, "safetensors", torch.device("cpu")) if other.lora else None
    names = {name for name in checkpoint.names if not NOT_TEXT.search(name)}
    if names & {*TABLES} and (other.tied_head or other.lora_unties):  # One stored table stands for both.
        names |= {*TABLES}
    if names >= shapes.keys():  # From a whole model, an update leaves out what loading does, such as a value head.
        names = {name for name in names if name in shapes or name.startswith(MTP_PREFIX)}
    for name in sorted(names):
        if merged and name in shapes:
            yield NewTensor(name, merged.read(name, shapes[name]), is_merged=True)
        else:
            yield from trainers_tensors({name: checkpoint.whole(name)})


def _stacked_with(config: ModelConfig, role: str) -> list[str]:
    """The roles that share one stack of experts with `role`, itself included."""
    return [role] if role == "expert_down" else [each for each in ("expert_gate", "expert_up") if each in config.names]


class _Experts:
    """Brings experts into the checkpoint's form. transformers holds them stacked, and saves them stacked or not."""

    def __init__(self, config: ModelConfig, mtp: ModelConfig | None) -> None:
        self._config = config
        self._mtp = mtp
        self.unstacked: dict[str, dict[tuple[str, int], Tensor]] = {}  # by the name of a stack that is not yet whole

    def as_stored(self, name: str, tensor: Tensor) -> Iterable[_Named]:
        config = self._mtp if self._mtp and name.startswith(MTP_PREFIX) else self._config
        if config.experts and (stacked := _STACKED.fullmatch(name)) and tensor.ndim == 3:
            layer, matrix = stacked.groups()
            role = "expert_down" if matrix in ("experts.down_proj", "output_linear") else "expert_up"
            return self._from_stack(config, layer, _stacked_with(config, role), tensor)
        if config.experts and (one := _ONE_EXPERT.fullmatch(name)):
            layer, expert, matrix = one.groups()
            if matrix in _ROLE_OF_EXPERT_MATRIX:
                return self._from_one(config, layer, _ROLE_OF_EXPERT_MATRIX[matrix], int(expert), tensor)
        return [(name, tensor)]

    def _from_stack(self, config: ModelConfig, layer: str, roles: list[str], stack: Tensor) -> Iterator[_Named]:
        if is_stacked(config, roles[0]):
            is_as_stored = stack.shape == stored_shape(config, roles[0])
            yield f"{layer}.{config.names[roles[0]]}.weight", stack if is_as_stored else stack.mT
            return
        if len(stack) != config.experts:
            raise ValueError(f"the stack of {layer} has {len(stack)} experts, not {config.experts}")
        for role, matrices in zip(roles, stack.tensor_split(len(roles), dim=1), strict=True):
            for name, matrix in zip(stored_names(config, role), matrices, strict=True):
                yield f"{layer}.{name}.weight", matrix

    def _from_one(self, config: ModelConfig, layer: str, role: str, expert: int, matrix: Tensor) -> Iterator[_Named]:
        name = f"{layer}.{config.names[role].format(expert=expert)}.weight"
        if not is_stacked(config, role):
            yield name, matrix
            return
        if expert >= config.experts or matrix.shape != config.shape(role):
            raise ValueError(f"expert {expert} of {layer}, of shape {list(matrix.shape)}, does not fit {config.name}")
        roles = _stacked_with(config, role)
        parts = self.unstacked.setdefault(name, {})
        parts[role, expert] = matrix.to("cpu", copy=True)
        if len(parts) == len(roles) * config.experts:
            del self.unstacked[name]
            experts = [torch.cat([parts[role, each] for role in roles]) for each in range(config.experts)]
            yield name, torch.stack(experts).mT if config.transposes_experts else torch.stack(experts)


def stage_update(file: UpdateFile, source: NewWeights, config: ModelConfig, mtp: ModelConfig | None) -> None:
    """Checks all of `source`, and stages it in the `file` under the canonical names. Nothing is in force yet."""
    if config.scheme:
        raise ValueError(f"{config.name} is stored quantised, so it cannot be updated; load floats with quantization")
    given = _folders_tensors(source, config) if isinstance(source, str | os.PathLike) else trainers_tensors(source)
    shapes = tensor_shapes(config, mtp)
    experts = _Experts(config, mtp)
    # A LoRA is merged in float32, so an engine that has one keeps the base's new values unrounded.
    dtype_name = "float32" if config.lora else config.dtype_name
    tables: dict[str, bool] = {}  # for each table that is given: whether an adapter changes it
    for new in given:
        if (canonical := name_in_checkpoint(config, new.name)).startswith(MTP_PREFIX) and not mtp:
            continue
        if canonical in TABLES:
            tables[canonical] = new.is_adapted
        for name, tensor in experts.as_stored(canonical, new.values):
            if name not in shapes:
                raise ValueError(f"{config.name} has no tensor {new.name}")
            if tensor.shape != shapes[name]:
                raise ValueError(f"{new.name} has shape {list(tensor.shape)}, and must have {list(shapes[name])}")
            for each in _names_to_store(config, name, new.is_merged):
                _stage(file, each, tensor, "float32" if keeps_float32(name) else dtype_name, new.is_merged)
    if experts.unstacked:
        name = next(iter(experts.unstacked))
        raise ValueError(f"{name} is one stack in {config.name}, so all its experts must be given together")
    if config.tied_head and len(tables) == 1 and any(tables.values()):
        raise ValueError(
            f"the adapter changes only {next(iter(tables))}, and {config.name} ties the head to the embedding; "
            "if the adapter ties them too, give the model itself"
        )
    if not file.staged:
        raise ValueError("the update has no tensors")
    file.seal()


def _names_to_store(config: ModelConfig, name: str, is_merged: bool) -> Iterable[str]:
    """The names to stage a tensor under. Tied tables are stored as the embedding, or as both if a LoRA unties them."""
    if name in TABLES and config.tied_head:
        return [EMBEDDING]
    return TABLES if name in TABLES and config.lora_unties and not is_merged else [name]


def _stage(file: UpdateFile, name: str, tensor: Tensor, dtype_name: str, is_merged: bool) -> None:
    """Stages a tensor. One that comes twice, as tied tables do, must have the same values both times."""
    data = tensor.to("cpu", DTYPES[dtype_name]).contiguous().flatten().view(torch.uint8)
    if name not in file.staged:
        file.stage(name, data.numpy().data, dtype_name, is_merged)
    elif not torch.equal(torch.frombuffer(mapped(file.fd, file.staged[name]), dtype=torch.uint8), data):
        cause = "the head is tied to it, and differs" if name in TABLES else "with other values"
        raise ValueError(f"{name} is given twice: {cause}")


def check_the_rest_is_readable(file: UpdateFile, config: ModelConfig, mtp: ModelConfig | None) -> None:
    """Refuses an update that changes only part of a layer, if the checkpoint with the rest has been overwritten.

    A live engine loads a whole layer again when any of its tensors changes.
    """

    def layer_of(name: str) -> str:
        return MTP_PREFIX if name.startswith(MTP_PREFIX) else ".".join(name.split(".")[:3])

    changed = {layer_of(name) for name in file.staged}
    rest = tensor_shapes(config, mtp).keys() - file.staged.keys() - file.in_force.keys()
    if any(layer_of(name) in changed for name in rest):
        for path in config.files.tensor_files:
            config.files.check_unchanged(Path(path))


def tensor_shapes(config: ModelConfig, mtp: ModelConfig | None) -> dict[str, tuple[int, ...]]:
    return model_shapes(config) | (mtp_shapes(mtp) if mtp else {})
