"""Gives loaded weights new values where they lie, since graphs and recordings hold their addresses."""

from dataclasses import fields, is_dataclass

from torch import Tensor


def refill(held: object, new: object) -> None:
    """The two have one structure: tensors, within tuples, lists and dataclasses."""
    if isinstance(held, Tensor) and isinstance(new, Tensor):
        if held.data_ptr() != new.data_ptr():
            held.copy_(new)
    elif isinstance(held, list | tuple) and isinstance(new, list | tuple):
        for pair in zip(held, new, strict=True):
            refill(*pair)
    elif is_dataclass(held):
        for field in fields(held):
            refill(getattr(held, field.name), getattr(new, field.name))
