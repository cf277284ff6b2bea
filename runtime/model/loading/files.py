"""Reads a model's files, and pins them so that an engine can load the same weights again for as long as it lives.

A pinned file of tensors is kept open, so removing or replacing it changes nothing. Child processes inherit the
descriptors. A file that is overwritten in place has lost its old contents, and reading it is an error.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from runtime.kernels.pages import untouched_pages_count
from runtime.stored import read_json


class PinnedFile(NamedTuple):
    fd: int
    size: int
    modified_ns: int

    @classmethod
    def of(cls, fd: int) -> "PinnedFile":
        status = os.fstat(fd)
        return cls(fd, status.st_size, status.st_mtime_ns)


@dataclass(frozen=True)
class Files:
    """The pinned files, by path. With nothing pinned, the methods read the disk as it is now."""

    documents: dict[str, dict[str, Any]] = field(default_factory=dict)  # the contents of the JSON files
    tensor_files: dict[str, PinnedFile] = field(default_factory=dict)

    @classmethod
    def pin(cls, paths: Iterable[Path]) -> "Files":
        """Pins those of the `paths` that exist. The caller must `close` the result."""
        files = cls()
        try:
            for path in filter(Path.exists, dict.fromkeys(paths)):
                if path.suffix == ".json":
                    files.documents[str(path)] = read_json(path)
                else:
                    files.tensor_files[str(path)] = PinnedFile.of(os.open(path, os.O_RDONLY))
        except (OSError, ValueError) as error:
            files.close()
            raise ValueError(f"cannot read {path}: {error.__cause__ or error}") from error
        return files

    @property
    def fds(self) -> list[int]:
        return [file.fd for file in self.tensor_files.values()]

    @property
    def is_pinned(self) -> bool:
        return bool(self.documents or self.tensor_files)

    def exists(self, path: Path) -> bool:
        if not self.is_pinned:
            return path.exists()
        return str(path) in self.documents or str(path) in self.tensor_files

    def read_json(self, path: Path) -> dict[str, Any]:
        return self.documents[str(path)] if str(path) in self.documents else read_json(path)

    def check_unchanged(self, path: Path) -> None:
        if (pinned := self.tensor_files.get(str(path))) and pinned != PinnedFile.of(pinned.fd):
            raise ValueError(
                f"{path} has been overwritten in place since the engine loaded it; "
                "give update_weights all of the weights, or start a new engine"
            )

    @contextmanager
    def open_tensors(self, path: Path) -> Iterator[Any]:
        """Gives safetensors' reader. Its tensors may be views of the file, so copy what must last."""
        pinned = self.tensor_files.get(str(path))
        backend = "pread" if untouched_pages_count() else "mmap"  # Mapping is several times faster.
        self.check_unchanged(path)
        try:
            with safe_open(f"/proc/self/fd/{pinned.fd}" if pinned else path, "pt", backend=backend) as file:
                yield file
        except (SafetensorError, OSError, MemoryError) as error:
            raise ValueError(f"cannot read {path}: {error}") from error
        self.check_unchanged(path)

    def close(self) -> None:
        while self.tensor_files:
            os.close(self.tensor_files.popitem()[1].fd)
