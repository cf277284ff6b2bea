"""Bad input is a ValueError, and leaves the engine usable. EngineError is the other kind of failure."""

from pathlib import Path
from typing import Any


class EngineError(RuntimeError):
    """The engine has failed or is closed, and cannot go on."""


def check_version(stored: dict[str, Any], path: Path, kind: str, version: int) -> dict[str, Any]:
    """Each file that Outrider writes for later names its kind and its format version."""
    if stored.get("format") != kind:
        raise ValueError(f"{path} is not an {kind} file")
    if stored.get("version") != version:
        raise ValueError(
            f"{path} has format version {stored.get('version')!r}, and this release reads version {version}"
        )
    return stored
