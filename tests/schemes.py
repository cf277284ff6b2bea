"""Writes quantised checkpoints as each format's own tools do, one code at a time, to share nothing with the loader.

The layouts are those of GPTQModel's and AutoAWQ's `pack`, and of compressed-tensors' `pack_to_int32`.
"""

import re

import torch

from tests.support import edit_json, edit_weights


def words_of(codes, bits, places=None):
    """Along the last dimension, a word's first code lowest. `places` says which code each place holds."""
    each = 32 // bits
    codes = torch.nn.functional.pad(codes.long(), (0, -codes.shape[-1] % each))
    words = sum(codes[..., code::each] << bits * place for place, code in enumerate(places or range(each)))
    return words.int().contiguous()  # the high bits wrap into the sign


def integers(weights, bits, group, ordered=False, symmetric=False):
    """Unsigned codes, scales and zeros, each input's group, and the weights that they stand for."""
    inputs = weights.shape[1]
    groups = torch.arange(inputs) // (group if group > 0 else inputs)
    if ordered:  # as in a real one, matrices that read the same input have the same order
        groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))]
    largest = torch.stack([weights[:, groups == each].abs().amax(1) for each in groups.unique()], dim=1)
    scales = (2 * largest / (2**bits - 1)).half()
    zeros = torch.full(scales.shape, 2 ** (bits - 1))
    if not symmetric:
        zeros += torch.randint(-2, 3, zeros.shape)
        zeros[1, 0] = 0  # which borrows, where a format takes 1 from each
    codes = (weights / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
    return codes, scales, zeros, groups, (codes - zeros[:, groups]) * scales[:, groups]


def gptq(bits=4, group=32, ordered=False, version=1):
    def write(weights):
        codes, scales, zeros, groups, exact = integers(weights, bits, group, ordered)
        less = words_of(torch.ones(32 // bits), bits) if version == 1 else 0
        packed = {"qweight": words_of(codes, bits).T, "qzeros": words_of(zeros.T, bits) - less}
        return packed | {"scales": scales.T, "g_idx": groups.int()}, exact

    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": ordered, "sym": False}
    return settings | {"checkpoint_format": "gptq" if version == 1 else "gptq_v2"}, write


def awq(group=32):
    def write(weights):
        codes, scales, zeros, _, exact = integers(weights, 4, group)
        qweight, qzeros = (words_of(each.T, 4, places=[0, 2, 4, 6, 1, 3, 5, 7]) for each in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, exact

    return {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM", "zero_point": True}, write


def compressed_settings(layout, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups, "sparsity_config": {}}


def compressed(bits=4, group=32, ordered=False, symmetric=True, packed=True):
    def write(weights):
        codes, scales, zeros, groups, exact = integers(weights, bits, group, ordered, symmetric)
        if packed:
            stored = {"weight_packed": words_of(codes, bits), "weight_shape": torch.tensor(weights.shape)}
            zeros = words_of(zeros.T, bits).T
        else:
            stored, zeros = {"weight": (codes - 128).to(torch.int8)}, (zeros - 128).to(torch.int8)
        stored |= {} if symmetric else {"weight_zero_point": zeros}
        stored |= {"weight_g_idx": groups.int()} if ordered else {}
        return stored | {"weight_scale": scales}, exact

    weights = {"strategy": "group", "group_size": group} if group > 0 else {"strategy": "channel"}
    layout = "pack-quantized" if packed else "int-quantized"
    return compressed_settings(layout, type="int", num_bits=bits, symmetric=symmetric, **weights), write


def fp8(block=None, by_output=False):
    def write(weights):
        *experts, outputs, inputs = weights.shape
        rows, columns = block or (1 if by_output else outputs, inputs)
        scales = torch.rand(*experts, -(-outputs // rows), -(-inputs // columns)) / 100 + 0.004
        spread = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)[..., :outputs, :inputs]
        codes = (weights / spread).to(torch.float8_e4m3fn)
        scale = {"weight_scale_inv": scales} if block else {"weight_scale": scales if by_output else scales.squeeze()}
        return {"weight": codes, "input_scale": torch.tensor(1.0)} | scale, codes.float() * spread

    if by_output:
        return compressed_settings("float-quantized", type="float", num_bits=8, strategy="channel"), write
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}, write


E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def _e2m1(weights, scales, group):
    """The nearest codes, two to a byte, and the weights that they stand for."""
    spread = scales.repeat_interleave(group, dim=-1)
    nearest = ((weights / spread).abs()[..., None] - E2M1).abs().argmin(-1)
    codes = nearest + 8 * (weights < 0)
    return (codes[..., 0::2] | codes[..., 1::2] << 4).byte(), E2M1[nearest] * weights.sign() * spread


def nvfp4(tool):
    def write(weights):
        factor = weights.abs().max() / 6 / 448
        scales = (weights.unflatten(-1, (-1, 16)).abs().amax(-1) / 6 / factor).to(torch.float8_e4m3fn)
        packed, exact = _e2m1(weights, scales.float() * factor, 16)
        if tool == "modelopt":
            return {
                "weight": packed,
                "weight_scale": scales,
                "weight_scale_2": factor,
                "input_scale": factor + 0,
            }, exact
        return {"weight_packed": packed, "weight_scale": scales, "weight_global_scale": 1 / factor[None]}, exact

    if tool == "modelopt":
        return {"quant_method": "modelopt", "quant_algo": "NVFP4"}, write
    return compressed_settings("nvfp4-pack-quantized", type="float", num_bits=4, strategy="tensor_group"), write


def mxfp4():
    def write(weights):
        exponents = (weights.unflatten(-1, (-1, 32)).abs().amax(-1) / 6).log2().ceil()
        packed, exact = _e2m1(weights, exponents.exp2(), 32)
        return {"weight_packed": packed, "weight_scale": (exponents + 127).byte()}, exact

    return compressed_settings("mxfp4-pack-quantized", type="float", num_bits=4, strategy="group"), write


def quantise_checkpoint(folder, floats_folder, scheme, leave=r"lm_head|\.gate$|router"):
    """Both folders hold the same float checkpoint. The second is given the weights that the first's codes stand for."""
    settings, write = scheme
    exact = {}

    def quantised(tensors):
        stored = {}
        for name, tensor in tensors.items():
            module = name.removesuffix(".weight")
            if tensor.ndim < 2 or "embed" in name or re.search(leave, module):
                stored[name] = tensor
            else:
                parts, exact[name] = write(tensor)
                stored |= {f"{module}.{part}": value.contiguous() for part, value in parts.items()}
        return stored

    edit_weights(folder, quantised)
    edit_json(folder / "config.json", quantization_config=settings)
    edit_weights(floats_folder, lambda tensors: tensors | exact)
