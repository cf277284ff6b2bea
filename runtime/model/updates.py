"""New values for a model's tensors, as a trainer gives them: checked, and kept in files that every worker can read.

A worker that starts later loads the checkpoint with these files over it, so it needs nothing of the trainer.
"""

import os
import re
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from runtime.model.checkpoint import FINAL_NORM, NOT_TEXT, TABLES, Checkpoint, opened
from runtime.model.config import ModelConfig
from runtime.model.mtp import MTP_PREFIX, mtp_shapes
from runtime.model.tensors import is_stacked, own_name, stored_tensors
from runtime.model.weights import update_file

Named = Iterable[tuple[str, Tensor]]
NewWeights = str | os.PathLike[str] | Named | Mapping[str, Tensor]
_STACKED = re.compile(
    r"(.*layers\.\d+)\.\w+\.(experts\.gate_up_proj|input_linear|experts\.down_proj|output_linear)\.weight"
)
_ONE_EXPERT = re.compile(r"(.*layers\.\d+)\.\w+\.experts\.(\d+)\.(\w+)\.weight")
_EXPERT_ROLES = {"gate_proj": "expert_gate", "up_proj": "expert_up", "down_proj": "expert_down"}
_EXPERT_ROLES |= {"w1": "expert_gate", "w3": "expert_up", "w2": "expert_down"}


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        shutil.rmtree(folder, ignore_errors=True)


def _tensors_in(folder: str | os.PathLike[str]) -> Named:
    path = Path(folder).expanduser()
    if not (path / "config.json").is_file():
        raise ValueError(f"{path} is not a checkpoint's folder: it has no config.json")
    checkpoint = Checkpoint(str(path), path, one_table=False)
    return ((name, checkpoint.whole(name)) for name in checkpoint.names if not NOT_TEXT.search(name))


