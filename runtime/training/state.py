"""What an unfinished run has done so far, in a file beside its answers."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from runtime.stored import Format, check_types

_FORMAT = Format("outrider-training", version=3)
_REQUIRED = ("fingerprint", "stages", "seconds", "tokens", "prompts", "distilling_from")
DEFAULT_MAX_TOKENS = 256  # and the only one before version 3


def write_atomically(path: Path, text: str) -> None:
    path.with_suffix(".partial").write_text(text)
    os.replace(path.with_suffix(".partial"), path)


@dataclass
class TrainingState:
    fingerprint: str
    stages: int
    max_tokens: int = DEFAULT_MAX_TOKENS
    chat_template_kwargs: dict[str, Any] | None = None
    exit_layer: int | None = None  # Before version 3 it was not stored.
    seconds: float = 0.0
    tokens: int = 0  # of the answers stored
    prompts: int = 0  # of the given ones, taken
    distilling_from: float | None = None  # the seconds at which that began
    layer: int = 0  # that the adapter started from, once distilling

    def write(self, path: Path) -> None:
        write_atomically(path, json.dumps(_FORMAT.stamp(asdict(self))))

    @classmethod
    def read(cls, path: Path) -> "TrainingState":
        stored = _FORMAT.read(path)
        check_types(stored, {name: cls.__annotations__[name] for name in _REQUIRED}, path, required=True)
        check_types(stored, cls.__annotations__, path)
        return cls(**{name: value for name, value in stored.items() if name in cls.__annotations__})
