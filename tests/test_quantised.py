"""Quantised models: each published format against the floats that it stands for, and quantising on load."""

import json
import shutil
from dataclasses import fields, is_dataclass

import pytest
import torch

from runtime import LLM, SamplingParams
from runtime.executor.emulated.card import read_card
from runtime.kernels import kernels_for
from runtime.kernels.interface import Matrix
from runtime.model.decoder import Stage
from runtime.model.loading.describe import load_config
from runtime.model.loading.fingerprint import fingerprint
from runtime.model.loading.lora import open_weights
from runtime.planning.emulated import EmulatedModel
from runtime.planning.hardware import Step
from runtime.planning.profile import shape_of
from tests.families import FAMILIES
from tests.schemes import awq, compressed, compressed_settings, fp8, gptq, quantise_checkpoint
from tests.support import ROOT, edit_json, edit_weights, run_python, write_checkpoint
from tests.test_lora import write_lora

CPU = torch.device("cpu")
SHAPE = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "initializer_range": 0.06}
MIXTURE = FAMILIES["qwen3 moe"] | {"moe_intermediate_size": 64}
WIDE_HEADS = {
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
}
HYBRID = FAMILIES["qwen3.5"] | WIDE_HEADS
HYBRID_MIXTURE = (
    FAMILIES["qwen3.5 moe"] | WIDE_HEADS | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
)
HYBRID_FLOATS = r"lm_head|gate$|conv1d|in_proj_[ab]"
# A scheme, the model's settings, and the modules that keep floats if not the usual ones.
CODES_KEPT = {
    "gptq": (gptq(), {}),
    "gptq in activation order": (gptq(ordered=True), FAMILIES["qwen3"]),
    "gptq v2, 8 bits, by output": (gptq(8, -1, version=2), {}),
    "gptq with a short last group": (gptq(8, 128, ordered=True), {}),
    "gptq in groups of 16": (gptq(group=16), {}),
    "gptq with its head": (gptq(ordered=True), {"vocab_size": 264}, "nothing"),
    "gptq experts in activation order": (gptq(ordered=True), MIXTURE),
    "gptq with fused projections": (gptq(group=64), FAMILIES["phi-3"]),
    "gptq hybrid in activation order": (gptq(ordered=True), HYBRID, HYBRID_FLOATS),
    "awq hybrid with experts": (awq(), HYBRID_MIXTURE, HYBRID_FLOATS),
    "compressed hybrid, with its small gates": (compressed(), HYBRID_MIXTURE, "lm_head|conv1d"),
    "awq": (awq(), {"tie_word_embeddings": True}),
    "awq experts": (awq(64), FAMILIES["mixtral"] | {"intermediate_size": 64}),
    "awq with layers left": (awq(), {}, r"lm_head|layers\.0\.mlp|layers\.1\.self_attn\.k_proj"),
    "awq with an expert left": (awq(), MIXTURE, r"lm_head|\.gate$|experts\.2\.up"),
    "compressed": (compressed(), {}),
    "compressed, asymmetric, in activation order": (compressed(ordered=True, symmetric=False), {}),
    "compressed, 8 bits, with its router": (compressed(8, 64, symmetric=False), MIXTURE, "lm_head"),
    "compressed, a byte each": (compressed(8, -1, packed=False), {}),
    "compressed, a byte each, asymmetric": (compressed(8, -1, symmetric=False, packed=False), {}),
}
HELD_IN_INT8 = {  # by the native kernels
    "fp8 by tensor": (fp8(), {}),
    "fp8 by block": (fp8([48, 80]), MIXTURE),
    "fp8 hybrid": (fp8([48, 80]), HYBRID, HYBRID_FLOATS),
    "fp8 by output, stacked experts": (fp8(by_output=True), FAMILIES["granite moe"]),
}
CASES = CODES_KEPT | HELD_IN_INT8


def write_pair(folder, scheme, settings, *leave):
    write_checkpoint(folder / "floats", **SHAPE | settings)
    quantise_checkpoint(shutil.copytree(folder / "floats", folder / "codes"), folder / "floats", scheme, *leave)
    return folder / "codes", folder / "floats"


def logprobs(model, **options):
    tokens = list(range(3, 250, 5))
    with LLM(model, **options) as llm:
        (result,) = llm.generate({"prompt_token_ids": tokens}, SamplingParams(max_tokens=1, prompt_logprobs=0))
    return torch.tensor([row[token].logprob for row, token in zip(result.prompt_logprobs[1:], tokens[1:], strict=True)])


def mean_error(ours, exact):
    return (ours - exact).abs().mean()


@pytest.mark.parametrize("case", CASES)
def test_published_formats(tmp_path, monkeypatch, case):
    codes, floats = write_pair(tmp_path, *CASES[case])
    exact = logprobs(floats)
    assert mean_error(logprobs(codes), exact) < 0.03
    monkeypatch.setenv("OUTRIDER_KERNELS", "reference")  # which does not round activations
    assert mean_error(logprobs(codes), exact) < 1e-5


