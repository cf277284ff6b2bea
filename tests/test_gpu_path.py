"""What can be checked of the GPU path with no GPU: generated code, host syncs, graph buffers and overlap."""

import copy
import itertools
import json
import os
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from runtime import LLM, SamplingParams
from runtime.engine.config.limits import limits_of
from runtime.engine.config.options import EngineOptions
from runtime.executor.devices import ReplicaPlacement
from runtime.executor.memory import GB, MemoryPlan, memory_of
from runtime.executor.spec import ExecutorSpec, RankPlacement
from runtime.kernels import kernels_for
from runtime.model.chunk import Chunk, Drafting
from runtime.model.decoder import Stage
from runtime.model.drafters.draft_model import DraftModel
from runtime.model.graphs import CaptureStream, Graphs
from runtime.model.kv_cache import CacheLayout, KVCache
from runtime.model.loading.describe import load_config
from runtime.model.loading.weights import DummyWeights
from runtime.model.runner import Runner, computing_on
from runtime.model.sampling.rule import MinTokens, Penalties, SamplingRule
from tests.families import FAMILIES
from tests.sass import early_writes
from tests.schemes import compressed_settings
from tests.support import (
    ROOT,
    assert_same_results,
    engine_of,
    loaded_model,
    mixed_workload,
    run_python,
    write_checkpoint,
)

SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}


