"""FP8 weights: the kernels that read their codes, the matmul on FP8 tensor cores, and checkpoints that keep them."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from runtime import LLM, SamplingParams
from runtime.engine.config.options import EngineOptions
from runtime.engine.config.target import config_for
from runtime.kernels import kernels_for
from runtime.kernels.cases import SWIGLU
from runtime.kernels.interface import Experts, Gate, Norm, Routing
from runtime.kernels.quantised import FP8, Quantised, Scaling, random_quantised, rounded_to_fp8
from runtime.kernels.triton.fp8 import can_multiply, rounded_activations, scaled_matmul
from runtime.model.decoder import Stage
from runtime.model.loading.describe import load_config
from runtime.model.loading.lora import open_weights
from runtime.model.loading.schemes import INT8
from runtime.model.weight_updates.in_place import load_in_place
from tests.families import FAMILIES
from tests.schemes import compressed_settings, fp8, quantise_checkpoint
from tests.support import GPU, edit_weights
from tests.test_kernels import REFERENCE, close
from tests.test_lora import write_lora
from tests.test_quantised import CPU, MIXTURE, SHAPE, assert_sized_as_held, logprobs, mean_error, write_pair
from tests.test_quantised_kernels import FP8_FORMATS, relative_error

BY_ROW, BY_128, BY_32 = FP8_FORMATS
every_recipe = pytest.mark.parametrize("format", [BY_ROW, BY_128], ids=str)


@pytest.fixture
def triton():
    torch.manual_seed(0)
    return kernels_for(GPU, "triton")


@pytest.mark.parametrize("rows", [1, 2, 300])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_triton_reads_every_code_exactly(triton, rows, dtype):
    codes = torch.arange(256, device=GPU).to(torch.uint8)
    codes = codes[codes & 127 != 127]
    columns = torch.zeros(254, 128, dtype=torch.uint8, device=GPU)
    columns[torch.arange(254), torch.arange(254) % 4] = codes  # Each byte of a word is read in its own way.
    scaling = Scaling(BY_ROW, torch.ones(254, 1, device=GPU), None, None, 128, dtype)
    y = triton.linear(torch.ones(rows, 128, dtype=dtype, device=GPU), triton.pack(Quantised(columns, scaling)))
    assert torch.equal(y, codes.view(FP8).to(dtype).expand(rows, -1))


@pytest.mark.parametrize("format", FP8_FORMATS, ids=str)
@pytest.mark.parametrize(
    ("rows", "inputs", "dtype"),
    [(1, 1100, torch.bfloat16), (5, 300, torch.float32), (40, 384, torch.float16), (257, 300, torch.float16)],
    ids=str,
)
def test_triton_linear(triton, format, rows, inputs, dtype):
    weights = random_quantised(format, (20, inputs), dtype, GPU)
    x, norm = torch.randn(rows, inputs).to(GPU, dtype), Norm(torch.randn(inputs, device=GPU), 1e-5)
    matrix, exact = triton.pack(weights), REFERENCE.pack(weights.dequantised())
    close(triton.linear(x, matrix), REFERENCE.linear(x.float(), exact).to(dtype))
    gated = REFERENCE.linear(x.float(), exact, norm, Gate.SILU)
    assert relative_error(triton.linear(x, matrix, norm, Gate.SILU), gated) < 0.02
    tokens = torch.tensor([19, 0], dtype=torch.int32, device=GPU)
    assert torch.equal(triton.embed(tokens, matrix), exact.weights[tokens].to(dtype))


def scaled_mm_as_on_hopper(a, b, scale_a, scale_b, out_dtype):
    """Asserts what torch's CUDA version and cuBLAS demand of scales by row, or by 1x128 group on both sides."""
    (m, k), n, groups = a.shape, b.shape[1], scale_a.shape[1]
    assert a.dtype == b.dtype == FP8 and scale_a.dtype == scale_b.dtype == torch.float32
    assert a.stride() == (k, 1) and b.stride() == (1, k) and k % 16 == n % 16 == m % 4 == 0
    assert groups in (1, k / 128) and scale_a.shape == (m, groups) and scale_b.shape == (groups, n)
    assert scale_a.T.is_contiguous() and scale_b.is_contiguous()
    assert all(tensor.data_ptr() % 16 == 0 for tensor in (a, b, scale_a, scale_b))
    if groups == 1:
        return torch.ops.aten._scaled_mm(a, b, scale_a, scale_b, out_dtype=out_dtype)
    x = a.float() * scale_a.repeat_interleave(128, 1)
    return (x @ (b.float() * scale_b.repeat_interleave(128, 0))).to(out_dtype)


