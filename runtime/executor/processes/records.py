"""Typed messages between processes. They travel as msgpack, and are rebuilt from their annotations.

Nothing is pickled, so a peer on another machine can send only the plain values of a registered class.
"""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import msgpack

Kind = TypeVar("Kind", bound=type)
Rebuild = Callable[[Any], Any]
_KINDS: dict[str, type] = {}


def message(kind: Kind) -> Kind:
    """Lets a named tuple or a dataclass be sent by itself. The records within it need no decorator."""
    assert _KINDS.setdefault(kind.__name__, kind) is kind, f"two messages are called {kind.__name__}"
    return kind


def _fields_of(record: Any) -> list[Any]:
    return [getattr(record, field.name) for field in dataclasses.fields(record)]


def encode(record: object) -> bytes:
    return msgpack.packb((type(record).__name__, record), default=_fields_of)


def _record_rebuilder(kind: type) -> Rebuild:
    rebuilders = map(_rebuilder, typing.get_type_hints(kind).values())
    nested = [(index, rebuild) for index, rebuild in enumerate(rebuilders) if rebuild]

    def rebuild_record(fields: list[Any]) -> Any:
        for index, rebuild in nested:
            if fields[index]:  # None and an empty list stay as they are.
                fields[index] = rebuild(fields[index])
        return kind(*fields)

    return rebuild_record


@functools.cache
def _rebuilder(annotation: Any) -> Rebuild | None:
    """The function that turns what msgpack gives into a value of that type, or None if nothing needs to change."""
    origin = typing.get_origin(annotation)
    inner = typing.get_args(annotation)
    if dataclasses.is_dataclass(annotation) or hasattr(annotation, "_fields"):
        return _record_rebuilder(typing.cast(type, annotation))
    if origin in (list, Sequence) and (each := _rebuilder(inner[0])):
        return lambda items: [None if item is None else each(item) for item in items]
    if origin in (dict, Mapping) and (each_value := _rebuilder(inner[1])):
        return lambda items: {key: None if item is None else each_value(item) for key, item in items.items()}
    if origin in (types.UnionType, typing.Union):  # A record may be in a union only with None.
        return next(filter(None, map(_rebuilder, inner)), None)
    return None


class Decoder(msgpack.Unpacker):
    """Iterates over the messages in a stream of bytes, which `feed` takes in pieces of any size."""

    def __init__(self) -> None:
        super().__init__(max_buffer_size=2**30)

    def __next__(self) -> Any:
        name, fields = super().__next__()
        return typing.cast(Rebuild, _rebuilder(_KINDS[name]))(fields)
