"""Sources of weights. Each gives one tensor at a time, so loading never holds a second copy of the model."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from runtime.errors import warn_once
from runtime.kernels.quantised import Quantised
from runtime.model.config import LayerKind, ModelConfig
from runtime.model.loading.codes import StoredMatrix, read_stored
from runtime.model.loading.schemes import WHAT_TO_USE

Part = tuple[slice, ...]
AnyLayer = TypeVar("AnyLayer")
WHOLE: Part = (slice(None),)


def keeps_float32(name: str) -> bool:
    """Whether a tensor stays float32 in any model. A router's biases are large, and differ only in their last bits."""
    return name.endswith(".e_score_correction_bias.weight")


class Weights(ABC):
    def __init__(self, config: ModelConfig, device: torch.device) -> None:
        self.config = config
        self.device = device

    @abstractmethod
    def read(self, name: str, shape: tuple[int, ...], part: Part = WHOLE) -> Tensor:
        """Reads `part` of the tensor `name`, which must have `shape`, as a contiguous tensor in the model's dtype."""

    def _own_copy(self, name: str, tensor: Tensor) -> Tensor:
        dtype = torch.float32 if keeps_float32(name) else self.config.dtype
        return tensor.to(self.device, dtype, copy=True).contiguous()

    def read_matrix(self, name: str, shape: tuple[int, ...], part: Part) -> Tensor | Quantised:
        """Reads part of a matrix as `read` does, but leaves it quantised if the kernels take its stored codes."""
        return self.read(name, shape, part)

    def read_transposed(self, name: str, shape: tuple[int, ...], part: Part) -> Tensor:
        """Reads `part` of the transpose of a stack of matrices, which is stored with that `shape`."""
        experts, rows, columns = part
        return self.read(name, shape, (experts, columns, rows)).mT

    def layer(self, prefix: str, kind: LayerKind, load: Callable[[LayerKind], AnyLayer]) -> AnyLayer:
        """Loads a layer. Weights that only stand in for a model's may give one that they have loaded before."""
        return load(kind)


class SafetensorsWeights(Weights):
    def __init__(self, config: ModelConfig, device: torch.device, file: Path | None = None) -> None:
        """Reads the model's own checkpoint, unless another `file` of floats is given."""
        super().__init__(config, device)
        self._file = file
        self._checkpoint = config.checkpoint()

    def _stored_codes(self, name: str, shape: tuple[int, ...]) -> StoredMatrix | None:
        if self._file or not self._checkpoint.is_quantised(name):
            return None
        return read_stored(self._checkpoint, self.config.scheme, name, shape, self.device)

    def _dequantised(self, stored: StoredMatrix, part: Part) -> Tensor:
        return stored.dequantised()[part].to(self.config.dtype).contiguous()

    def read_matrix(self, name: str, shape: tuple[int, ...], part: Part) -> Tensor | Quantised:
        if not (stored := self._stored_codes(name, shape)):
            return self.read(name, shape, part)
        assert self.config.scheme
        usual = self.config.scheme.format
        if stored.keeps_its_codes(usual):
            rows, columns = part[-2:]
            return stored.regrouped(rows, columns, self.config.dtype)
        if usual.is_fp8:
            warn_once(f"{self.config.name} mixes e4m3 with {stored.codes.dtype}, so those weights are rounded again")
        return self._dequantised(stored, part)

    def read(self, name: str, shape: tuple[int, ...], part: Part = WHOLE) -> Tensor:
        if codes := self._stored_codes(name, shape):
            return self._dequantised(codes, part)
        path, stored_name = (self._file, name) if self._file else self._checkpoint.find(name)
        # The file is mapped anew for each tensor, so that the pages already read leave the process.
        with self._checkpoint.files.open_tensors(path) as file:
            if self._file and name not in set(file.keys()):
                raise ValueError(f"{path} has no tensor {name}")
            stored = file.get_slice(stored_name)
            if tuple(stored.get_shape()) != shape:
                raise ValueError(f"{stored_name} in {path} has shape {stored.get_shape()}, not {list(shape)}")
            if stored.get_dtype() not in ("F64", "F32", "F16", "BF16"):
                raise ValueError(f"{stored_name} in {path} is {stored.get_dtype()}, with no scales; {WHAT_TO_USE}")
            return self._own_copy(name, stored[part])


class DummyWeights(Weights):
    """Random weights that depend only on their names, so every worker and shard sees the same model."""

    def read(self, name: str, shape: tuple[int, ...], part: Part = WHOLE) -> Tensor:
        tensor = torch.ones(shape, dtype=self.config.dtype, device=self.device)
        if "norm" not in name and not tensor.is_meta:
            bound = shape[-1] ** -0.5
            generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
            tensor.uniform_(-bound, bound, generator=generator)
        return tensor if tensor[part].shape == shape else tensor[part].clone(memory_format=torch.contiguous_format)


class OverriddenWeights(Weights):
    """The weights of `base`, except that `read_whole` gives those in `names`: updated ones, or those with a LoRA."""

    def __init__(self, base: Weights, names: Container[str], read_whole: Callable[..., Tensor]) -> None:
        super().__init__(base.config, base.device)
        self._base = base
        self._names = names
        self._read_whole = read_whole

    def read(self, name: str, shape: tuple[int, ...], part: Part = WHOLE) -> Tensor:
        if name not in self._names:
            return self._base.read(name, shape, part)
        return self._own_copy(name, self._read_whole(name, shape)[part])

    def read_matrix(self, name: str, shape: tuple[int, ...], part: Part) -> Tensor | Quantised:
        return self.read(name, shape, part) if name in self._names else self._base.read_matrix(name, shape, part)
