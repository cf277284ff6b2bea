"""Finds a checkpoint's tensors wherever transformers would: which file, and under which name."""

import re
from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import torch

from runtime.kernels.quantised import MXFP4, NVFP4, WeightFormat
from runtime.model.loading.files import Files
from runtime.model.loading.hub import fetch, hub_has_file, is_folder
from runtime.stored import check_types, read_json

TABLES = EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
FINAL_NORM = "model.norm.weight"
PER_LAYER_TABLE = "model.embed_tokens_per_layer.weight"
PER_LAYER_PROJECTION = "model.per_layer_model_projection.weight"
PER_LAYER_NORM = "model.per_layer_projection_norm.weight"
_BARE_PARAMETERS = r"A_log|dt_bias|D|sinks|e_score_correction_bias|layer_scalar|router\.scale|per_expert_scale"
# A quantised module stores one of the marks, and may store the other parts. Fingerprints depend on their order.
_QUANTISED_MARKS = ("qweight", "weight_scale", "weight_scale_inv")
_OTHER_PARTS = (
    "qzeros", "scales", "g_idx", "weight_packed", "weight_zero_point", "weight_g_idx",
    "weight_blocks", "weight_scale_2", "weight_global_scale",
)  # fmt: skip
_GPT_OSS_PARTS = {"bias": "bias", "blocks": "weight_blocks", "scales": "weight_scale"}
NOT_TEXT = re.compile(r"vision|visual|audio|multi_modal_projector")  # matches the names of a tower's tensors
_SINGLE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def has_weights(folder: Path) -> bool:
    """Whether a local folder with a config.json holds a model, and not only an adapter."""
    patterns = "model*.safetensors", _INDEX, "pytorch_model*.bin"
    has_a_usual_file = any(path for pattern in patterns for path in folder.glob(pattern))
    return has_a_usual_file or "transformers_weights" in read_json(folder / "config.json")


def canonical_name(stored: str) -> str:
    """The name that Outrider knows a tensor by: the one that it has in a plain `...ForCausalLM` checkpoint.

    A base model's tensors lack the `model.` prefix, a wrapped model's have more, and bare parameters lack `.weight`.
    """
    bare = re.sub(r"^((model|language_model|text_model|backbone)\.)+", "", stored)
    bare = re.sub(r"_proj(_scale(_inv)?)?$", r"_proj.weight\1", bare)
    bare = re.sub(r"_proj_(bias|blocks|scales)$", lambda found: f"_proj.{_GPT_OSS_PARTS[found[1]]}", bare)
    bare = re.sub(rf"\.({_BARE_PARAMETERS})$", r".\1.weight", bare)
    bare = re.sub(r"^embeddings?\.", "embed_tokens.", re.sub(r"^norm_f\.", "norm.", bare))
    # The names from here on are those that some trainers give a draft head's tensors.
    bare = re.sub(r"^midlayer\.", "layers.0.", bare)
    bare = {"encoder.fc.weight": "fc.weight", "encoder.output_norm_enc.weight": "hidden_norm.weight"}.get(bare, bare)
    if tap := re.fullmatch(r"aux_norm_(low|mid|high)\.weight", bare):
        bare = f"fc_norm.{('low', 'mid', 'high').index(tap[1])}.weight"
    return bare if bare.startswith("lm_head") else f"model.{bare}"


