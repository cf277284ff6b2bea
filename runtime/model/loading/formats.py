"""Decides the format that each matrix has in memory, before any is read, so that memory can be sized."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from runtime.kernels.quantised import WeightFormat
from runtime.model.config import LayerKind, ModelConfig
from runtime.model.loading.checkpoint import PER_LAYER_TABLE, TABLES, canonical_name
from runtime.model.loading.lora import lora_of
from runtime.model.loading.schemes import INT8
from runtime.model.loading.tensors import is_stacked, stored_names
from runtime.model.roles import QUANTISED_MATMULS

INT4 = WeightFormat(4, 64)
_FINE_INT4 = WeightFormat(4, 32)
FormatOfMatmul = Callable[[int, Sequence[str]], WeightFormat | None]  # from a layer's index and the fused roles


def _with_layer_formats(config: ModelConfig, format_of: FormatOfMatmul) -> ModelConfig:
    def with_formats(layer: int, kind: LayerKind) -> LayerKind:
        own_roles = config.roles(kind)
        fused = (tuple(role for role in roles if role in own_roles) for roles in QUANTISED_MATMULS)
        matmuls = {roles: format_of(layer, roles) for roles in fused if roles}
        return kind._replace(formats={role: format for roles, format in matmuls.items() if format for role in roles})

    return replace(config, kinds=[with_formats(layer, kind) for layer, kind in enumerate(config.kinds)])


def quantised_on_load(config: ModelConfig, quantization: str) -> ModelConfig:
    """The config of a float checkpoint that is quantised to `int8` or `int4` as it loads.

    In int4, the matrices that lose most at 4 bits keep 8: the tables, and the first and last layers' `down`. The
    matrices that make q, k and v are the next most sensitive for their size, and get smaller groups.
    """
    if config.scheme:
        raise ValueError(f"{config.name} is already quantised with {config.scheme.name}; leave quantization out")

    def format_of(layer: int, roles: Sequence[str]) -> WeightFormat:
        is_sensitive = "down" in roles and (layer < config.layers // 8 or layer == config.layers - 1)
        if quantization == "int8" or is_sensitive:
            return INT8
        return _FINE_INT4 if roles[0] in ("q", "gated_q", "delta_q") else INT4

    config = replace(config, quantization=quantization, table_formats=dict.fromkeys((*TABLES, PER_LAYER_TABLE), INT8))
    return _with_layer_formats(config, format_of)


def quantised_as_stored(config: ModelConfig, load_format: str, keeps_fp8: bool) -> ModelConfig:
    """The config of a quantised checkpoint, with the formats that its stored tensors have.

    A fused matmul keeps floats if any of its parts is stored so. Codes that cannot be kept become `INT8`.
    """
    scheme = config.scheme
    assert scheme
    usual = scheme.format
    checkpoint = config.checkpoint()
    if usual.is_fp8 and not (keeps_fp8 and (load_format == "dummy" or checkpoint.is_e4m3())):
        usual = INT8
        config = replace(config, scheme=scheme._replace(format=usual))
    lora = lora_of(config)
    patterns = {canonical_name(f"{module}.*"): own for module, own in scheme.modules.items()}

    def as_named(names: list[str], stacked: bool) -> WeightFormat | None:
        """The format that the scheme gives the first of the tensors. A table has floats unless it is named."""
        matches = (own for pattern, own in patterns.items() if fnmatchcase(names[0], pattern))
        own = next(matches, usual if names[0].startswith("model.layers.") else None)
        return usual if own and own.is_fp8 else own

    def as_stored(names: list[str], stacked: bool) -> WeightFormat | None:
        """The format that the tensors' codes can be held in. Merging a LoRA turns codes into floats first."""
        if not all(map(checkpoint.is_quantised, names)):
            return None
        if lora and any(name in lora.changes for name in names):
            return INT8
        if fp4 := checkpoint.fp4_format(names[0]):
            return fp4
        return INT8 if usual.is_fp4 or (stacked and not usual.is_float) else usual

    format_of_tensors = as_named if load_format == "dummy" else as_stored

    def format_of(layer: int, roles: Sequence[str]) -> WeightFormat | None:
        names = [f"model.layers.{layer}.{name}.weight" for role in roles for name in stored_names(config, role)]
        return format_of_tensors(names, is_stacked(config, roles[0]))

    tables = {table: format for table in (*TABLES, PER_LAYER_TABLE) if (format := format_of_tensors([table], False))}
    return _with_layer_formats(replace(config, table_formats=tables), format_of)
