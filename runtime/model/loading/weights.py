"""Sources of weights. Each gives one tensor at a time, so loading never holds a second copy of the model."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from runtime.kernels.quantised import Quantised
from runtime.model.config import DTYPES, ModelConfig
from runtime.model.loading.codes import StoredMatrix, read_stored
from runtime.model.loading.schemes import WHAT_TO_USE
from runtime.model.weight_updates.update_file import Entry, mapped

Part = tuple[slice, ...]
WHOLE: Part = (slice(None),)


class Weights(ABC):
    device: torch.device

    @abstractmethod
    def read(self, name: str, shape: tuple[int, ...], part: Part = WHOLE) -> Tensor:
        """`part` of the tensor `name`, which must have `shape`, contiguous and in the model's dtype."""

    def read_matrix(self, name: str, shape: tuple[int, ...], part: Part) -> Tensor | Quantised:
        """As `read`, but it keeps its codes if it is stored with any that the kernels take."""
        return self.read(name, shape, part)


class SafetensorsWeights(Weights):
    def __init__(self, config: ModelConfig, device: torch.device, file: Path | None = None) -> None:
        """They are the model's own, unless a `file` is given."""
        self._dtype, self.device, self._file = config.dtype, device, file
        self._checkpoint, self._scheme = config.checkpoint(), config.scheme

    def _quantised(self, name: str, shape: tuple[int, ...]) -> StoredMatrix | None:
        if self._file or not self._checkpoint.is_quantised(name):
            return None
        if self._scheme is None:
            raise ValueError(
                f"{self._checkpoint.model} stores {name} quantised, but its config.json has no quantization_config"
            )
        return read_stored(self._checkpoint, self._scheme, name, shape, self.device)

    def _dequantised(self, stored: StoredMatrix, part: Part) -> Tensor:
        return stored.dequantised()[part].to(self._dtype).contiguous()

    def read_matrix(self, name: str, shape: tuple[int, ...], part: Part) -> Tensor | Quantised:
        if not (stored := self._quantised(name, shape)):
            return self._floats(name, shape, part)
        if not stored.keeps_its_codes:
            return self._dequantised(stored, part)
        rows, columns = part
        return stored.regrouped(rows, columns, self._dtype)

    def read(self, name: str, shape: tuple[int, ...], part: Part = WHOLE) -> Tensor:
        stored = self._quantised(name, shape)
        return self._dequantised(stored, part) if stored else self._floats(name, shape, part)

    def _floats(self, name: str, shape: tuple[int, ...], part: Part) -> Tensor:
        path, name = (self._file, name) if self._file else self._checkpoint.find(name)
        # The file is mapped anew for each tensor, so that the pages already read leave the process.
        with self._checkpoint.files.open_tensors(path) as file:
            if self._file and name not in set(file.keys()):
                raise ValueError(f"{path} has no tensor {name}")
            stored = file.get_slice(name)
            if tuple(stored.get_shape()) != shape:
                raise ValueError(f"{name} in {path} has shape {stored.get_shape()}, not {list(shape)}")
            if stored.get_dtype() not in ("F64", "F32", "F16", "BF16"):
                raise ValueError(f"{name} in {path} is {stored.get_dtype()}, with no scales; {WHAT_TO_USE}")
            return stored[part].to(self.device, self._dtype, copy=True).contiguous()


class DummyWeights(Weights):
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


class UpdatedWeights(Weights):
    """The tensors that `entries` has come from the engine's update file, and the others from `stored`."""

    def __init__(self, config: ModelConfig, entries: Mapping[str, Entry], stored: Weights) -> None:
        self._config, self._entries, self._stored, self.device = config, entries, stored, stored.device

    def read(self, name: str, shape: tuple[int, ...], part: Part = WHOLE) -> Tensor:
        if name not in self._entries:
            return self._stored.read(name, shape, part)
        assert self._config.updates_fd is not None
        entry = self._entries[name]
        whole = torch.frombuffer(mapped(self._config.updates_fd, entry), dtype=DTYPES[entry.dtype_name]).view(shape)
        return whole[part].to(self.device, self._config.dtype, copy=True).contiguous()

    def read_matrix(self, name: str, shape: tuple[int, ...], part: Part) -> Tensor | Quantised:
        return self.read(name, shape, part) if name in self._entries else self._stored.read_matrix(name, shape, part)
