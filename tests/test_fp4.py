"""NVFP4 and MXFP4: the kernels on every back end, and each tool's files against the floats that they stand for."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from runtime import LLM
from runtime.kernels.cases import SWIGLU
from runtime.kernels.interface import Experts, Gate, Norm, Routing
from runtime.kernels.quantised import MXFP4, NVFP4, Quantised, Scaling, fp4_scaling, random_quantised
from runtime.model.loading.describe import load_config
from runtime.model.loading.schemes import INT8
from tests.families import FAMILIES
from tests.schemes import fp8, mxfp4, nvfp4, quantise_checkpoint
from tests.support import edit_json, edit_weights, write_checkpoint
from tests.test_kernels import REFERENCE, close
from tests.test_quantised import (
    HYBRID_FLOATS,
    HYBRID_MIXTURE,
    MIXTURE,
    SHAPE,
    assert_sized_as_held,
    logprobs,
    mean_error,
    write_pair,
)
from tests.test_quantised_kernels import relative_error

both_formats = pytest.mark.parametrize("format", [NVFP4, MXFP4], ids=str)
NEMOTRON = FAMILIES["nemotron-h"] | {"mamba_head_dim": 16, "moe_intermediate_size": 48}
NEMOTRON |= {"moe_shared_expert_intermediate_size": 48}
FILES = {
    "modelopt, with its head": (nvfp4("modelopt"), {}, "nothing"),
    "modelopt experts": (nvfp4("modelopt"), MIXTURE),
    "modelopt, with Mamba-2's steps": (nvfp4("modelopt"), NEMOTRON, r"lm_head|\.gate$|conv1d"),
    "compressed nvfp4": (nvfp4("compressed"), FAMILIES["phi-3"]),
    "compressed mxfp4": (mxfp4(), MIXTURE | {"moe_intermediate_size": 96}),
}


def exact_in_8_bits(rows, inputs):
    x = torch.randint(-60, 61, (rows, inputs))
    x[:, 0::16], x[:, 1::16] = 127, 0
    return x / 64


@both_formats
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "dtype"),
    [
        (1, 2144, 10, torch.float16),
        (2, 96, 70, torch.float32),
        (7, 320, 130, torch.bfloat16),
        (70, 160, 20, torch.float16),
        (257, 96, 12, torch.float16),
    ],
    ids=str,
)
def test_linear(backend, format, rows, inputs, outputs, dtype):
    kernels, device = backend
    weights = random_quantised(format, (outputs, inputs), dtype, device)
    x, matrix = exact_in_8_bits(rows, inputs).to(device, dtype), kernels.pack(weights, scale=0.6)
    close(kernels.linear(x, matrix), (0.6 * x.float() @ weights.dequantised().T).to(dtype))
    tokens = torch.tensor([outputs - 1, 0, 3], dtype=torch.int32, device=device)
    assert torch.equal(kernels.embed(tokens, matrix), weights.dequantised()[tokens].to(dtype))
    norm = Norm(torch.randn(inputs, device=device).sign() / 2, 1e-5)
    gated = REFERENCE.linear(x.float(), REFERENCE.pack(weights.dequantised(), scale=0.6), norm, Gate.SILU)
    assert relative_error(kernels.linear(x, matrix, norm, Gate.SILU).view(1, -1), gated.view(1, -1)) < 0.02


@both_formats
@pytest.mark.parametrize("rows", [1, 3])
def test_every_code_has_its_exact_value_under_every_scale(backend, format, rows):
    kernels, device = backend
    stored = torch.arange(127) if format == NVFP4 else torch.arange(60, 190)
    scales = stored.repeat_interleave(16)[:, None].expand(-1, 64 // format.group).byte().contiguous()
    codes = torch.arange(16).repeat(len(stored))[:, None].expand(-1, 64).byte().contiguous()
    shifted, factors = fp4_scaling(scales, torch.ones(len(scales), 1), format)
    weights = Quantised(codes, Scaling(format, shifted, None, None, 64, torch.float16, factors))
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    by_scale = stored.byte().view(torch.float8_e4m3fn).float() if format == NVFP4 else (stored - 127.0).exp2()
    x = torch.zeros(rows, 64, dtype=torch.float16, device=device).index_fill_(1, torch.tensor([37], device=device), 127)
    ours = kernels.linear(x, kernels.pack(weights.mapped(lambda tensor: tensor.to(device))), float_out=True)
    assert torch.equal(ours[-1].cpu(), 127 * by_scale.outer(torch.cat([magnitudes, -magnitudes])).flatten())


@both_formats
def test_experts(backend, format):
    kernels, device = backend
    weights = [random_quantised(format, shape, torch.float16, device) for shape in ((4, 64, 96), (4, 96, 32))]
    ours, theirs = (Experts(*map(each.pack, weights), SWIGLU, Routing(2)) for each in (kernels, REFERENCE))
    x, logits = exact_in_8_bits(5, 96).to(device, torch.float16), torch.randn(5, 4, device=device)
    assert relative_error(kernels.experts(x, logits, ours), REFERENCE.experts(x, logits, theirs)) < 0.02


def assert_runs_as(codes, floats, monkeypatch, **options):
    exact = logprobs(floats)
    assert mean_error(logprobs(codes), exact) < 0.03
    monkeypatch.setenv("OUTRIDER_KERNELS", "reference")  # which does not round activations
    assert mean_error(logprobs(codes, **options), exact) < 1e-5


@pytest.mark.parametrize("case", FILES)
def test_published_formats(tmp_path, monkeypatch, case):
    codes, floats = write_pair(tmp_path, *FILES[case])
    assert_runs_as(codes, floats, monkeypatch)
    for load_format in ("safetensors", "dummy"):
        config = load_config(str(codes), load_format=load_format)
        assert all(format.is_fp4 for kind in config.kinds for format in kind.formats.values())
        assert_sized_as_held(config, load_format)


def write_gpt_oss(folder):
    """The floats are what transformers makes of the codes."""
    write_checkpoint(folder / "floats", **FAMILIES["gpt-oss"] | {"intermediate_size": 96})
    shutil.copytree(folder / "floats", folder / "codes")
    stacks = {name: x for name, x in load_file(folder / "codes/model.safetensors").items() if name.endswith("_proj")}
    parts = {name: mxfp4()[1](stack.mT.contiguous())[0] for name, stack in stacks.items()}
    blocks = {name: each["weight_packed"].unflatten(2, (-1, 16)) for name, each in parts.items()}
    scales = {name: each["weight_scale"] for name, each in parts.items()}
    stored = {f"{name}_blocks": blocks[name] for name in parts} | {f"{name}_scales": scales[name] for name in parts}
    exact = {name: convert_moe_packed_tensors(blocks[name], scales[name], dtype=torch.float32) for name in parts}
    edit_weights(folder / "codes", lambda tensors: {name: tensors[name] for name in tensors.keys() - stacks} | stored)
    edit_weights(folder / "floats", lambda tensors: tensors | exact)
    edit_json(folder / "codes/config.json", quantization_config={"quant_method": "mxfp4"})
    return folder / "codes", folder / "floats"


def test_gpt_oss(tmp_path, monkeypatch):
    codes, floats = write_gpt_oss(tmp_path)
    assert_runs_as(codes, floats, monkeypatch)
    for load_format in ("safetensors", "dummy"):
        formats = load_config(str(codes), load_format=load_format).kinds[0].formats
        assert formats == dict.fromkeys(("expert_gate", "expert_up", "expert_down"), MXFP4)


def test_shards_may_divide_a_group(tmp_path, monkeypatch):
    assert_runs_as(*write_gpt_oss(tmp_path), monkeypatch, tensor_parallel_size=2)


def test_modelopt_mixes_fp8_and_nvfp4_by_layer(tmp_path, monkeypatch):
    codes, floats = write_pair(tmp_path, nvfp4("modelopt"), HYBRID_MIXTURE, rf"_attn|{HYBRID_FLOATS}")
    quantise_checkpoint(codes, floats, fp8(), rf"mlp|{HYBRID_FLOATS}")
    edit_weights(codes, lambda tensors: {name.replace("scale_inv", "scale"): x for name, x in tensors.items()})
    edit_json(codes / "config.json", quantization_config=None)
    algorithms = {"mlp.experts": "W4A16_NVFP4", "mlp.shared_expert": "NVFP4", "linear_attn": "FP8", "self_attn": "FP8"}
    layers = {
        f"model.language_model.layers.{layer}.{module}": {"quant_algo": algorithm}
        for layer in range(2)
        for module, algorithm in algorithms.items()
    }
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    (codes / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert_runs_as(codes, floats, monkeypatch)
    for load_format in ("safetensors", "dummy"):
        on_a_cpu, on_a_gpu = (
            load_config(str(codes), load_format=load_format, keeps_fp8=each) for each in (False, True)
        )
        assert on_a_cpu.kinds[0].formats["delta_out"] == INT8 and on_a_gpu.kinds[0].formats["delta_out"].is_fp8
        assert on_a_cpu.kinds[0].formats["expert_up"] == on_a_gpu.kinds[1].formats["shared_down"] == NVFP4


def test_experts_that_a_quantiser_stored_one_by_one(tmp_path, monkeypatch):
    def unstacked(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            block, _, stack = name.rpartition(".")
            roles = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
            for expert, matrix in enumerate(tensors.pop(name)):
                for role, part in zip(roles, matrix.chunk(len(roles)), strict=True):
                    tensors[f"{block}.{expert}.{role}.weight"] = part.clone()
        return tensors

    write_checkpoint(
        floats := tmp_path / "floats",
        **FAMILIES["gemma 4 moe"] | SHAPE | {"num_hidden_layers": 4, "moe_intermediate_size": 32},
    )
    stacked = logprobs(floats)
    edit_weights(floats, unstacked)
    assert torch.equal(logprobs(floats), stacked)
    quantise_checkpoint(codes := shutil.copytree(floats, tmp_path / "codes"), floats, nvfp4("modelopt"), "attn|router")
    monkeypatch.setenv("OUTRIDER_KERNELS", "reference")
    assert mean_error(logprobs(codes), logprobs(floats)) < 1e-5


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("weight", lambda x: x[:, :-1].clone(), "95 bytes and 12 scales"),
        ("weight_scale", lambda x: x.float(), "weight_scale is torch.float32"),
        ("weight_scale", lambda x: (x.view(torch.uint8) | 128).view(x.dtype), "negative scale"),
        ("weight_scale_2", lambda x: x.repeat(3), "3 scales do not cover"),
    ],
)
def test_a_damaged_matrix_is_named(tmp_path, part, change, cause):
    codes, _ = write_pair(tmp_path, nvfp4("modelopt"), {})
    name = f"model.layers.1.mlp.down_proj.{part}"
    edit_weights(codes, lambda tensors: tensors | {name: change(tensors[name])})
    with pytest.raises(ValueError, match=f"layers.1.mlp.down_proj .*{cause}"):
        LLM(codes)
