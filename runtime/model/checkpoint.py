"""Finds a checkpoint's tensors wherever transformers would: which file, and under which name."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from runtime.kernels.pages import untouched_pages_count
from runtime.model.hub import fetch
from runtime.stored import check_types, read_json

EMBEDDING, HEAD, FINAL_NORM = "model.embed_tokens", "lm_head", "model.norm.weight"
TABLES = f"{EMBEDDING}.weight", f"{HEAD}.weight"
# What a quantised module may store in the place of its `weight`, or beside it. It has one of the first three.
_QUANTISED_PARTS = (
    "qweight", "weight_scale", "weight_scale_inv", "qzeros", "scales", "g_idx", "weight_packed", "weight_zero_point",
    "weight_g_idx",
)  # fmt: skip
NOT_TEXT = re.compile(r"vision|visual|multi_modal_projector")  # in the names of a tower's tensors
_SINGLE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    try:  # mapping is several times faster
        with safe_open(path, "pt", backend="pread" if untouched_pages_count() else "mmap") as file:
            yield file
    except (SafetensorError, OSError, MemoryError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def usual_name(stored: str) -> str:
    """A base model's tensors lack the prefix, a wrapped model's have more, and bare parameters lack the suffix."""
    bare = re.sub(r"^((model|language_model|text_model)\.)+", "", stored)
    bare = re.sub(r"_proj(_scale(_inv)?)?$", r"_proj.weight\1", bare)
    bare = re.sub(r"\.(A_log|dt_bias)$", r".\1.weight", bare)
    bare = re.sub(r"^midlayer\.", "layers.0.", bare)  # as EAGLE-3's authors call a head's layer
    return bare if bare.startswith(HEAD) else f"model.{bare}"


class Checkpoint:
    def __init__(self, model: str, folder: str | Path, one_table: bool) -> None:
        """With `one_table`, the embedding and the head stand in for each other if only one is stored."""
        self.model = model
        self._folder = Path(folder)
        self._one_table = one_table

    @cached_property
    def _entry(self) -> str:
        """The one file of weights, or their index."""
        named = read_json(self._folder / "config.json").get("transformers_weights")
        if named is None:
            is_sharded = (self._folder / _INDEX).exists() and not (self._folder / _SINGLE_FILE).exists()
            return _INDEX if is_sharded else _SINGLE_FILE
        if not (isinstance(named, str) and named.endswith((".safetensors", ".safetensors.index.json"))):
            raise ValueError(f"{self._folder / 'config.json'} is not valid: transformers_weights must name safetensors")
        return named

    def _fetch(self, filename: str) -> Path:
        if Path(filename).is_absolute() or ".." in Path(filename).parts:
            raise ValueError(f"{self.model} names the file {filename}, which is outside its folder")
        return fetch(self.model, self._folder, filename)

    @cached_property
    def _places(self) -> dict[str, tuple[str, str]]:
        """Each tensor's file and stored name, by its usual name."""
        path = self._fetch(self._entry)
        if self._entry.endswith(".json"):
            index = read_json(path)
            check_types(index, {"weight_map": dict[str, str]}, path, required=True)
            listed = index["weight_map"]
            filenames = sorted(set(index["weight_map"].values()))
        else:
            listed, filenames = {}, [self._entry]
        # A file that is at hand knows its tensors better than the index does.
        places = {usual_name(name): (filename, name) for name, filename in listed.items()}
        for filename in (each for each in filenames if not listed or (self._folder / each).exists()):
            with opened(self._fetch(filename)) as file:
                places |= {usual_name(name): (filename, name) for name in set(file.keys())}
        return places

    @property
    def names(self) -> list[str]:
        return sorted(self._places)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def is_quantised(self, name: str) -> bool:
        """`name` is the one that a matrix has as floats."""
        return any(f"{name.removesuffix('.weight')}.{part}" in self for part in _QUANTISED_PARTS[:3])

    def parts_of(self, name: str) -> list[str]:
        """The names of all that is stored for a tensor."""
        if not self.is_quantised(name):
            return [name]
        names = (f"{name.removesuffix('.weight')}.{part}" for part in ("weight", *_QUANTISED_PARTS))
        return [name for name in names if name in self]

    def find(self, name: str) -> tuple[Path, str]:
        """A tensor's file, which is downloaded if need be, and its name there."""
        if name in TABLES and name not in self._places and self._one_table:
            name = TABLES[1 - TABLES.index(name)]
        if name not in self._places:
            raise ValueError(f"{self.model} has no tensor {name}")
        filename, stored_name = self._places[name]
        return self._fetch(filename), stored_name

    def whole(self, name: str) -> torch.Tensor:
        path, stored_name = self.find(name)
        with opened(path) as file:
            return file.get_tensor(stored_name)

    def has_a_head_of_its_own(self) -> bool:
        if any(map(self.is_quantised, TABLES)):
            return all(name in self or self.is_quantised(name) for name in TABLES)
        return all(name in self for name in TABLES) and not torch.equal(*map(self.whole, TABLES))

    def layers(self) -> int:
        numbers = (re.match(r"model\.layers\.(\d+)\.", name) for name in self._places)
        return max((int(number[1]) + 1 for number in numbers if number), default=0)