@every_recipe
@pytest.mark.parametrize(("rows", "inputs", "dtype"), [(5, 2200, torch.bfloat16), (18, 256, torch.float16)], ids=str)
def test_triton_scaled_matmul(triton, monkeypatch, format, rows, inputs, dtype):
    if GPU.type == "cpu":
        monkeypatch.setattr(torch, "_scaled_mm", scaled_mm_as_on_hopper)
    elif not can_multiply(format, 48, dtype, torch.cuda.get_device_capability()):
        pytest.skip("torch has no such matmul for this GPU")
    weights = random_quantised(format, (48, inputs), dtype, GPU)
    x = (torch.randn(rows, inputs) * torch.logspace(-2, 2, rows)[:, None]).to(GPU, dtype)
    x[0], x[1, 7], x[2, -1] = 0, torch.nan, -torch.inf
    y = scaled_matmul(x, triton.pack(weights), triton.gpu)
    assert y.shape == (rows, 48) and y.dtype == dtype and y.is_contiguous()
    assert not y[0].any() and not y[1:3].isfinite().any()
    assert relative_error(y[3:], x[3:].float() @ weights.dequantised().T) < 0.05
    assert relative_error(y[3:], rounded_to_fp8(x[3:], format).dequantised() @ weights.dequantised().T) < 0.01


def test_triton_rounds_activations_to_the_nearest_code(triton):
    values = torch.arange(0x5F01, dtype=torch.int16).view(torch.float16)  # every float16 up to 448, so the scale is 1
    x = torch.stack([values, -values]).to(GPU)
    codes, scales = rounded_activations(x, BY_ROW, triton.gpu)
    assert scales[:2].tolist() == [[1.0], [1.0]]
    assert torch.equal(codes.float()[:2, : len(values)], x.to(FP8).float())
    assert not codes.float()[2:].any() and not codes.float()[:, len(values) :].any()


def test_which_matrices_take_fp8_tensor_cores(monkeypatch):
    def targets(format, outputs=4096, dtype=torch.bfloat16):
        return [each for each in (80, 89, 90, 100, 120) if can_multiply(format, outputs, dtype, divmod(each, 10))]

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert targets(BY_ROW) == [89, 90, 100, 120] and targets(BY_128) == [90]
    assert targets(BY_32) == targets(INT8) == targets(BY_ROW, 4104) == targets(BY_ROW, dtype=torch.float32) == []
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    assert targets(BY_128) == []


BY_GROUP = compressed_settings("float-quantized", type="float", num_bits=8, strategy="group", group_size=32)
# A scheme, the model's settings, the modules that keep floats, and the format that the codes get.
CHECKPOINTS = {
    "by tensor, with its head": (fp8(), {"vocab_size": 259}, "nothing", BY_ROW),
    "by output, stacked experts": (fp8(by_output=True), FAMILIES["granite moe"], "lm_head|router", BY_ROW),
    "by block, experts": (fp8([128, 128]), MIXTURE, r"lm_head|\.gate$", BY_128),
    "by group, fused projections": ((BY_GROUP, fp8([1, 32])[1]), FAMILIES["phi-3"], "lm_head", BY_32),
}


def stage_of(folder, **options):
    config = load_config(str(folder), load_format="safetensors", keeps_fp8=True, **options)
    return Stage(config, open_weights(config, "safetensors", CPU), REFERENCE)


@pytest.mark.parametrize("case", CHECKPOINTS)
def test_a_checkpoint_keeps_its_codes(tmp_path, case):
    *scheme, format = CHECKPOINTS[case]
    codes, floats = write_pair(tmp_path, *scheme)
    ours, exact = stage_of(codes), stage_of(floats)
    for layers in zip(ours.layers, exact.layers, strict=True):
        feed_forwards = (getattr(layer.feed_forward.block, "routed", layer.feed_forward.block) for layer in layers)
        pairs = [layer.mixer.block.qkv for layer in layers], [block.down for block in feed_forwards]
        for matrix, float_matrix in pairs:
            assert matrix.scaling.format.is_float
            assert torch.equal(Quantised(matrix.weights, matrix.scaling).dequantised(), float_matrix.weights)
    assert ours.config.scheme.format == format
    for load_format in ("safetensors", "dummy"):
        assert_sized_as_held(load_config(str(codes), load_format=load_format, keeps_fp8=True), load_format)


