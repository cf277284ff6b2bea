"""Imports transformers' config classes without its modelling code, which takes half as long to import as torch.

A config's validators import `transformers.activations` only for its table of names, and that module imports the rest.
"""

import importlib
import sys
from collections import UserDict
from contextlib import suppress
from functools import cache, cached_property
from types import ModuleType
from typing import Any

from runtime.garbage import no_collection

_ACTIVATIONS = "transformers.activations"


class _LazyActivations(UserDict[str, Any]):
    """transformers' table of activations, which is imported when it is first read."""

    def __init__(self) -> None:
        """UserDict's own would give it an empty table."""

    @cached_property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        return importlib.import_module(_ACTIVATIONS).ACT2FN


@cache
def _import_validators_alone() -> None:
    placeholder = ModuleType(_ACTIVATIONS)
    vars(placeholder)["ACT2FN"] = _LazyActivations()
    if sys.modules.setdefault(_ACTIVATIONS, placeholder) is not placeholder:
        return
    try:
        with suppress(ImportError):  # Validators that need more of the module import all of it later, as usual.
            importlib.import_module("transformers.utils.type_validators")
    finally:
        del sys.modules[_ACTIVATIONS]


@no_collection()
def config_class(model_type: str) -> Any:
    import transformers

    _import_validators_alone()
    return transformers.CONFIG_MAPPING[model_type]
