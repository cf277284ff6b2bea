"""Gives loaded weights new values where they lie, since graphs and recordings hold their addresses."""

from dataclasses import fields, is_dataclass

from torch import Tensor


def load_in_place(held: object, new: object) -> None:
    """Copies each tensor of `new` into its counterpart in `held`. Both nest tuples, lists and dataclasses alike."""
    if isinstance(held, Tensor) and isinstance(new, Tensor):
        if held.data_ptr() != new.data_ptr():
            held.copy_(new)
    elif isinstance(held, list | tuple) and isinstance(new, list | tuple):
        for held_item, new_item in zip(held, new, strict=True):
            load_in_place(held_item, new_item)
    elif is_dataclass(held):
        for field in fields(held):
            load_in_place(getattr(held, field.name), getattr(new, field.name))
