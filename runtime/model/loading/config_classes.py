"""Imports transformers' config classes without two costs that together take as long as most of importing torch."""

import importlib
import sys
from collections import UserDict
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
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
    """Keeps the modelling code out. `transformers.activations` imports it, and validators need only its names."""
    placeholder = ModuleType(_ACTIVATIONS)
    vars(placeholder)["ACT2FN"] = _LazyActivations()
    if sys.modules.setdefault(_ACTIVATIONS, placeholder) is not placeholder:
        return
    try:
        with suppress(ImportError):  # Validators that need more of the module import all of it later, as usual.
            importlib.import_module("transformers.utils.type_validators")
    finally:
        del sys.modules[_ACTIVATIONS]


@cache
def _import_models_without_a_scan() -> None:
    """transformers caches its scan of the models' source by their folder, and this package asks by a file in it."""
    from transformers.utils import import_utils

    scan = import_utils.define_import_structure
    vars(import_utils)["define_import_structure"] = lambda file, **options: scan(Path(file).parent, **options)
    try:
        importlib.import_module("transformers.models")
    finally:
        import_utils.define_import_structure = scan


@no_collection()
def config_class(model_type: str) -> Any:
    import transformers

    _import_models_without_a_scan()
    _import_validators_alone()
    return transformers.CONFIG_MAPPING[model_type]
