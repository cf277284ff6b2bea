"""Checks of the values that users give. Each returns the value in its plain type, or raises ValueError."""

import math
from collections.abc import Callable
from dataclasses import field, fields
from functools import cache, partial
from numbers import Integral, Real
from typing import Any, get_args

Check = Callable[[str, Any], Any]  # takes a field's name and its value


def described(default: Any, help: str, check: Check, hashed: bool = True, **more: Any) -> Any:
    """A dataclass field that has a check, and is also a command-line flag."""
    return field(default=default, hash=hashed, metadata={"help": help, "check": check, **more})


@cache
def _checks_of(kind: type) -> list[tuple[str, Check, bool]]:
    """Each field's name, its check, and whether None is exempt. Where the default is empty, None means empty."""
    return [
        (each.name, each.metadata["check"], type(None) in get_args(each.type) and each.default != ())
        for each in fields(kind)
    ]


def check_fields(record: Any) -> None:
    """Replaces each `described` field of a dataclass with its checked value."""
    values = vars(record)
    for name, check, takes_none in _checks_of(record.__class__):
        if not (takes_none and values[name] is None):
            values[name] = check(name, values[name])


def shown(value: object) -> str:
    """A user's value, short enough for a one-line message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def check_integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ValueError(f"{name} must be an integer, not {shown(value)}")
    if not low <= int(value) <= high:
        limits = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise ValueError(f"{name} must be {limits}, not {shown(value)}")
    return int(value)


def check_number(name: str, value: Any, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or value < low or not value <= high:
        raise ValueError(f"{name} must be a number between {low:g} and {high:g}, not {shown(value)}")
    return float(value)


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be true or false, not {shown(value)}")
    return value


def as_list(value: Any) -> Any:
    """Turns an array or a tensor into a list, and returns anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def check_list(name: str, value: Any, most: int) -> tuple[Any, ...]:
    value = as_list(value)
    if value is not None and not isinstance(value, list | tuple):
        raise ValueError(f"{name} must be a list, not {shown(value)}")
    if value and len(value) > most:
        raise ValueError(f"{name} has {len(value)} entries; the limit is {most}")
    return tuple(value or ())


def integer(low: float, high: float = math.inf) -> Check:
    return partial(check_integer, low=low, high=high)


def number(low: float, high: float) -> Check:
    return partial(check_number, low=low, high=high)


SEED = integer(-(2**63), 2**64 - 1)
