"""Sources of weights. Each gives one tensor at a time, so loading never holds a second copy of the model."""

import zlib
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from runtime.model.checkpoint import opened
from runtime.model.config import ModelConfig

Part = tuple[slice, ...]
WHOLE: Part = (slice(None),)


class Weights(Protocol):
    device: torch.device

    def read(self, name: str, shape: tuple[int, ...], part: Part = WHOLE) -> Tensor:
        """`part` of the tensor `name`, which must have `shape`, contiguous and in the model's dtype."""


class SafetensorsWeights:
    def __init__(self, config: ModelConfig, device: torch.device, file: Path | None = None) -> None:
        """They are the model's own, unless a `file` is given."""
        self._dtype, self.device, self._file = config.dtype, device, file
        self._checkpoint = config.checkpoint()

    def read(self, name: str, shape: tuple[int, ...], part: Part = WHOLE) -> Tensor:
        path, name = (self._file, name) if self._file else self._checkpoint.find(name)
        with opened(path) as file:  # mapped anew for each tensor, so that the pages already read leave the process
            if self._file and name not in set(file.keys()):
                raise ValueError(f"{path} has no tensor {name}")
            stored = file.get_slice(name)
            if tuple(stored.get_shape()) != shape:
                raise ValueError(f"{name} in {path} has shape {stored.get_shape()}, not {list(shape)}")
            if stored.get_dtype() not in ("F64", "F32", "F16", "BF16"):
                raise ValueError(f"{name} in {path} is {stored.get_dtype()}; quantised weights are not supported")
            return stored[part].to(self.device, self._dtype, copy=True).contiguous()


class DummyWeights:
    """Random weights that depend only on their names, so every worker and shard sees the same model."""

    def __init__(self, config: ModelConfig, device: torch.device) -> None:
        self._dtype, self.device = config.dtype, device

    def read(self, name: str, shape: tuple[int, ...], part: Part = WHOLE) -> Tensor:
        tensor = torch.ones(shape, dtype=self._dtype, device=self.device)
        if "norm" not in name and not tensor.is_meta:
            bound = shape[-1] ** -0.5
            tensor.uniform_(
                -bound, bound, generator=torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
            )
        return tensor if tensor[part].shape == shape else tensor[part].clone(memory_format=torch.contiguous_format)
