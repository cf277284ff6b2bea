"""Decides the format that each matrix has in memory, before any is read, so that memory can be sized."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from runtime.kernels.quantised import WeightFormat
from runtime.model.config import LayerKind, ModelConfig
from runtime.model.families import QUANTISED_MATMULS
from runtime.model.loading.checkpoint import TABLES
from runtime.model.loading.lora import lora_of
from runtime.model.loading.schemes import INT8
from runtime.model.loading.tensors import is_stacked, stored_names

INT4, _FINE_INT4 = WeightFormat(4, 64), WeightFormat(4, 32)
FormatOfMatmul = Callable[[int, Sequence[str]], WeightFormat | None]  # It takes the layer's index and the fused roles.


def _with_layer_formats(config: ModelConfig, format_of: FormatOfMatmul) -> ModelConfig:
    def with_formats(layer: int, kind: LayerKind) -> LayerKind:
        own_roles = config.roles(kind)
        matmuls = {roles: format_of(layer, roles) for roles in QUANTISED_MATMULS if roles[0] in own_roles}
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

    config = replace(config, quantization=quantization, table_formats=dict.fromkeys(TABLES, INT8))
    return _with_layer_formats(config, format_of)


def quantised_as_stored(config: ModelConfig, load_format: str, keeps_fp8: bool) -> ModelConfig:
    """The config of a quantised checkpoint, with the formats that its stored tensors have.

    A fused matmul keeps floats if any of its parts is stored so. Codes that cannot be kept become `INT8`.
    """
    assert config.scheme
    usual = config.scheme.format
    checkpoint = config.checkpoint()
    if usual.is_float and not (keeps_fp8 and (load_format == "dummy" or checkpoint.is_e4m3())):
        usual = INT8
        config = replace(config, scheme=config.scheme._replace(format=usual))
    lora = lora_of(config)
    if load_format == "dummy":
        return _with_layer_formats(config, lambda layer, roles: usual)

    def format_of_tensors(names: list[str], stacked: bool = False) -> WeightFormat | None:
        if not all(map(checkpoint.is_quantised, names)):
            return None
        is_merged = lora is not None and any(name in lora.changes for name in names)
        return INT8 if is_merged or (stacked and not usual.is_float) else usual

    def format_of(layer: int, roles: Sequence[str]) -> WeightFormat | None:
        names = [f"model.layers.{layer}.{name}.weight" for role in roles for name in stored_names(config, role)]
        return format_of_tensors(names, is_stacked(config, roles[0]))

    tables = {table: format for table in TABLES if (format := format_of_tensors([table]))}
    return _with_layer_formats(replace(config, table_formats=tables), format_of)
