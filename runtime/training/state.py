"""What an unfinished run has done so far, in a file beside its answers."""

import itertools
import json
import os
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar

from runtime.stored import Format, check_types

_FORMAT = Format("outrider-training", version=3)
_REQUIRED = ("fingerprint", "stages", "seconds", "tokens", "prompts", "distilling_from")
DEFAULT_MAX_TOKENS = 256  # Before version 3 of the file, every run had this limit.
Prompt = TypeVar("Prompt")  # anything that JSON can hold


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(text)
    os.replace(partial, path)


def _checksum_with(checksum: int, prompt: object) -> int:
    return zlib.crc32(json.dumps(prompt, sort_keys=True).encode(), checksum)


@dataclass
class TrainingState:
    fingerprint: str
    stages: int
    max_tokens: int = DEFAULT_MAX_TOKENS
    chat_template_kwargs: dict[str, Any] | None = None
    exit_layer: int | None = None  # Files before version 3 do not store the exit layer.
    seconds: float = 0.0  # how much of the time budget is spent
    tokens: int = 0  # the tokens in the stored answers
    prompts: int = 0  # how many of the user's prompts have been taken
    prompts_checksum: int | None = None  # the checksum of the prompts taken, which the first two releases did not store
    distilling_from: float | None = None  # the run's `seconds` when distilling began
    layer: int = 0  # the model's layer that the adapter started as a copy of

    def untaken(self, prompts: Iterator[Prompt]) -> Iterator[Prompt]:
        """The prompts after those already taken, which must be the same ones. Each is counted as it is given."""
        checksum = reduce(_checksum_with, itertools.islice(prompts, self.prompts), 0)
        if self.prompts_checksum not in (None, checksum):
            raise ValueError(
                f"the unfinished run began with {self.prompts} other prompt(s); keep its -i, or choose another folder"
            )

        def counted(checksum: int) -> Iterator[Prompt]:
            for prompt in prompts:
                self.prompts += 1
                self.prompts_checksum = checksum = _checksum_with(checksum, prompt)
                yield prompt

        return counted(checksum)

    def write(self, path: Path) -> None:
        write_atomically(path, json.dumps(_FORMAT.stamp(asdict(self))))

    @classmethod
    def read(cls, path: Path) -> "TrainingState":
        stored = _FORMAT.read(path)
        check_types(stored, {name: cls.__annotations__[name] for name in _REQUIRED}, path, required=True)
        check_types(stored, cls.__annotations__, path)
        return cls(**{name: value for name, value in stored.items() if name in cls.__annotations__})