# What decides each family's kernels, at real sizes. The other sizes are shared, and so compile once.
REAL_SIZES = {"hidden_size": 2048, "intermediate_size": 4096, "num_attention_heads": 16, "num_key_value_heads": 4}
REAL_HYBRID = {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 32}
REAL_HYBRID |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
OWN_SIZES = {
    "gemma 3": {"head_dim": 256, "num_attention_heads": 8},
    "phi-3": {"hidden_size": 3072, "num_attention_heads": 32, "num_key_value_heads": 32},
    "phi-4": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.75}},
    "granite moe": {"num_local_experts": 32, "num_experts_per_tok": 8, "intermediate_size": 512},
    "mixtral": {"num_local_experts": 8},
    "qwen3 moe": {"num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "qwen3.5": REAL_HYBRID,
    "qwen3.5 moe": REAL_HYBRID
    | {
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    "gemma 4": {"head_dim": 256, "global_head_dim": 512, "num_attention_heads": 8, "num_key_value_heads": 1}
    | {"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 32768},
    "gemma 4 moe": {"head_dim": 256, "global_head_dim": 512, "num_key_value_heads": 8, "num_global_key_value_heads": 2}
    | {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    "gpt-oss": {"head_dim": 64, "num_attention_heads": 64, "num_key_value_heads": 8, "hidden_size": 2880}
    | {"intermediate_size": 2880, "num_local_experts": 32, "num_experts_per_tok": 4},
    "granite 4": {"mamba_n_heads": 64, "mamba_d_state": 128, "layer_types": ["attention", "mamba"] * 2}
    | {"num_local_experts": 64, "intermediate_size": 512, "shared_intermediate_size": 1024},
    "granite 4 dense": {"shared_intermediate_size": 4096},
    "nemotron-h": {"hybrid_override_pattern": "EME*EM", "num_attention_heads": 32, "num_key_value_heads": 2}
    | {"mamba_num_heads": 64, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128, "moe_latent_size": 1024}
    | {"n_routed_experts": 128, "n_group": 8, "moe_intermediate_size": 1856}
    | {"moe_shared_expert_intermediate_size": 3712},
    "glm-4.5": {"num_attention_heads": 48, "n_routed_experts": 160, "n_group": 1, "moe_intermediate_size": 1536},
    "minimax-m2": {"num_attention_heads": 24, "num_local_experts": 256, "rotary_dim": 64},
    "qwen3-vl moe": {"num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
}
WITH_EXPERTS = "moe|mixtral|gpt-oss|granite 4:|nemotron|glm|minimax"
DENSE_KERNELS = {"_rms_norm", "_rope_store", "_paged_attention", "_merge_splits", "_plan_work_items", "_row_matmul"}
DENSE_KERNELS |= {"_sample", "_penalise", "_mask"}
EXPERT_KERNELS = {"_choose", "_list_choices", "_expert_matmul", "_sum_choices"}
QUANTISED_KERNELS = {"_quantised_row_matmul", "_tile_matmul", "_dequantise"}
DELTA_KERNELS = {"_delta_rule", "_prepare_chunks", "_scan_chunks", "_norm_chunks", "_gated"}


def compiled_well(target, models):
    """Each model's kernels, once they have passed what all must."""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = run_python("-m", "tests.compile_for_gpus", target, *models, env=env)
    assert done.returncode == 0, done.stderr
    reports = json.loads(done.stdout)
    for model, report in reports.items():
        assert report["after warm-up"] == 0, model
        for kernel in report["kernels"]:
            assert kernel["stack"] == 0 and kernel["shared"] <= SHARED_MEMORY[target], (model, kernel)
            assert kernel["warps"] <= 4 or not kernel["unguarded copies"], (model, kernel)
            assert not kernel["early writes"] and not kernel["chains dots in tensor memory"], (model, kernel)
            if kernel["name"].endswith(("_attention", "_matmul", "_delta_rule")):
                assert kernel["wide loads"], (model, kernel)
    return {model: report["kernels"] for model, report in reports.items()}


def assert_compiles_well(target, models):
    for model, kernels in compiled_well(target, models).items():
        is_16_bit, is_sparse = model.endswith("bfloat16"), re.search(WITH_EXPERTS, model)
        expected = (
            DENSE_KERNELS | (EXPERT_KERNELS if is_sparse else {"_gated"}) | ({"_tile_matmul"} if is_16_bit else set())
        )
        expected |= DELTA_KERNELS if re.search("qwen3.5|granite 4:|nemotron", model) else set()
        expected |= {"_gated"} if re.search("gemma 4|glm", model) else set()
        assert {kernel["name"] for kernel in kernels} == expected, model
        for kernel in kernels:
            if kernel["name"] in ("_paged_attention", "_expert_matmul") and is_16_bit:
                assert kernel["tensor cores"] and kernel["key buffers"] >= 2, (model, kernel)


@pytest.mark.parametrize("form", ["int4", "default draft", "experts"])
@pytest.mark.parametrize("target", SHARED_MEMORY)
def test_quantised_launches_compile_without_spills(tmp_path, target, form):
    settings = {"num_hidden_layers": 2, "num_experts": 8, "num_experts_per_tok": 2, "vocab_size": 32768}
    settings["quantization_config"] = {"quant_method": "gptq", "bits": 8 if target == 89 else 4, "group_size": 128}
    transformers.AutoConfig.for_model("qwen3_moe", **settings).save_pretrained(tmp_path)
    models = {
        "int4": "qwen3-8b:bfloat16:quantization=int4:kv_cache_dtype=int8",
        "default draft": "qwen3-0.6b:bfloat16:quantization=int8",
        "experts": f"{tmp_path}:float16",
    }
    for model, kernels in compiled_well(target, [models[form]]).items():
        assert {kernel["name"] for kernel in kernels} >= QUANTISED_KERNELS, model
        for kernel in kernels:
            if kernel["name"] == "_quantised_row_matmul":
                assert kernel["shared"] <= 64 and not kernel["flushes subnormals"], (model, kernel)
            if kernel["name"] in ("_tile_matmul", "_expert_matmul", "_paged_attention"):
                assert kernel["tensor cores"], (model, kernel)


def test_fp8_launches_compile_without_spills(tmp_path):
    """Only Hopper is compiled for: FP8 codes are read by the same instructions everywhere, and only it has wgmma."""
    settings = {"num_hidden_layers": 2, "hidden_size": 1024, "intermediate_size": 3072, "vocab_size": 32768}
    settings |= {"num_attention_heads": 16, "num_key_value_heads": 8}
    settings["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    transformers.AutoConfig.for_model("qwen3", **settings).save_pretrained(tmp_path)
    (kernels,) = compiled_well(90, [f"{tmp_path}:bfloat16:keeps_fp8=yes"]).values()
    assert {kernel["name"] for kernel in kernels} >= QUANTISED_KERNELS - {"_dequantise"} | {"_round_to_fp8"}
    assert not any(kernel["flushes subnormals"] for kernel in kernels if kernel["name"] == "_quantised_row_matmul")


@pytest.mark.parametrize("form", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("target", SHARED_MEMORY)
def test_fp4_launches_compile_without_spills(tmp_path, target, form):
    settings = {"num_hidden_layers": 2, "num_experts": 8, "num_experts_per_tok": 2, "vocab_size": 32768}
    settings["quantization_config"] = compressed_settings(f"{form}-pack-quantized", type="float", num_bits=4)
    transformers.AutoConfig.for_model("qwen3_moe", **settings).save_pretrained(tmp_path)
    (kernels,) = compiled_well(target, [f"{tmp_path}:bfloat16"]).values()
    assert {kernel["name"] for kernel in kernels} >= QUANTISED_KERNELS | EXPERT_KERNELS
    for kernel in kernels:
        assert not (kernel["name"].endswith("_matmul") and kernel["flushes subnormals"]), kernel
        assert kernel["tensor cores"] or kernel["name"] not in ("_tile_matmul", "_expert_matmul"), kernel


def test_early_writes_are_found_on_any_path_through_a_loop():
    def loop(*body):
        lines = [*body, "@P0 BRA 0x0", "WARPGROUP.DEPBAR.LE gsb0, 0x0", "MOV R88, RZ", "EXIT"]
        return "\n".join(f"/*{16 * index:04x}*/ {line} ;" for index, line in enumerate(lines))

    matmul = "HGMMA.64x16x16.F32.BF16 R24, R88, gdesc[UR4], R24, gsb0"
    assert early_writes(loop("PRMT R91, R2, 0x5410, R3", matmul, "WARPGROUP.DEPBAR.LE gsb0, 0x0")) == []
    assert early_writes(loop("PRMT R91, R2, 0x5410, R3", matmul, "WARPGROUP.DEPBAR.LE gsb0, 0x1")) == [0]
    assert early_writes(loop(matmul, "LDS.128 R84, [R2]", "LDS.128 R20, [R2]", "LDS.64 R30, [R2]")) == [48]


@pytest.mark.parametrize("target", SHARED_MEMORY)
def test_every_launch_compiles_without_spills(target):
    models = [f"{name}:bfloat16" for name in ("qwen3-0.6b", "qwen3-8b", "smollm2-360m")]
    assert_compiles_well(target, [*models, "smollm2-360m:float32"])


@pytest.mark.parametrize("form", ["experts", "invariant", "invariant experts", "int4", "invariant int4"])
@pytest.mark.parametrize("target", SHARED_MEMORY)
def test_every_variant_compiles_without_spills(target, form):
    model = "qwen3-30b-a3b" if "experts" in form else "qwen3-0.6b"
    settings = [
        "every variant",
        *["batch_invariant"] * ("invariant" in form),
        *["quantization=int4"] * ("int4" in form),
    ]
    (kernels,) = compiled_well(target, [":".join([model, "bfloat16", *settings])]).values()
    names = {kernel["name"] for kernel in kernels}
    assert "_search_scales" in names and ("_pass_on" in names) == (target >= 90)
    assert ("_invariant_attention" in names) == ("invariant" in form) != ("_paged_attention" in names)
    for kernel in kernels:
        if kernel["name"].endswith(("_attention", "_tile_matmul", "_expert_matmul")):
            assert kernel["tensor cores"], kernel


@pytest.mark.parametrize("target", SHARED_MEMORY)
def test_bidirectional_attention_compiles_without_spills(target):
    compiled_well(target, ["qwen3-8b:bfloat16:bidirectional", "qwen3-8b:bfloat16:bidirectional:batch_invariant"])


@pytest.mark.parametrize("target", SHARED_MEMORY)
def test_float32_over_8_bit_kv_compiles_without_spills(target):
    compiled_well(target, ["qwen3-0.6b:float32:kv_cache_dtype=int8"])


# Between them, these families launch every kernel, with windows, wide heads and partial rotation.
WIDEST_FAMILIES = ["olmo 3", "gemma 3", "phi-4", "qwen3.5 moe"]
NEWEST_FAMILIES = ["gemma 4", "gemma 4 moe", "gpt-oss", "granite 4", "nemotron-h", "glm-4.5", "minimax-m2"]


@pytest.mark.parametrize("group", ["widest", "newest", "others"])
@pytest.mark.parametrize("target", SHARED_MEMORY)
def test_every_family_compiles_without_spills(tmp_path_factory, target, group):
    folder = tmp_path_factory.mktemp("configs")
    for name, settings in copy.deepcopy(FAMILIES).items():
        settings |= REAL_SIZES | ({"head_dim": 128} if "head_dim" in settings else {}) | OWN_SIZES.get(name, {})
        settings |= {"sliding_window": 1024} if "sliding_window" in settings else {}
        settings |= {"vocab_size": 32768, "max_position_embeddings": 8192, "pad_token_id": None}
        settings.setdefault("num_hidden_layers", 4)
        transformers.AutoConfig.for_model(settings.pop("family"), **settings).save_pretrained(folder / name)
    others = [name for name in FAMILIES if name not in WIDEST_FAMILIES + NEWEST_FAMILIES]
    names = {"widest": WIDEST_FAMILIES, "newest": NEWEST_FAMILIES, "others": others}[group]
    models = [f"{folder / name}:bfloat16" for name in names]
    assert_compiles_well(target, [*models, f"{folder}/granite moe:float32"] if group == "others" else models)


def test_whole_engine_on_the_triton_kernels(tiny, tiny_draft, llm, monkeypatch):
    prompts = [{"prompt_token_ids": list(range(20))}, {"prompt_token_ids": [7, 8]}]
    params = [SamplingParams(temperature=0, max_tokens=4), SamplingParams(seed=1, top_k=20, max_tokens=4)]
    expected = llm.generate(prompts, params)
    monkeypatch.setenv("OUTRIDER_KERNELS", "triton")
    with LLM(tiny, max_num_batched_tokens=16, draft_model=tiny_draft, num_speculative_tokens=2) as engine:
        assert loaded_model(engine).runner.stage.kernels.name == "triton"
        assert_same_results(engine.generate(prompts, params), expected)


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("family", ["llama", "olmo 3", "qwen3.5 moe", "gemma 4", "gpt-oss", "nemotron-h"])
@pytest.mark.parametrize("precision", [{}, {"quantization": "int4", "kv_cache_dtype": "int8"}], ids=str)
def test_a_step_never_reads_the_device(tmp_path, monkeypatch, graphs, family, precision):
    """A meta tensor raises if its values are asked for, as a captured graph would."""
    write_checkpoint(tmp_path, **FAMILIES[family])
    launches, meta, config = [], torch.device("meta"), load_config(str(tmp_path), **precision)

    def launch(kernel, *arguments, **options):
        assert all(each.is_meta for each in arguments if isinstance(each, torch.Tensor))
        launches.append(kernel)

    for function in (JITFunction, InterpretedFunction):
        monkeypatch.setattr(function, "run", launch)
    runner = Runner(
        Stage(config, DummyWeights(config, meta), kernels_for(meta, "triton")),
        KVCache.allocate(CacheLayout(config, 16), 128, meta),
    )
    if graphs:
        runner.capture(2, 8, (1, 2), record=lambda run: run)
    rule = SamplingRule(temperature=1, penalties=Penalties(1.2), prompt_len=2, min_tokens=MinTokens(7, [1]), logprobs=2)
    chunks = [Chunk([5], 3, [0], 1, rule, [1, 2, 3]), Chunk([6, 7], 0, [1], 1, scored=[7], scored_from=1)]
    others = runner.scratch_chunks(1, 8)[0].other_groups
    chunks = [chunk._replace(other_groups=others) for chunk in chunks]
    launches.clear()
    unread, _ = DraftModel(runner).launch(Drafting(chunks, [3, 2]))
    verifying = [Chunk([5, -1, -2], 3, [0], 3, rule, [1, 2, 3], other_groups=others)]
    samples = runner.sample(runner.forward(verifying, unread), verifying, unread).send()
    assert len(launches) >= 4 * (5 * config.layers + 2)
    with pytest.raises(NotImplementedError):
        samples.read()
    with FakeTensorMode(allow_non_fake_inputs=True):  # also refuses a CPU operand beside a device one
        runner.stage.logits(runner.stage.embed(torch.zeros(2, dtype=torch.int32, device=meta)))


@pytest.mark.parametrize(("tokens", "expected"), [(1, 7), (2, 9)])
def test_launches_in_a_decoding_layer(tiny, monkeypatch, tokens, expected):
    launches, meta, config = [], torch.device("meta"), load_config(str(tiny), "bfloat16")
    stage = Stage(config, DummyWeights(config, meta), kernels_for(meta, "triton"))
    for function in (JITFunction, InterpretedFunction):
        monkeypatch.setattr(function, "run", lambda kernel, *_, **__: launches.append(kernel))
    monkeypatch.setattr(F, "linear", lambda *arguments, run=F.linear: launches.append("cuBLAS") or run(*arguments))
    runner = Runner(stage, KVCache.allocate(CacheLayout(config, 16), 128, meta))
    runner.forward(runner.scratch_chunks(tokens, 1))
    assert len(launches) == 1 + expected * config.layers  # the attention's pieces serve them all


@pytest.mark.parametrize("drafting", [False, True])
def test_graph_buffers_padding_and_overlap(tiny, tiny_draft, plain_results, drafting):
    """Replays the graphs' work eagerly. A padded row that wrote to live KV would change the tokens."""
    options = {"draft_model": tiny_draft, "num_speculative_tokens": 3} if drafting else {}
    replays, forwards = [], []
    with LLM(tiny, device="cpu", max_num_seqs=6, kv_cache_tokens=192, **options) as llm:
        engine = engine_of(llm)
        engine.overlap = True
        with computing_on(loaded_model(llm).runner.device):
            for runner in filter(None, (loaded_model(llm).runner, drafting and loaded_model(llm).drafter.runner)):
                runner.capture(6, 2048, (1, 4), record=lambda run: lambda: replays.append(run()))
                runner.forward = lambda *arguments, run=runner.forward: forwards.append(1) or run(*arguments)
        assert_same_results(llm.generate(*mixed_workload()), plain_results)
        assert len(replays) == len(forwards) > 50 and llm.stats()["preemptions"] > 0
        assert engine.scheduler.cache.num_free == engine.scheduler.cache.num_blocks


def test_a_graph_holds_any_batch_with_little_padding():
    captured = []
    graphs = Graphs(print, torch.empty(0, 1), 128, 2048, (1, 5), [4], record=captured.append)
    assert len(captured) < 110 and graphs.shape_for(2049, 1, 2049) is None
    for tokens in range(1, 2049):
        for longest in {1, 2, 5, 6, tokens}:
            if longest <= tokens <= 128 * longest:
                requests = min(128, tokens - longest + 1)
                shape = graphs.shape_for(tokens, requests, longest)
                assert tokens <= shape.tokens <= max(tokens + 7, tokens * 9 / 8)
                assert shape.requests >= requests and longest <= shape.query_len <= (5 if longest <= 5 else 2048)


def test_the_next_step_is_launched_before_this_one_is_read(tiny):
    with LLM(tiny, max_num_batched_tokens=2) as llm:
        engine = engine_of(llm)
        engine.overlap = True
        submitted = []
        engine.executor.submit = lambda run, submit=engine.executor.submit: submitted.append(run) or submit(run)
        llm.add_request("a", {"prompt_token_ids": [1, 2, 3]}, SamplingParams(max_tokens=5, ignore_eos=True))
        assert llm.step() == llm.step() == []  # the first chunk draws nothing
        (update,) = llm.step()
        assert len(update.outputs[0].token_ids) == 1 and submitted[-1].chunks[0].tokens == [-1]


def test_live_graphs_never_share_a_capture_stream(monkeypatch):
    handles = itertools.cycle(range(32))

    class Stream:
        __slots__ = ["cuda_stream"]  # a weak reference to it is refused

        def __init__(self, device):
            self.cuda_stream = next(handles)

    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    held = [CaptureStream(None) for _ in range(32)]
    with pytest.raises(ValueError, match="too many engines"):
        CaptureStream(None)
    del held[7]
    assert CaptureStream(None).stream.cuda_stream == 7


def on(card, count=1):
    return ReplicaPlacement([f"emulated:{card}#{index}" for index in range(count)], 0)


@pytest.mark.parametrize(
    ("model", "card", "options", "expected"),
    [
        ("qwen3-8b", "h100", {}, (1024, 16384)),
        ("qwen3-8b", "h100", {"max_num_seqs": 7}, (7, 16384)),
        ("qwen3-8b", "h100", {"gpu_memory_utilization": 0.3}, (128, 2048)),
        ("qwen3-32b", "h100", {}, (128, 2048)),
        ("qwen3-32b", "h100", {"tensor_parallel_size": 2}, (256, 8192)),
        ("qwen3-0.6b", "rtx4090", {}, (256, 8192)),
        ("qwen3-8b", "rtx4090", {}, (128, 2048)),
    ],
)
def test_batches_grow_with_what_the_weights_leave_of_a_card(model, card, options, expected):
    options = EngineOptions("m", **options)
    limits = limits_of(options, load_config(str(ROOT / "bench/models" / model)), None, on(card, options.ranks))
    assert (limits.max_num_seqs, limits.max_num_batched_tokens) == expected


def kv_tokens_on_a_gpu(spec, neighbours=()):
    return MemoryPlan(spec, RankPlacement("cuda:0", 0, neighbours), memory_of(torch.device("cuda", 0))).kv_tokens()


def test_workers_on_one_gpu_share_what_their_weights_leave(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (79 * GB, 79 * GB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 0)
    draft, target = (load_config(str(ROOT / "bench/models" / name)) for name in ("qwen3-0.6b", "qwen3-8b"))
    limits = limits_of(
        EngineOptions("m", draft_model="d", draft_workers=2, target_workers=2), target, draft, on("h100")
    )
    workers, used = [draft, draft, target, target], 0
    for index, config in enumerate(workers):
        neighbours = [other.weight_bytes for other in workers[:index] + workers[index + 1 :]]
        tokens = kv_tokens_on_a_gpu(ExecutorSpec(config, limits, [config.layers]), neighbours)
        assert tokens > 40000
        used += config.weight_bytes + tokens * config.kv_layout(16).token_bytes
    assert used < 0.9 * 79 * GB


def test_a_24_gb_card_keeps_room_for_kv(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (23.5 * GB, 24 * GB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 0)
    target, draft = (load_config(str(ROOT / "bench/models" / name)) for name in ("qwen3-8b", "qwen3-0.6b"))
    limits = limits_of(EngineOptions("m", draft_model="d"), target, draft, on("rtx4090"))
    assert kv_tokens_on_a_gpu(ExecutorSpec(target, limits, [target.layers], draft=draft)) > 15000