class Checkpoint:
    def __init__(self, model: str, folder: str | Path, one_table: bool, files: Files) -> None:
        """With `one_table`, the embedding and the head stand in for each other if only one is stored."""
        self.model = model
        self.files = files
        self._folder = Path(folder)
        self._one_table = one_table

    def _is_local(self, filename: str) -> bool:
        return self.files.exists(self._folder / filename)

    def _fetch(self, filename: str) -> Path:
        if Path(filename).is_absolute() or ".." in Path(filename).parts:
            raise ValueError(f"{self.model} names the file {filename}, which is outside its folder")
        return self._folder / filename if self._is_local(filename) else fetch(self.model, self._folder, filename)

    def _read_index(self, filename: str) -> dict[str, str]:
        index = self.files.read_json(path := self._fetch(filename))
        check_types(index, {"weight_map": dict[str, str]}, path, required=True)
        return index["weight_map"]

    @cached_property
    def _main_file(self) -> str:
        """The name of the single file of weights, or else of the index, which may be left over from an older save."""
        path = self._folder / "config.json"
        if (named := self.files.read_json(path).get("transformers_weights")) is not None:
            if not (isinstance(named, str) and named.endswith((".safetensors", ".safetensors.index.json"))):
                raise ValueError(f"{path} is not valid: transformers_weights must name safetensors")
            return named
        if self._is_local(_SINGLE_FILE) or not self._is_local(_INDEX):
            return _SINGLE_FILE
        may_download = not (self.files.is_pinned or is_folder(self.model))
        return _SINGLE_FILE if may_download and hub_has_file(self.model, self._folder, _SINGLE_FILE) else _INDEX

    @cached_property
    def _listed(self) -> dict[str, str]:
        """The file of each tensor that the index lists, by the tensor's stored name.

        An index that lists the single file is not left over: it adds files that transformers skips, such as MTP heads.
        """
        if self._main_file.endswith(".json"):
            return self._read_index(self._main_file)
        if self._main_file == _SINGLE_FILE and self._is_local(_INDEX):
            with suppress(ValueError):  # A left-over index need not be valid.
                if _SINGLE_FILE in (listed := self._read_index(_INDEX)).values():
                    return {name: filename for name, filename in listed.items() if filename != _SINGLE_FILE}
        return {}

    @cached_property
    def _places(self) -> dict[str, tuple[str, str]]:
        """Each tensor's file and stored name, by its canonical name."""
        places = {canonical_name(name): (filename, name) for name, filename in self._listed.items()}
        # An index can be wrong, so a file that needs no download is asked for its own tensors.
        local = sorted(filter(self._is_local, set(self._listed.values())))
        for filename in local if self._main_file.endswith(".json") else [*local, self._main_file]:
            with self.files.open_tensors(self._fetch(filename)) as file:
                places |= {canonical_name(name): (filename, name) for name in set(file.keys())}
        return places

    @property
    def paths(self) -> list[Path]:
        """The paths of all the files that this checkpoint may read."""
        self._fetch(self._main_file)
        index = [_INDEX] if self._listed and self._main_file == _SINGLE_FILE else []
        return [self._folder / name for name in ("config.json", self._main_file, *index, *set(self._listed.values()))]

    @property
    def names(self) -> list[str]:
        return sorted(self._places)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def is_quantised(self, name: str) -> bool:
        """Whether a matrix is stored as codes. `name` is the one that the matrix would have as floats."""
        return any(f"{name.removesuffix('.weight')}.{part}" in self for part in _QUANTISED_MARKS)

    def fp4_format(self, name: str) -> WeightFormat | None:
        """The format of a matrix that is stored as codes, if they are 4-bit floats."""
        module = name.removesuffix(".weight")
        if any(f"{module}.{part}" in self for part in ("weight_scale_2", "weight_global_scale")):
            return NVFP4
        is_packed = any(f"{module}.{part}" in self for part in ("weight_blocks", "weight_packed"))
        return MXFP4 if is_packed and self._dtype_of(f"{module}.weight_scale") == "U8" else None

    def is_e4m3(self) -> bool:
        """Whether the first matrix of 8-bit codes is e4m3. No config.json tells the kinds of FP8 apart."""
        coded = (name for name in self.names if name.endswith(".weight") and self.is_quantised(name))
        first = next((name for name in coded if not self.fp4_format(name)), None)
        return first is not None and self._dtype_of(first) == "F8_E4M3"

    def _dtype_of(self, name: str) -> str:
        path, stored_name = self.find(name)
        with self.files.open_tensors(path) as file:
            return file.get_slice(stored_name).get_dtype()

    def parts_of(self, name: str) -> list[str]:
        """The names of all that is stored for a tensor: itself, or its codes, scales and zeros."""
        if not self.is_quantised(name):
            return [name]
        names = (f"{name.removesuffix('.weight')}.{part}" for part in ("weight", *_QUANTISED_MARKS, *_OTHER_PARTS))
        return [name for name in names if name in self]

    def find(self, name: str) -> tuple[Path, str]:
        """A tensor's file, which is downloaded if need be, and its name there."""
        if name in TABLES and name not in self._places and self._one_table:
            name = HEAD if name == EMBEDDING else EMBEDDING
        if name not in self._places:
            raise ValueError(f"{self.model} has no tensor {name}")
        filename, stored_name = self._places[name]
        return self._fetch(filename), stored_name

    def whole(self, name: str) -> torch.Tensor:
        path, stored_name = self.find(name)
        with self.files.open_tensors(path) as file:
            return file.get_tensor(stored_name)

    def shape_of(self, name: str) -> list[int]:
        path, stored_name = self.find(name)
        with self.files.open_tensors(path) as file:
            return file.get_slice(stored_name).get_shape()

    def shapes_under(self, prefix: str) -> dict[str, list[int]]:
        """The shape of each tensor whose name has that prefix, by the rest of its name."""
        names_by_file = defaultdict(list)
        for name in self.names:
            if name.startswith(f"{prefix}."):
                names_by_file[self._places[name][0]].append(name)
        shapes: dict[str, list[int]] = {}
        for filename, names in names_by_file.items():
            with self.files.open_tensors(self._fetch(filename)) as file:
                shapes |= {
                    name.removeprefix(prefix): file.get_slice(self._places[name][1]).get_shape() for name in names
                }
        return dict(sorted(shapes.items()))

    def has_a_head_of_its_own(self) -> bool:
        if any(map(self.is_quantised, TABLES)):
            return all(name in self or self.is_quantised(name) for name in TABLES)
        return all(name in self for name in TABLES) and not torch.equal(*map(self.whole, TABLES))

    def layers(self) -> int:
        numbers = (re.match(r"model\.layers\.(\d+)\.", name) for name in self._places)
        return max((int(number[1]) + 1 for number in numbers if number), default=0)