@pytest.mark.parametrize(
    "case", ["gptq with its head", "gptq experts in activation order", "awq experts", "awq hybrid with experts"]
)
def test_shards_may_divide_a_group(tmp_path, monkeypatch, case):
    codes, floats = write_pair(tmp_path, *CASES[case])
    monkeypatch.setenv("OUTRIDER_KERNELS", "reference")
    assert mean_error(logprobs(codes, tensor_parallel_size=2), logprobs(floats)) < 1e-5


def bytes_held(value):
    if isinstance(value, Matrix):
        return sum(tensor.nbytes for tensor in value.by_output)
    if is_dataclass(value):
        return bytes_held([getattr(value, field.name) for field in fields(value)])
    return sum(map(bytes_held, value)) if isinstance(value, list | tuple) else 0


def assert_sized_as_held(config, load_format="safetensors"):
    stage = Stage(config, open_weights(config, load_format, CPU), kernels_for(CPU, "reference"))
    tables = [stage.embedding] if config.tied_head else [stage.embedding, stage.head]
    assert config.weight_bytes == bytes_held([stage.layers, tables]) < 0.7 * config.unquantised().weight_bytes


@pytest.mark.parametrize(
    "case", ["gptq with its head", "awq", "awq with layers left", "awq with an expert left", *HELD_IN_INT8]
)
@pytest.mark.parametrize("load_format", ["safetensors", "dummy"])
def test_memory_is_sized_as_it_is_held(tmp_path, case, load_format):
    codes, _ = write_pair(tmp_path, *CASES[case])
    assert_sized_as_held(load_config(str(codes), load_format=load_format), load_format)


@pytest.mark.parametrize("family", ["llama", "gemma 3", "phi-3", "granite moe", "qwen3 moe"])
def test_quantising_on_load(tmp_path, family):
    write_checkpoint(tmp_path, **FAMILIES[family] | SHAPE | {"num_hidden_layers": 4})
    exact = logprobs(tmp_path)
    int8, int4, kv = (
        mean_error(logprobs(tmp_path, **options), exact)
        for options in ({"quantization": "int8"}, {"quantization": "int4"}, {"kv_cache_dtype": "int8"})
    )
    assert 0 < kv < 0.02 and 0 < int8 < 0.03 and int8 < int4 < 0.25
    for quantization in ("int8", "int4"):
        assert_sized_as_held(load_config(str(tmp_path), quantization=quantization))


def test_shards_quantise_on_load(tmp_path):
    write_checkpoint(tmp_path, **SHAPE, vocab_size=259)
    sharded = logprobs(tmp_path, quantization="int8", kv_cache_dtype="int8", tensor_parallel_size=2)
    assert 0 < mean_error(sharded, logprobs(tmp_path)) < 0.03


def test_the_sizes_of_a_real_shape():
    floats, int4 = (load_config(str(ROOT / "bench/models/smollm2-360m"), quantization=each) for each in (None, "int4"))
    assert 16 * int4.weight_bytes / floats.weight_bytes <= 5.1
    in_8_bits = load_config(str(ROOT / "bench/models/qwen3-8b"), kv_cache_dtype="int8")
    assert in_8_bits.kv_layout(16).token_bytes == 36 * 2 * 8 * (128 + 16)


def test_emulated_cards_and_plans_know_the_formats():
    model = str(ROOT / "bench/models/qwen3-8b")
    configs = [load_config(model, **each) for each in ({}, {"quantization": "int4"}, {"kv_cache_dtype": "int8"})]

    def step_seconds(config, requests, context):
        return EmulatedModel([read_card("h100")], config).stage_seconds(Step(requests, context))[0]

    floats, int4, int8_kv = configs
    assert step_seconds(int4, 1, 16) < 0.5 * step_seconds(floats, 1, 16)
    assert step_seconds(int8_kv, 64, 8192) < 0.7 * step_seconds(floats, 64, 8192)
    assert len({tuple(shape_of(config)) for config in configs}) == 3


def test_an_adapter_trains_on_a_quantised_checkpoint(tmp_path):
    codes, _ = write_pair(tmp_path, *CASES["gptq with its head"])
    flags = "--stages=2", "--minutes=0.1", "--max-model-len=64", "--max-tokens=16"
    done = run_python("-m", "runtime.train", "--model", codes, "-o", tmp_path / "adapter", *flags)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "adapter/adapter.safetensors").exists()


def test_matrices_of_one_matmul_that_differ_are_held_in_8_bits(tmp_path, caplog):
    (settings, in_order), (_, shuffled) = gptq(), gptq(ordered=True)
    codes, floats = write_pair(tmp_path, (settings, lambda x: (shuffled if len(x) == 64 else in_order)(x)), {})
    assert mean_error(logprobs(codes), logprobs(floats)) < 0.03
    assert caplog.text.count("held in 8 bits") == 1


