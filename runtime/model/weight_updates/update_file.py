"""The file that holds an engine's updated weights, so that `wake_up` and a replaced worker load them again.

The file has no name. So nothing can remove or replace it, and it goes with the last process that has it open, however
that process ends. It is on disk, so that a sleeping engine holds no memory. Workers inherit its descriptor.

Its first bytes point to an index, which says where each tensor lies. An update writes its tensors and a new index to
unused space, and takes effect when the pointer is changed.
"""

import mmap
import os
import struct
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import msgpack

_POINTER = struct.Struct("QQ")  # the index's offset and size
_MOST_PIECE_BYTES = 2**24
_forks = 0  # A fork is counted before it happens, so that both the parent and the child see the count change.


def _count_a_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_a_fork)


class Entry(NamedTuple):
    """Where a tensor, or the index, lies in the file."""

    offset: int  # a multiple of the page size, so that it can be mapped
    size: int
    dtype_name: str = ""
    is_merged: bool = False  # The tensor is from an adapted model, so the engine's own LoRA does not apply to it.


def _index_entry(fd: int) -> Entry:
    pointer = os.pread(fd, _POINTER.size, 0).ljust(_POINTER.size, b"\0")  # An empty file has an empty index.
    return Entry(*_POINTER.unpack(pointer))


def mapped(fd: int, entry: Entry) -> mmap.mmap:
    return mmap.mmap(fd, entry.size, access=mmap.ACCESS_COPY, offset=entry.offset)


def read_index(fd: int) -> dict[str, Entry]:
    """The tensors that are in force, by name."""
    index = _index_entry(fd)
    if not index.size:
        return {}
    return {name: Entry(*entry) for name, entry in msgpack.unpackb(mapped(fd, index)).items()}


def pieces_of(fd: int, names: Iterable[str]) -> Iterator[tuple[int, bytes]]:
    """The (offset, bytes) writes that bring a copy of the file up to date after the tensors `names` have changed."""
    index = read_index(fd)
    for entry in (*(index[name] for name in names), _index_entry(fd), Entry(0, _POINTER.size)):
        end = entry.offset + entry.size
        for offset in range(entry.offset, end, _MOST_PIECE_BYTES):
            yield offset, os.pread(fd, min(_MOST_PIECE_BYTES, end - offset), offset)


@contextmanager
def _naming_the_folder() -> Iterator[None]:
    """Turns an error such as a full disk into one that names the folder, since the file has no name."""
    try:
        yield
    except OSError as error:
        advice = "make room there, or start the engine with another TMPDIR"
        raise ValueError(f"cannot keep new weights in {tempfile.gettempdir()}: {error.strerror}; {advice}") from error


def new_file() -> int:
    with _naming_the_folder(), tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def write_at(fd: int, offset: int, data: bytes | memoryview) -> None:
    rest = memoryview(data)
    with _naming_the_folder():
        while rest:
            written = os.pwrite(fd, rest, offset)
            rest, offset = rest[written:], offset + written


def _padded(size: int) -> int:
    return -(-size // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY


class UpdateFile:
    """Writes the file. An update calls `open`, `stage` for each tensor, `seal`, `commit`, and in any case `release`."""

    def __init__(self) -> None:
        self.fd = os.open(os.devnull, os.O_RDONLY)  # /dev/null reads as no updates, until `open` replaces it.
        self.staged: dict[str, Entry] = {}
        self.in_force: dict[str, Entry] = {}
        self._forks_when_made: int | None = None
        self._end = _padded(_POINTER.size)
        self._free: dict[int, list[int]] = defaultdict(list)  # offsets, by padded size
        self._in_use: set[Entry] = set()
        self._index = self._staged_index = Entry(0, 0)

    def open(self) -> None:
        """Makes the file, unless it has been made."""
        if self._forks_when_made is None:
            self._move_to_a_new_file()

    def unshare(self) -> None:
        """Takes a private copy of the file if the process has forked, since parent and child then read the same one."""
        if self._forks_when_made != _forks:
            self._move_to_a_new_file()

    def _move_to_a_new_file(self) -> None:
        """Copies what is in force to a new file, which takes over the descriptor that the model's config holds."""
        fd = new_file()
        try:
            for offset, data in pieces_of(self.fd, self.in_force):
                write_at(fd, offset, data)
            os.dup2(fd, self.fd, inheritable=False)
        finally:
            os.close(fd)
        self._forks_when_made = _forks

    def _write(self, data: bytes | memoryview, dtype_name: str = "", is_merged: bool = False) -> Entry:
        """Writes to a free place of that size. A tensor thus alternates between two, and the file stops growing."""
        size = _padded(len(data))
        if not self._free[size]:
            self._free[size].append(self._end)
            self._end += size
        entry = Entry(self._free[size].pop(), len(data), dtype_name, is_merged)
        self._in_use.add(entry)
        write_at(self.fd, entry.offset, data)
        return entry

    def stage(self, name: str, data: memoryview, dtype_name: str, is_merged: bool) -> None:
        self.staged[name] = self._write(data, dtype_name, is_merged)

    def seal(self) -> None:
        """Writes all else that needs room on the disk, so that `commit` cannot fail."""
        self._staged_index = self._write(msgpack.packb(self.in_force | self.staged))
        self._point_to(self._index)  # The pointer keeps its value, and now has its place on the disk.

    def commit(self) -> None:
        self._point_to(self._staged_index)
        self.in_force, self._index = self.in_force | self.staged, self._staged_index

    def _point_to(self, index: Entry) -> None:
        write_at(self.fd, 0, _POINTER.pack(index.offset, index.size))

    def release(self) -> None:
        """Gives back the space of all that is not in force. No worker may still be reading what was replaced."""
        self.staged = {}
        unused = self._in_use - {self._index, *self.in_force.values()}
        self._in_use -= unused
        file_size = os.fstat(self.fd).st_size
        for entry in unused:
            self._free[_padded(entry.size)].append(entry.offset)
            if (size := min(entry.size, file_size - entry.offset)) > 0:  # A write may have failed halfway.
                # A file system that cannot make holes keeps the space until it is used again.
                with suppress(OSError), mmap.mmap(self.fd, size, offset=entry.offset) as pages:
                    pages.madvise(mmap.MADV_REMOVE)
