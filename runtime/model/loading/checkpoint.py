"""Finds a checkpoint's tensors wherever transformers would: which file, and under which name."""

import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import torch

from runtime.model.loading.files import Files
from runtime.model.loading.hub import fetch, has_file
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


def has_weights(folder: Path) -> bool:
    """Whether a local folder with a config.json holds a model, and not only an adapter."""
    patterns = "model*.safetensors", _INDEX, "pytorch_model*.bin"
    has_a_usual_file = any(path for pattern in patterns for path in folder.glob(pattern))
    return has_a_usual_file or "transformers_weights" in read_json(folder / "config.json")


def usual_name(stored: str) -> str:
    """A base model's tensors lack the prefix, a wrapped model's have more, and bare parameters lack the suffix."""
    bare = re.sub(r"^((model|language_model|text_model)\.)+", "", stored)
    bare = re.sub(r"_proj(_scale(_inv)?)?$", r"_proj.weight\1", bare)
    bare = re.sub(r"\.(A_log|dt_bias)$", r".\1.weight", bare)
    bare = re.sub(r"^midlayer\.", "layers.0.", bare)  # as EAGLE-3's authors call a head's layer
    if tap := re.fullmatch(r"aux_norm_(low|mid|high)\.weight", bare):  # as SGLang once called a head's norms
        bare = f"fc_norm.{('low', 'mid', 'high').index(tap[1])}.weight"
    return bare if bare.startswith(HEAD) else f"model.{bare}"


class Checkpoint:
    def __init__(self, model: str, folder: str | Path, one_table: bool, files: Files) -> None:
        """With `one_table`, the embedding and the head stand in for each other if only one is stored."""
        self.model, self.files = model, files
        self._folder = Path(folder)
        self._one_table = one_table

    def _is_at_hand(self, filename: str) -> bool:
        return self.files.exists(self._folder / filename)

    def _fetch(self, filename: str) -> Path:
        if Path(filename).is_absolute() or ".." in Path(filename).parts:
            raise ValueError(f"{self.model} names the file {filename}, which is outside its folder")
        return self._folder / filename if self._is_at_hand(filename) else fetch(self.model, self._folder, filename)

    def _read_index(self, filename: str) -> dict[str, str]:
        index = self.files.read_json(path := self._fetch(filename))
        check_types(index, {"weight_map": dict[str, str]}, path, required=True)
        return index["weight_map"]

    @cached_property
    def _entry(self) -> str:
        """The one file of weights, or their index. The one file comes first, since an index may be left over."""
        path = self._folder / "config.json"
        if (named := self.files.read_json(path).get("transformers_weights")) is not None:
            if not (isinstance(named, str) and named.endswith((".safetensors", ".safetensors.index.json"))):
                raise ValueError(f"{path} is not valid: transformers_weights must name safetensors")
            return named
        if self._is_at_hand(_SINGLE_FILE) or not self._is_at_hand(_INDEX):
            return _SINGLE_FILE
        return _INDEX if self.files.is_pinned or not has_file(self.model, self._folder, _SINGLE_FILE) else _SINGLE_FILE

    @cached_property
    def _listed(self) -> dict[str, str]:
        """The file of each tensor that the index lists, by its stored name.

        An index that lists the one file is not left over. It adds files that transformers skips, such as an mtp head's.
        """
        if self._entry.endswith(".json"):
            return self._read_index(self._entry)
        if self._entry == _SINGLE_FILE and self._is_at_hand(_INDEX):
            with suppress(ValueError):  # a left-over index need not be valid
                if _SINGLE_FILE in (listed := self._read_index(_INDEX)).values():
                    return {name: filename for name, filename in listed.items() if filename != _SINGLE_FILE}
        return {}

    @cached_property
    def _places(self) -> dict[str, tuple[str, str]]:
        """Each tensor's file and stored name, by its usual name."""
        places = {usual_name(name): (filename, name) for name, filename in self._listed.items()}
        # A file that is at hand knows its tensors better than the index does.
        at_hand = sorted(filter(self._is_at_hand, set(self._listed.values())))
        for filename in at_hand if self._entry.endswith(".json") else [*at_hand, self._entry]:
            with self.files.open_tensors(self._fetch(filename)) as file:
                places |= {usual_name(name): (filename, name) for name in set(file.keys())}
        return places

    @property
    def paths(self) -> list[Path]:
        """Of all the files that it may read."""
        self._fetch(self._entry)
        index = [_INDEX] if self._listed and self._entry == _SINGLE_FILE else []
        return [self._folder / name for name in ("config.json", self._entry, *index, *set(self._listed.values()))]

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
        with self.files.open_tensors(path) as file:
            return file.get_tensor(stored_name)

    def has_a_head_of_its_own(self) -> bool:
        if any(map(self.is_quantised, TABLES)):
            return all(name in self or self.is_quantised(name) for name in TABLES)
        return all(name in self for name in TABLES) and not torch.equal(*map(self.whole, TABLES))

    def layers(self) -> int:
        numbers = (re.match(r"model\.layers\.(\d+)\.", name) for name in self._places)
        return max((int(number[1]) + 1 for number in numbers if number), default=0)
