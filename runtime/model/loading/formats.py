"""Decides the format that each matrix has in memory, before any is read, so that memory can be sized."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from runtime.kernels.quantised import WeightFormat
from runtime.model.config import LayerKind, ModelConfig
from runtime.model.loading.checkpoint import TABLES
from runtime.model.loading.lora import lora_of
from runtime.model.loading.schemes import INT8
from runtime.model.loading.tensors import is_stacked, stored_names

INT4, _FINE_INT4 = WeightFormat(4, 64), WeightFormat(4, 32)
# The roles that one product reads together. Routers and a delta layer's gates are small and sensitive, and keep floats.
_PRODUCTS = (
    ("q", "k", "v"), ("attention_out",), ("gate", "up"), ("down",), ("expert_gate", "expert_up"), ("expert_down",),
    ("gated_q", "k", "v"), ("delta_q", "delta_k", "delta_v", "delta_z"), ("delta_out",),
    ("shared_gate", "shared_up"), ("shared_down",),
)  # fmt: skip

FormatOfProduct = Callable[[int, Sequence[str]], WeightFormat | None]  # from its layer and its roles


def _with_layer_formats(config: ModelConfig, format_of: FormatOfProduct) -> ModelConfig:
    def with_formats(layer: int, kind: LayerKind) -> LayerKind:
        own_roles = config.roles(kind)
        products = {roles: format_of(layer, roles) for roles in _PRODUCTS if roles[0] in own_roles}
        return kind._replace(formats={role: format for roles, format in products.items() if format for role in roles})

    return replace(config, kinds=[with_formats(layer, kind) for layer, kind in enumerate(config.kinds)])


def quantised_on_load(config: ModelConfig, quantization: str) -> ModelConfig:
    """In int4, the matrices that lose most at 4 bits keep 8: the tables, and the first and last layers' `down`.

    Attention's inputs are the next most sensitive for their size, and get smaller groups.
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


def quantised_as_stored(config: ModelConfig, load_format: str) -> ModelConfig:
    """A product keeps floats if the checkpoint has any part of it so. Codes that cannot be kept become `INT8`."""
    assert config.scheme
    usual = config.scheme.format
    checkpoint = config.checkpoint()
    lora = lora_of(config)
    if load_format == "dummy":
        return _with_layer_formats(config, lambda layer, roles: usual)

    def format_of_tensors(names: list[str], stacked: bool = False) -> WeightFormat | None:
        if not all(map(checkpoint.is_quantised, names)):
            return None
        is_merged = lora is not None and any(name in lora.changes for name in names)
        return INT8 if is_merged or stacked else usual

    def format_of(layer: int, roles: Sequence[str]) -> WeightFormat | None:
        names = [f"model.layers.{layer}.{name}.weight" for role in roles for name in stored_names(config, role)]
        return format_of_tensors(names, is_stacked(config, roles[0]))

    tables = {table: format for table in TABLES if (format := format_of_tensors([table]))}
    return _with_layer_formats(replace(config, table_formats=tables), format_of)
