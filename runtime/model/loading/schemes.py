"""Reads a checkpoint's `quantization_config`, and refuses by name what cannot be loaded.

Each `quant_method` is a row of `_READERS`. A scheme's scales for activations and KV are ignored, since both keep more
precision here, or get their scales as they are computed.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from runtime.kernels.quantised import GROUP_SIZES, MXFP4, NVFP4, WHOLE_ROW, WeightFormat
from runtime.stored import check_types, read_json

INT8 = WeightFormat(8, 64)
WHAT_TO_USE = (
    "use a GPTQ, AWQ, compressed-tensors, ModelOpt, FP8 or MXFP4 checkpoint in safetensors, "
    "or the float checkpoint with quantization int8 or int4"
)
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_COMPRESSED_FP4 = {"nvfp4-pack-quantized": NVFP4, "mxfp4-pack-quantized": MXFP4}
_FP8_BY_ROW = WeightFormat(8, WHOLE_ROW, is_float=True)
_MODELOPT = {"FP8": _FP8_BY_ROW, "FP8_PER_CHANNEL_PER_TOKEN": _FP8_BY_ROW, "NVFP4": NVFP4, "W4A16_NVFP4": NVFP4}
_COMPRESSED_STRATEGIES = ("tensor", "channel", "group", "block")

Settings = dict[str, Any]


class Scheme(NamedTuple):
    """What a quantised checkpoint's tensors do not show. Each matrix's own bits and groups follow from its shapes."""

    name: str
    format: WeightFormat  # the format in memory; the widest one, if the layers differ
    spans: list[int]  # how many inputs, or outputs, may share a scale
    zeros_less_one: bool = False  # GPTQ's first version stores each zero minus 1.
    has_fp8_activations: bool = False  # The checkpoint was made for activations that are rounded to FP8 too.
    # Dummy weights go by these patterns, which name the modules that differ from `format`. None means floats.
    modules: Mapping[str, WeightFormat | None] = {}


class _Unsupported(Exception):
    """A scheme cannot be loaded. The exception's text is the scheme's name."""


def scheme_of(model: str, raw_config: Settings, path: Path) -> Scheme | None:
    places = [(raw_config, "quantization_config"), (raw_config, "compression_config")]
    places.append((raw_config.get("text_config") or {}, "quantization_config"))
    for holder, key in places:
        check_types(holder, {key: Settings | None}, path)
    settings = next((holder[key] for holder, key in places if holder.get(key)), None) or _modelopt_settings(path.parent)
    if not settings:
        return None
    unnamed = "modelopt" if "quant_algo" in settings else "a scheme without a quant_method"
    name = str(settings.get("quant_method", unnamed)).lower()
    try:
        if name not in _READERS:
            raise _Unsupported(name)
        return _READERS[name](settings)
    except _Unsupported as scheme:
        raise ValueError(f"{model} is quantised with {scheme}, which is not supported; {WHAT_TO_USE}") from None
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not valid: its quantization_config gives {error!r}") from error


def _modelopt_settings(folder: Path) -> Settings | None:
    """The settings in hf_quant_config.json, which may be the only place where NVIDIA's Model Optimizer writes them."""
    if not (path := folder / "hf_quant_config.json").exists():
        return None
    check_types(stored := read_json(path), {"quantization": Settings}, path, required=True)
    return stored["quantization"] if stored["quantization"].get("quant_algo") else None


def _spans(*sizes: Any) -> list[int]:
    """The group and block sizes that are set. A size of -1 or None means that a whole row shares a scale."""
    if any(size is not None and type(size) is not int for size in sizes):
        raise TypeError(f"groups and blocks must have whole sizes, not {list(sizes)}")
    return [size for size in sizes if size and size > 0]


def _group_dividing(spans: list[int]) -> int:
    """The first of the kernels' group sizes that divides every span. If none does, groups are padded to the last."""
    return next((group for group in GROUP_SIZES if all(span % group == 0 for span in spans)), GROUP_SIZES[-1])


def _fp8_format(spans: list[int]) -> WeightFormat:
    return WeightFormat(8, _group_dividing(spans) if spans else WHOLE_ROW, is_float=True)


def _integer_format(name: str, bits: Any, spans: list[int]) -> WeightFormat:
    if bits not in (4, 8):
        raise _Unsupported(f"{bits}-bit {name}")
    return WeightFormat(int(bits), _group_dividing(spans))


