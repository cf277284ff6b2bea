"""Turns a trainer's parameters into tensors under transformers' names, with any PEFT adapter merged into them."""

import copy
import gc
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from runtime.model.loading.checkpoint import NOT_TEXT

Parameters = nn.Module | Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]
# torch.compile, activation checkpointing, FSDP and DistributedDataParallel each put one of these into a name.
_TORCH_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|module)\.")
_PEFT_MODEL = "base_model.model."
# PEFT puts a layer of its own in a module's place. The layer holds the module, and the adapter's tensors beside it.
_HELD_MODULE = re.compile(r"\.(base_layer|original_module)(?=\.)")
_ADAPTER_TENSOR = re.compile(r"\.(lora_\w+|modules_to_save|token_adapter)(\.|$)")
_LEARNT_BUFFERS = (".e_score_correction_bias", ".layer_scalar")  # Training changes these without gradients.


class NewTensor(NamedTuple):
    name: str
    values: Tensor
    is_merged: bool = False  # The tensor is from a model with an adapter, and includes the adapter's changes.
    is_adapted: bool = False  # The adapter changes this very tensor.


def _checked(name: str, tensor: object) -> Tensor:
    if not (isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.itemsize > 1) or tensor.is_meta:
        raise ValueError(f"{name} must be a tensor of 16, 32 or 64-bit floats, with its values")
    if hasattr(tensor, "full_tensor"):
        raise ValueError(f"{name} is a DTensor, which holds only one rank's part; give its full_tensor()")
    return tensor.detach()


def _pairs(source: Parameters) -> Iterator[tuple[str, Tensor]]:
    """The text model's checked tensors, by their names without torch's wrappers."""
    if isinstance(source, nn.Module):
        buffers = [(name, buffer) for name, buffer in source.named_buffers() if name.endswith(_LEARNT_BUFFERS)]
        source = [*source.named_parameters(remove_duplicate=False), *buffers]
    if not isinstance(source, Iterable):
        wanted = "a checkpoint's folder, a model or (name, tensor) pairs"
        raise ValueError(f"weights must be {wanted}, not {type(source).__name__}")
    for pair in source.items() if isinstance(source, Mapping) else source:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise ValueError(f"each of the weights must be a (name, tensor) pair, not {type(pair).__name__}")
        name, tensor = pair
        if not (NOT_TEXT.search(name) or name.endswith(".inv_freq")):
            yield _TORCH_WRAPPERS.sub("", name), _checked(name, tensor)


class _PeftLayers:
    """Finds the PEFT layer that a tensor belongs to.

    A LoRA's scale, and whether it is active or already merged, are attributes of its layer and not parameters. (name,
    tensor) pairs do not lead back to their model, so its layers are looked for among Python's objects.
    """

    def __init__(self, source: Parameters) -> None:
        self._source = source

    @cached_property
    def _by_address(self) -> dict[tuple[torch.device, int], nn.Module]:
        if "peft" not in sys.modules:
            return {}
        from peft.tuners.tuners_utils import BaseTunerLayer
        from peft.utils import AuxiliaryTrainingWrapper

        objects = self._source.modules() if isinstance(self._source, nn.Module) else gc.get_objects()
        layers = [each for each in objects if issubclass(type(each), BaseTunerLayer | AuxiliaryTrainingWrapper)]
        # Of nested layers, the outermost comes last and wins.
        layers.sort(key=lambda layer: len(list(layer.modules())))
        return {(each.device, each.data_ptr()): layer for layer in layers for each in layer.parameters()}

    def holding(self, tensor: Tensor) -> nn.Module | None:
        return self._by_address.get((tensor.device, tensor.data_ptr()))


def _merged(layer: nn.Module) -> nn.Module:
    """A plain module that computes what PEFT's layer does. PEFT merges a float32 copy of the trainer's layer."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    merged: Any = copy.deepcopy(layer).float()
    if not isinstance(merged, BaseTunerLayer):
        if merged.disable_adapters or not merged.active_adapters:
            return merged.original_module
        return merged.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    while isinstance(merged, BaseTunerLayer):
        if merged.disable_adapters and merged.merged:
            merged.unmerge()
        elif not (merged.disable_adapters or merged.merged):
            merged.merge()
        merged = cast(nn.Module, merged).get_submodule("base_layer")
    return merged


def trainers_tensors(source: Parameters) -> Iterator[NewTensor]:
    """Yields the plain tensors as they come, and at the end those of each adapted module, merged."""
    layers = _PeftLayers(source)
    adapted: dict[str, nn.Module] = {}  # PEFT's layers, by the name of the module that each stands for
    bases: list[tuple[str, NewTensor]] = []  # tensors of the modules within such layers, each with its module's name
    for given, tensor in _pairs(source):
        name = given.removeprefix(_PEFT_MODEL)
        plain = NewTensor(_HELD_MODULE.sub("", name), tensor, is_merged=name != given)
        if adapter_part := _ADAPTER_TENSOR.search(plain.name):
            if (layer := layers.holding(tensor)) is None:
                raise ValueError(
                    f"{given} is a copy, which does not show its adapter's scale; "
                    "give the PEFT model itself, its own named_parameters(), or the adapter's folder"
                )
            adapted[plain.name[: adapter_part.start()]] = layer
        elif (held := _HELD_MODULE.search(name)) and layers.holding(tensor) is not None:
            bases.append((name[: held.start()], plain))
        else:
            yield plain
    yield from (base for module, base in bases if module not in adapted)
    for module, layer in adapted.items():
        for name, tensor in layer.named_parameters():
            _checked(f"{module}.{name}", tensor)
        try:
            merged = _merged(layer)
        except (NotImplementedError, RuntimeError) as error:
            raise ValueError(f"PEFT cannot merge the adapter of {module}: {error}") from error
        for name, tensor in merged.named_parameters():
            yield NewTensor(f"{module}.{name}", tensor.detach(), is_merged=True, is_adapted=True)
