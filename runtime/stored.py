"""Reads and checks JSON files. Each file that Outrider writes for later names its kind and its format version."""

import json
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{path} does not hold a JSON object")
    return value


def _has_type(value: Any, kind: Any) -> bool:
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return any(_has_type(value, each) for each in inner)
    if origin is dict:
        return isinstance(value, dict) and all(_has_type(each, inner[1]) for each in value.values())
    if origin in (list, tuple):
        return isinstance(value, list) and all(_has_type(each, inner[0]) for each in value)
    return kind is Any or type(value) is kind or (kind is float and type(value) is int)


def check_types(fields: Mapping[str, Any], kinds: Mapping[str, Any], path: Path, required: bool = False) -> None:
    for name, kind in kinds.items():
        if name not in fields and required:
            raise ValueError(f"{path} is not valid: {name} is missing")
        if name in fields and not _has_type(fields[name], kind):
            wanted = kind.__name__ if type(kind) is type else str(kind).replace("typing.", "")
            raise ValueError(f"{path} is not valid: {name} must be {wanted}, not {repr(fields[name])[:60]}")


class Format:
    def __init__(self, kind: str, version: int) -> None:
        """Files of this `kind` are written as `version`, and read in every version up to that."""
        self._kind = kind
        self._version = version

    def stamp(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {"format": self._kind, "version": self._version, **fields}

    def fields(self, stamped: Any, path: Path) -> dict[str, Any]:
        if not isinstance(stamped, dict) or stamped.get("format") != self._kind:
            raise ValueError(f"{path} is not an {self._kind} file")
        if (version := stamped.get("version")) not in range(1, self._version + 1):
            raise ValueError(f"{path} has format version {version!r}, and this release reads up to {self._version}")
        return {name: value for name, value in stamped.items() if name not in ("format", "version")}

    def read(self, path: Path) -> dict[str, Any]:
        return self.fields(read_json(path), path)