@pytest.mark.parametrize("case", ["by tensor, with its head", "by block, experts"])
def test_shards_keep_their_codes(tmp_path, monkeypatch, case):
    codes, floats = write_pair(tmp_path, *CHECKPOINTS[case][:3])
    monkeypatch.setenv("OUTRIDER_KERNELS", "reference")
    assert mean_error(logprobs(codes, tensor_parallel_size=2), logprobs(floats)) < 1e-5


@every_recipe
def test_triton_experts(triton, format):
    matrices = [random_quantised(format, shape, torch.float16, GPU) for shape in ((4, 48, 200), (4, 200, 24))]
    experts = Experts(*map(triton.pack, matrices), SWIGLU, Routing(2))
    arguments = torch.randn(5, 200).to(GPU, torch.float16), torch.randn(5, 4).to(GPU), experts
    assert relative_error(triton.experts(*arguments), REFERENCE.experts(*arguments)) < 0.005


def test_only_the_native_kernels_and_other_kinds_of_fp8_get_int8(tmp_path, monkeypatch):
    codes, _ = write_pair(tmp_path, fp8(), {})

    def format_on(device, **options):
        return config_for(EngineOptions(model=str(codes), device=device, **options)).kinds[0].formats["q"]

    monkeypatch.delenv("OUTRIDER_KERNELS", raising=False)
    assert format_on("cuda") == format_on("emulated:h100", load_format="dummy") == BY_ROW
    assert format_on("cpu") == format_on("cuda,cpu", pipeline_parallel_size=2) == INT8
    edit_weights(codes, lambda all: {name: x.to(torch.float8_e5m2) if x.dtype == FP8 else x for name, x in all.items()})
    assert format_on("cuda") == INT8


@pytest.mark.parametrize("block", [None, [128, 128]], ids=str)
def test_an_emulated_card_runs_fp8(tmp_path, block):
    codes, _ = write_pair(tmp_path, fp8(block), MIXTURE)
    with LLM(codes, device="emulated:h100", load_format="dummy") as llm:
        (result,) = llm.generate({"prompt_token_ids": [3, 4]}, SamplingParams(max_tokens=3, ignore_eos=True))
    assert len(result.outputs[0].token_ids) == 3


def test_a_lora_changes_the_format_of_its_own_matmuls_alone(tmp_path, caplog):
    write_lora(tmp_path, SHAPE, {"target_modules": ["q_proj"]})
    codes, lora = shutil.copytree(tmp_path / "base", tmp_path / "codes"), str(tmp_path / "lora")
    quantise_checkpoint(codes, tmp_path / "base", fp8([128, 128]))
    attention, exact = (stage_of(folder, lora=lora).layers[0].mixer.block for folder in (codes, tmp_path / "base"))
    assert attention.qkv.scaling.format == INT8 and attention.out.scaling.format.is_float
    assert (
        relative_error(Quantised(attention.qkv.weights, attention.qkv.scaling).dequantised(), exact.qkv.weights) < 0.02
    )
    assert_sized_as_held(load_config(str(codes), load_format="safetensors", lora=lora, keeps_fp8=True))
    assert "held in 8 bits" not in caplog.text


def test_new_codes_land_in_the_same_memory_and_a_nan_spoils_its_scale(tmp_path):
    codes, _ = write_pair(tmp_path, fp8(), {})
    held, name = stage_of(codes).layers[0].feed_forward.block.down, "model.layers.0.mlp.down_proj.weight"
    addresses = [tensor.data_ptr() for tensor in held.by_output]

    def with_a_nan(tensors):
        tensors[name].view(torch.uint8)[2, 5] = 255
        return tensors

    edit_weights(codes, with_a_nan)
    load_in_place(held, stage_of(codes).layers[0].feed_forward.block.down)
    assert [tensor.data_ptr() for tensor in held.by_output] == addresses
    assert torch.equal(held.weights[:, :192], load_file(codes / "model.safetensors")[name].view(torch.uint8))
    assert held.scaling.scales.isnan().nonzero().tolist() == [[2, 0]]