def _checked(source: Named | Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    if not isinstance(source, Iterable):
        raise ValueError(f"weights must be a checkpoint's folder or (name, tensor) pairs, not {type(source).__name__}")
    for pair in source.items() if isinstance(source, Mapping) else source:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise ValueError(f"each of the weights must be a (name, tensor) pair, not {type(pair).__name__}")
        name, tensor = pair
        if NOT_TEXT.search(name) or name.endswith(".inv_freq"):
            continue
        if not (isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.itemsize > 1) or tensor.is_meta:
            raise ValueError(f"{name} must be a tensor of 16, 32 or 64-bit floats, with its values")
        yield name, tensor.detach()


class _Experts:
    """transformers holds experts stacked, and saves them either way. This brings them into the checkpoint's form."""

    def __init__(self, config: ModelConfig, mtp: ModelConfig | None) -> None:
        self._config, self._mtp = config, mtp
        self.unstacked: dict[str, dict[tuple[str, int], Tensor]] = {}  # by the stack that they wait for

    def _config_of(self, layer: str) -> ModelConfig:
        return self._mtp if self._mtp and layer.startswith(MTP_PREFIX) else self._config

    def as_stored(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        if self._config.experts and (stacked := _STACKED.fullmatch(name)) and tensor.ndim == 3:
            roles = ["expert_gate", "expert_up"] if re.search("gate_up|input", stacked[2]) else ["expert_down"]
            yield from self._of_stack(stacked[1], roles, tensor)
        elif self._config.experts and (one := _ONE_EXPERT.fullmatch(name)) and one[3] in _EXPERT_ROLES:
            yield from self._of_one(one[1], _EXPERT_ROLES[one[3]], int(one[2]), tensor)
        else:
            yield name, tensor

    def _of_stack(self, layer: str, roles: list[str], tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        config = self._config_of(layer)
        if is_stacked(config, roles[0]):
            yield f"{layer}.{config.names[roles[0]]}.weight", tensor
            return
        if len(tensor) != config.experts:
            raise ValueError(f"the stack of {layer} has {len(tensor)} experts, not {config.experts}")
        for role, part in zip(roles, tensor.tensor_split(len(roles), dim=1), strict=True):
            for expert, matrix in enumerate(part):
                yield f"{layer}.{config.names[role].format(expert=expert)}.weight", matrix

    def _of_one(self, layer: str, role: str, expert: int, matrix: Tensor) -> Iterator[tuple[str, Tensor]]:
        config = self._config_of(layer)
        name = f"{layer}.{config.names[role].format(expert=expert)}.weight"
        if not is_stacked(config, role):
            yield name, matrix
            return
        if expert >= config.experts or matrix.shape != config.shape(role):
            raise ValueError(f"expert {expert} of {layer}, of shape {list(matrix.shape)}, does not fit {config.name}")
        roles = [role] if role == "expert_down" else ["expert_gate", "expert_up"]
        parts = self.unstacked.setdefault(name, {})
        parts[role, expert] = matrix.to("cpu", copy=True)
        if len(parts) == len(roles) * config.experts:
            del self.unstacked[name]
            yield (
                name,
                torch.stack([torch.cat([parts[role, each] for role in roles]) for each in range(config.experts)]),
            )


class Updates:
    def __init__(self) -> None:
        """Its `folder` is made at the first update."""
        self.folder = Path(tempfile.gettempdir(), f"outrider-weights-{secrets.token_hex(16)}")
        self._incoming = self.folder / "incoming"
        self.close = weakref.finalize(self, _remove, self.folder, os.getpid())

    def stage(self, source: NewWeights, config: ModelConfig, mtp: ModelConfig | None) -> list[str]:
        """Checks and copies all of it, and returns the usual names. Nothing is in force until `commit`."""
        if config.scheme:
            raise ValueError(
                f"{config.name} is stored quantised, so it cannot be updated; load floats with quantization"
            )
        self.folder.mkdir(0o700, exist_ok=True)
        shutil.rmtree(self._incoming, ignore_errors=True)
        self._incoming.mkdir()
        try:
            return self._copy(_tensors_in(source) if isinstance(source, str | os.PathLike) else source, config, mtp)
        except BaseException:
            shutil.rmtree(self._incoming)
            raise

    def _copy(self, source: Named | Mapping[str, Tensor], config: ModelConfig, mtp: ModelConfig | None) -> list[str]:
        shapes = tensor_shapes(config, mtp)
        experts = _Experts(config, mtp)
        names = dict[str, None]()
        has_one_table = config.tied_head or config.lora_unties
        for given, whole in _checked(source):
            if (usual := own_name(config, given)).startswith(MTP_PREFIX) and not mtp:
                continue
            for name, tensor in experts.as_stored(TABLES[0] if has_one_table and usual in TABLES else usual, whole):
                if name not in shapes:
                    raise ValueError(f"{config.name} has no tensor {given}")
                if tensor.shape != shapes[name]:
                    raise ValueError(f"{given} has shape {list(tensor.shape)}, and must have {list(shapes[name])}")
                # An adapter is merged in float32, so there its base keeps all that it has.
                self._keep(name, tensor.to("cpu", tensor.dtype if config.lora else config.dtype), name in names)
                names[name] = None
        for name in experts.unstacked:
            raise ValueError(f"{name} is one stack in {config.name}, so all its experts must be given together")
        if not names:
            raise ValueError("the update has no tensors")
        return list(names)

    def _keep(self, name: str, tensor: Tensor, is_repeated: bool) -> None:
        path = update_file(self._incoming, name)
        if not is_repeated:
            save_file({name: tensor.contiguous()}, path)
            return
        with opened(path) as file:
            if not torch.equal(file.get_tensor(name), tensor):
                cause = "the head is tied to it, and differs" if name == TABLES[0] else "with other values"
                raise ValueError(f"{name} is given twice: {cause}")

    def commit(self, names: Iterable[str]) -> None:
        for name in names:
            update_file(self._incoming, name).replace(update_file(self.folder, name))


def tensor_shapes(config: ModelConfig, mtp: ModelConfig | None) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(TABLES, (config.vocab_size, config.hidden_size))
    for layer, kind in enumerate(config.kinds):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in stored_tensors(config, kind)}
    return shapes | {FINAL_NORM: (config.hidden_size,)} | (mtp_shapes(mtp) if mtp else {})
