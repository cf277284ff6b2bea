"""`outrider.h` for ctypes, which makes this process a host that already has Python."""

import ctypes
from ctypes import POINTER, c_char, c_char_p, c_int, c_int32, c_size_t, c_uint64, c_void_p
from importlib.resources import files


class Request(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("id", c_uint64),
        ("json", c_char_p),
        ("token_ids", POINTER(c_int32)),
        ("token_count", c_size_t),
    )


class Event(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("request", c_uint64),
        ("sample", c_int32),
        ("last", c_int32),
        ("status", c_int),
        ("token_ids", POINTER(c_int32)),
        ("token_count", c_size_t),
        ("text", POINTER(c_char)),
        ("text_size", c_size_t),
        ("finish_reason", c_char_p),
        ("json", c_char_p),
        ("error", c_char_p),
    )


def load() -> ctypes.CDLL:
    library = ctypes.CDLL(str(files("runtime.embed") / "liboutrider.so"))
    library.outrider_last_error.restype = c_char_p
    library.outrider_cancel.argtypes = c_void_p, c_uint64
    library.outrider_next_events.argtypes = c_void_p, c_uint64, c_int32, POINTER(Event), c_size_t, POINTER(c_size_t)
    return library
