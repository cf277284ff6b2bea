"""Files of JSON Lines that grow a line at a time, so that a kill can tear only the last line."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

# JSON allows these characters unescaped, but many readers take them for line ends.
_LINE_BREAKS = {0x85: "\\u0085", 0x2028: "\\u2028", 0x2029: "\\u2029"}


def line_of(value: Any) -> bytes:
    text = json.dumps(value, ensure_ascii=False) + "\n"
    return (text if text.isascii() else text.translate(_LINE_BREAKS)).encode()


def append(fd: int, values: Iterable[Any]) -> None:
    data = memoryview(b"".join(map(line_of, values)))
    while data:
        data = data[os.write(fd, data) :]


def values_in(file: BinaryIO) -> Iterator[Any]:
    """The value on each whole line, from the file's start."""
    file.seek(0)
    return (json.loads(line) for line in file if line.endswith(b"\n") and line.strip())


def drop_torn_line(path: Path) -> None:
    with path.open("r+b") as file:
        file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))


def copy_permissions(source: Path, fd: int) -> None:
    """Lets no one read the open file who cannot read `source`."""
    wanted = source.stat()
    actual = os.fstat(fd)
    mode = wanted.st_mode
    if wanted.st_gid != actual.st_gid:
        try:
            os.fchown(fd, -1, wanted.st_gid)
        except OSError:  # The group's rights must not pass to another group.
            mode &= ~0o070
    if mode != actual.st_mode and actual.st_uid == os.geteuid():  # Only a file's owner can change its mode.
        os.fchmod(fd, mode)