def test_lora_over_codes(tmp_path):
    write_lora(tmp_path, SHAPE, {"target_modules": ["q_proj", "down_proj"]})
    codes, lora = shutil.copytree(tmp_path / "base", tmp_path / "codes"), tmp_path / "lora"
    quantise_checkpoint(codes, tmp_path / "base", gptq(ordered=True))
    exact = logprobs(tmp_path / "base", lora=lora)
    assert mean_error(logprobs(codes, lora=lora), exact) < 0.03 < mean_error(logprobs(codes), exact)
    assert_sized_as_held(load_config(str(codes), load_format="safetensors", lora=str(lora)))


@pytest.mark.parametrize("part", ["qweight", "qzeros", "scales", "g_idx"])
def test_the_fingerprint_has_every_part(tmp_path, part):
    codes, _ = write_pair(tmp_path, gptq(), {})
    before = fingerprint(load_config(str(codes)), "safetensors")

    def nudge(tensors):
        tensors[f"model.layers.1.mlp.up_proj.{part}"].view(torch.uint8).view(-1)[0] ^= 1
        return tensors

    edit_weights(codes, nudge)
    assert fingerprint(load_config(str(codes)), "safetensors") != before


INT4_GROUPS = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}
PACKED = compressed_settings("pack-quantized", **INT4_GROUPS)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "NVFP4 in groups of 32"),
        ({"group_size": 64, "bits": 4}, "without a quant_method"),
        (gptq(3)[0], "3-bit gptq"),
        (gptq()[0] | {"dynamic": {"+:.*down": {"bits": 2}, "-:.*up": {}}}, "2-bit gptq"),
        (gptq()[0] | {"checkpoint_format": "marlin"}, "marlin layout"),
        (awq()[0] | {"version": "gemv"}, "gemv layout"),
        (compressed_settings("mxfp8-quantized", type="float", num_bits=8), "mxfp8"),
        (compressed_settings("pack-quantized", **INT4_GROUPS | {"num_bits": 2}), "2-bit compressed-tensors"),
        (PACKED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (PACKED | {"transform_config": {"config_groups": {"u": {}}}}, "transforms"),
    ],
)
def test_another_scheme_is_refused_by_name(tiny, tmp_path, settings, name):
    edit_json(shutil.copytree(tiny, tmp_path / "model") / "config.json", quantization_config=settings)
    with pytest.raises(ValueError, match=f"{name}.*not supported; use a GPTQ"):
        LLM(tmp_path / "model")


@pytest.mark.parametrize(
    "settings",
    ["gptq", {"quant_method": "gptq"}, gptq()[0] | {"group_size": "32"}, PACKED | {"config_groups": ["group_0"]}],
    ids=str,
)
def test_a_malformed_scheme_is_one_line(tiny, tmp_path, settings):
    edit_json(shutil.copytree(tiny, tmp_path / "model") / "config.json", quantization_config=settings)
    with pytest.raises(ValueError, match=r"config\.json is not valid: .*quantization_config"):
        LLM(tmp_path / "model")


def test_gguf_is_refused_by_name(tmp_path):
    (tmp_path / "model-Q4_0.gguf").write_bytes(b"GGUF")
    for model in (tmp_path / "model-Q4_0.gguf", tmp_path, "someone/model/file.gguf"):
        with pytest.raises(ValueError, match=r"GGUF.*quantization int8 or int4"):
            LLM(model)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))  # as some publish beside it
    with pytest.raises(ValueError, match="GGUF"):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("qweight", lambda x: x[:-1], "words do not hold 192 codes"),
        ("qweight", lambda x: x[:, :-8], "codes have shape"),
        ("qweight", torch.Tensor.float, "qweight is torch.float32"),
        ("scales", lambda x: x[:, :-1], "scales have shape"),
        ("qzeros", lambda x: x[:-1], "its zeros"),
        ("qzeros", None, "no tensor model.layers.1.mlp.down_proj.qzeros"),
        ("g_idx", lambda x: x + 1, "each input one of 6 groups"),
        ("g_idx", lambda x: x - 1, "each input one of 6 groups"),
    ],
)
def test_a_damaged_matrix_is_named(tmp_path, part, change, cause):
    codes, _ = write_pair(tmp_path, gptq(), {})

    def damage(tensors):
        tensor = tensors.pop(name := f"model.layers.1.mlp.down_proj.{part}")
        return tensors | ({name: change(tensor).contiguous()} if change else {})

    edit_weights(codes, damage)
    with pytest.raises(ValueError, match=f"layers.1.mlp.down_proj of .*{cause}"):
        LLM(codes)


def test_options_that_cannot_apply_are_refused(tmp_path):
    codes, floats = write_pair(tmp_path, awq(), {})
    with pytest.raises(ValueError, match="already quantised with awq"):
        LLM(codes, quantization="int8")
    with pytest.raises(ValueError, match="quantization must be one of int8, int4"):
        LLM(floats, quantization="q4_0")
    edit_json(floats / "config.json", head_dim=10)
    with pytest.raises(ValueError, match="head_dim that 4 divides"):
        LLM(floats, kv_cache_dtype="int8")
    edit_json(codes / "config.json", quantization_config=None)
    with pytest.raises(ValueError, match="has no quantization_config"):
        LLM(codes)
