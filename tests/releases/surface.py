"""The public surface of the `runtime` that is imported, as plain values."""

import dataclasses
import inspect
import re

import runtime
import runtime.migration
from runtime.engine.config.options import EngineOptions
from tests.support import run_python

COMMANDS = ("generate", "serve", "train", "plan")
# The docs name only these members of the classes that also serve the pool.
DOCUMENTED = {
    "HostStore": ["__init__", "reserve", "release"],
    "Extent": ["valid", "version", "roll_back"],
    "Copy": ["bytes", "length", "started", "seconds", "done", "wait"],
}


def parameters(function):
    def default(parameter):
        return "required" if parameter.default is parameter.empty else repr(parameter.default)

    return [[each.name, each.kind.name, default(each)] for each in inspect.signature(function).parameters.values()]


def members(cls):
    """Each public member, with its parameters if it is a function."""
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    protocols = ("__init__", "__enter__", "__exit__", "__aenter__", "__aexit__")
    public = [name for name in vars(cls) if not name.startswith("_") or name in protocols]
    found = {name: getattr(cls, name, None) for name in DOCUMENTED.get(cls.__name__, fields + public)}
    return {name: parameters(value) if inspect.isfunction(value) else None for name, value in found.items()}


def classes():
    modules = (runtime, runtime.migration)
    return {f"{each.__name__}.{name}": members(getattr(each, name)) for each in modules for name in each.__all__}


def options():
    return {field.name: field.default for field in dataclasses.fields(EngineOptions)}


def flags(command):
    text = run_python("-m", f"runtime.{command}", "--help").stdout
    return sorted(set(re.findall(r"(?:^  |, )(--?[a-z][a-z-]*)", text, re.MULTILINE)))
