"""Memory that another process can map. It has no name, so it needs no /dev/shm and is never left behind."""

import ctypes
import mmap
import os
import weakref

_MFD_CLOEXEC = 1


def memory_file() -> int:
    """The descriptor of a new, empty file in memory.

    This calls the C library, because a Python built on an old one, as conda-forge's is, lacks `os.memfd_create`.
    """
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"outrider", _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


class SharedMemory:
    """A mapping of a memory file. It begins as zeros, and a page costs nothing until it is touched."""

    def __init__(self, size: int, fd: int | None = None) -> None:
        """`fd` is an inherited descriptor to map, in place of new memory."""
        if fd is None:
            fd = memory_file()
            os.ftruncate(fd, size)
        self.fd = fd
        self.size = size
        weakref.finalize(self, os.close, fd)
        self.buffer = mmap.mmap(fd, size)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.buffer))
