"""Memory that another process can map. It has no name, so it needs no /dev/shm and is never left behind."""

import ctypes
import mmap
import os
import weakref


class SharedMemory:
    """Zeroed, and a page costs nothing until it is touched."""

    def __init__(self, size: int, fd: int | None = None) -> None:
        """`fd` is an inherited descriptor to map, in place of new memory."""
        if fd is None:
            fd = os.memfd_create("outrider")
            os.ftruncate(fd, size)
        self.fd, self.size = fd, size
        weakref.finalize(self, os.close, fd)
        self.buffer = mmap.mmap(fd, size)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.buffer))