def _gptq(settings: Settings) -> Scheme:
    layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    if settings.get("is_marlin_format") or layout not in ("gptq", "gptq_v2"):
        raise _Unsupported(f"gptq in the {'marlin' if settings.get('is_marlin_format') else layout} layout")
    rules = [settings, *filter(None, (settings.get("dynamic") or {}).values())]  # `dynamic` sets some layers apart.
    spans = _spans(*(rule.get("group_size") for rule in rules))
    widest = max(_integer_format("gptq", rule.get("bits", settings["bits"]), spans) for rule in rules)
    return Scheme("gptq", widest, spans, zeros_less_one=layout == "gptq")


def _awq(settings: Settings) -> Scheme:
    if (layout := (settings.get("version") or settings.get("format") or "gemm").lower()) != "gemm":
        raise _Unsupported(f"awq in the {layout} layout")
    if (bits := settings.get("bits", 4)) != 4:
        raise _Unsupported(f"{bits}-bit awq")
    spans = _spans(settings.get("group_size", 128))
    return Scheme("awq", _integer_format("awq", bits, spans), spans)


def _fp8(settings: Settings) -> Scheme:
    spans = _spans(*settings.get("weight_block_size") or ())
    return Scheme("fp8", _fp8_format(spans[-1:]), spans, has_fp8_activations=True)


def _mxfp4(settings: Settings) -> Scheme:
    return Scheme("mxfp4", MXFP4, [], modules={"*.experts": MXFP4, "*": None})


def _modelopt(settings: Settings) -> Scheme:
    def format_of(layer: Settings) -> WeightFormat:
        format = _MODELOPT.get(layer["quant_algo"])
        if format is None or (format.is_fp4 and (layer.get("group_size") or format.group) != format.group):
            groups = f" in groups of {layer['group_size']}" if format else ""
            raise _Unsupported(f"modelopt's {layer['quant_algo']}{groups}")
        return format

    modules: dict[str, WeightFormat | None]
    modules = dict.fromkeys(settings.get("exclude_modules") or settings.get("ignore") or ())
    if settings["quant_algo"] == "MIXED_PRECISION":
        formats = {module: format_of(layer) for module, layer in settings["quantized_layers"].items()}
        modules |= {**formats, "*": None}
        widest = max(formats.values(), default=_FP8_BY_ROW)
    else:
        widest = format_of(settings)
    return Scheme("modelopt", widest, [], has_fp8_activations=widest.is_fp8, modules=modules)


def _compressed_tensors(settings: Settings) -> Scheme:
    name = "compressed-tensors"
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _Unsupported(f"{name} in the {sparsity} format")
    if settings.get("transform_config"):
        raise _Unsupported(f"{name} with transforms")
    formats = []
    spans = []
    fp4 = None
    float_spans = []  # how many inputs share a scale, in each group of layers that has FP8 codes
    groups = [group for group in (settings.get("config_groups") or {}).values() if group.get("weights")]
    for group in groups:
        weights = group["weights"]
        if (layout := group.get("format") or settings["format"]) in _COMPRESSED_FP4:
            fp4 = _COMPRESSED_FP4[layout]
            continue
        if layout not in _COMPRESSED_FORMATS:
            raise _Unsupported(f"{name} in the {layout} format")
        if (strategy := weights.get("strategy") or "tensor") not in _COMPRESSED_STRATEGIES:
            raise _Unsupported(f"{name} scaled by {strategy}")
        own_spans = _spans(weights.get("group_size"), *weights.get("block_structure") or ())
        bits = weights.get("num_bits", 8)
        is_float = weights.get("type") == "float"
        if is_float and bits != 8:
            raise _Unsupported(f"{name} with {bits}-bit floats")
        is_packed = layout == "pack-quantized"  # Otherwise a code takes a byte, whatever its bits.
        formats.append(INT8 if is_float else _integer_format(name, bits if is_packed else 8, own_spans))
        spans += own_spans
        if is_float:
            float_spans.append(own_spans[-1:])
    if formats and len(float_spans) == len(formats):
        format = _fp8_format([span for own in float_spans for span in own])
        return Scheme(name, format, spans, has_fp8_activations=all(group.get("input_activations") for group in groups))
    return Scheme(name, max(formats, default=fp4 or INT8), spans)


_READERS = {
    "gptq": _gptq,
    "awq": _awq,
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
}
