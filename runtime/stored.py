"""Reading JSON files. Each that Outrider writes for later names its kind and its format version."""

import json
from pathlib import Path
from typing import Any


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{path} does not hold a JSON object")
    return value


class Format:
    def __init__(self, kind: str, version: int) -> None:
        self._kind, self._version = kind, version

    def stamp(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {"format": self._kind, "version": self._version, **fields}

    def fields(self, stamped: dict[str, Any], path: Path) -> dict[str, Any]:
        if stamped.get("format") != self._kind:
            raise ValueError(f"{path} is not an {self._kind} file")
        if (version := stamped.get("version")) != self._version:
            raise ValueError(f"{path} has format version {version!r}, and this release reads version {self._version}")
        return {name: value for name, value in stamped.items() if name not in ("format", "version")}

    def read(self, path: Path) -> dict[str, Any]:
        return self.fields(read_json(path), path)
