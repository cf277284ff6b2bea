"""Emulated cards. Their clocks are tested by what they add up, never by how long a test takes."""

import json
import shlex
from dataclasses import replace

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from runtime import LLM, SamplingParams
from runtime.executor.emulated.card import path_of, read_card
from runtime.executor.emulated.clock import Clock, EmulatedStopwatch
from runtime.executor.emulated.counting import CountingKernels
from runtime.executor.emulated.roofline import Cost, Roofline
from runtime.kernels import kernels_for
from runtime.model.decoder import Stage
from runtime.model.kv_cache import CacheLayout, KVCache
from runtime.model.loading.describe import load_config
from runtime.model.loading.weights import DummyWeights
from runtime.model.runner import Runner
from runtime.model.weight_shapes import WeightShapes
from runtime.paged_kv.groups import SlidingWindow
from runtime.planning.emulated import EmulatedTicks
from tests.families import FAMILIES
from tests.support import ROOT, engine_of, frontend_of, loaded_model, mixed_workload, run_python, write_checkpoint
from tests.test_layouts import PP, TIGHT, TP, always_swap

H100 = {"device": "emulated:h100", "load_format": "dummy"}
DRAFTS = {"draft_model": True, "num_speculative_tokens": 3}
POOL = DRAFTS | {"draft_workers": 1, "target_workers": 2, "max_num_seqs": 3}
QWEN, SMALL_QWEN = (str(ROOT / "bench/models" / name) for name in ("qwen3-8b", "qwen3-0.6b"))


def tokens_of(llm):
    return [output.token_ids for result in llm.generate(*mixed_workload(new_tokens=60)) for output in result.outputs]


@pytest.fixture(scope="module")
def plain_tokens(tiny):
    with LLM(tiny, max_num_seqs=1, enable_prefix_caching=False, enforce_eager=True, **H100) as llm:
        return tokens_of(llm)


@pytest.mark.parametrize(
    "options",
    [
        {"host_kv_gb": 1},
        DRAFTS,
        PP | TP | DRAFTS | {"host_kv_gb": 1},
        {"pipeline_parallel_size": 3, "adapter": "scripted", "drop_ratio": 0},
        POOL | TP,
        {"data_parallel_size": 2},
    ],
    ids=["swapping", "draft", "everything on ranks", "adapter", "pool", "replicas"],
)
def test_every_mode_agrees_with_plain_decoding(tiny, plain_tokens, options):
    options = options | ({"draft_model": tiny} if "draft_model" in options else {})
    with LLM(tiny, scripted_acceptance=0.6, **H100, **TIGHT, **options) as llm:
        if "host_kv_gb" in options:
            always_swap(llm)
        assert tokens_of(llm) == plain_tokens
        stats = llm.stats()
    assert stats["emulated"] and 0 < stats["busy_share"] <= 1
    assert (stats["h2d_bytes"] > 0) == bool(options.keys() & {"host_kv_gb", "draft_workers"})
    if options.keys() & {"draft_model", "adapter"}:
        assert stats["accepted_tokens"] / stats["verified_drafts"] == pytest.approx(0.6, abs=0.08)


def test_a_token_depends_on_the_seed_and_on_the_kv(tiny):
    def answer(llm, **params):
        return tuple(llm.generate("a" * 40, SamplingParams(max_tokens=9, **params))[0].outputs[0].token_ids)

    with LLM(tiny, **H100) as llm:
        greedy = answer(llm, temperature=0)
        assert (
            answer(llm, temperature=0, seed=5) == greedy
            and len({greedy, answer(llm, seed=1), answer(llm, seed=2)}) == 3
        )
        loaded_model(llm).runner.cache.blocks.numpy()[:] = 0
        assert answer(llm, temperature=0) != greedy


def test_tokens_depend_on_all_of_a_window(tmp_path, monkeypatch):
    layer_types = ["sliding_attention", "sliding_attention", "full_attention"]
    windows = {"use_sliding_window": True, "sliding_window": 24, "layer_types": layer_types}
    write_checkpoint(tmp_path, "qwen2", num_hidden_layers=3, **windows)

    def tokens(**options):
        with LLM(tmp_path, block_size=4, **H100, **options) as llm:
            return tokens_of(llm)

    expected = tokens(max_num_seqs=1, enable_prefix_caching=False)
    assert tokens(kv_cache_tokens=192, draft_model=tmp_path, num_speculative_tokens=3) == expected
    monkeypatch.setattr(SlidingWindow, "first_needed", lambda group, position: max(0, position - 16) // 4)
    assert tokens() != expected


@pytest.mark.parametrize("family", FAMILIES)
def test_the_recording_has_the_launches_of_the_triton_kernels(tmp_path, monkeypatch, family):
    write_checkpoint(tmp_path, **FAMILIES[family])
    config = load_config(str(tmp_path), "bfloat16")
    layout = CacheLayout(config, 16)
    roofline = Roofline(read_card("h100"), Stage(config, WeightShapes(config), CountingKernels(1)), layout)
    launches = []
    for function in (JITFunction, InterpretedFunction):
        monkeypatch.setattr(function, "run", lambda kernel, *_, **__: launches.append(kernel.fn.__name__))
    meta = torch.device("meta")
    stage = Stage(config, DummyWeights(config, meta), kernels_for(meta, "triton"))
    runner = Runner(stage, KVCache.allocate(layout, 128, meta))
    for rows in (1, 2):
        launches.clear()
        runner.forward(runner.scratch_chunks(rows, 1))
        in_layers = [name for name in launches if name != "_plan_work_items"]  # That one runs once a forward.
        assert roofline.forward(rows, np.full(rows, 1), np.full(rows, 1)).launches == len(in_layers)


def test_a_kernel_takes_the_longer_of_its_bytes_and_its_arithmetic():
    card = read_card("h100")
    assert card.kernel_seconds(2.55e9, 1e9) == pytest.approx(1e-3 + 1.3e-6)
    assert card.kernel_seconds(1e6, 6e11) == pytest.approx(1e-3 + 1.3e-6, rel=1e-3)
    config = load_config(QWEN, load_format="dummy")
    one_card = EmulatedTicks(card, config)
    assert one_card.tick_seconds(1, 0) == pytest.approx(config.step_bytes / 2.55e12 + 36 * 7 * 1.3e-6, rel=0.01)
    reading_kv = one_card.tick_seconds(128, 2048) - one_card.tick_seconds(128, 0)
    assert reading_kv == pytest.approx(128 * 2048 * config.kv_layout(1).token_bytes / 2.55e12)
    prefill = one_card.prefill_seconds(64, 32)
    assert 1 < prefill / (2048 * 36 * config.layer_bytes / 600e12) < 1.15
    assert EmulatedTicks(read_card("rtx4090"), config).tick_seconds(32, 100, query_len=5) == pytest.approx(0.0288)


def test_launches_queue_and_only_a_read_back_waits(monkeypatch):
    now = [100.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    monkeypatch.setattr("time.sleep", lambda seconds: now.__setitem__(0, now[0] + seconds))
    clock = Clock(read_card("h100"))
    clock.graph_launched_at, watch = 100.0, EmulatedStopwatch(clock.stream)
    clock.launch(Cost(2.0, 500))
    clock.stream.wait_until(103.0)
    clock.launch(Cost(1.0, 500))
    watch.mark()
    assert now == [100.0] and clock.link.occupy(1) == (100, 101) and clock.link.occupy(1) == (101, 102)
    assert watch.times() == (100.0, 4.0, 3.0) and now == [104.0]


def test_the_engine_charges_what_the_card_says():
    with LLM(QWEN, max_model_len=64, **H100) as llm:
        llm.generate({"prompt_token_ids": [1]}, SamplingParams(max_tokens=20))
        step = EmulatedTicks(read_card("h100"), load_config(QWEN, load_format="dummy")).tick_seconds(1, 10)
        assert engine_of(llm).stats.busy_s == pytest.approx(20 * step, rel=0.01)
        assert llm.stats()["elapsed_s"] >= 20 * step * 0.99


def test_memory_is_finite():
    with pytest.raises(ValueError, match=r"needs 61\.02 GB and an emulated RTX 4090 has"):
        LLM(ROOT / "bench/models/qwen3-32b", device="emulated:rtx4090", load_format="dummy")
    with LLM(QWEN, device="emulated:rtx4090", load_format="dummy") as llm:
        assert 25_000 < frontend_of(llm).intake.capacity < 45_000


def test_a_pool_stops_drafting_when_that_loses_and_probes(tiny):
    options = {"draft_model": SMALL_QWEN, "draft_workers": 1, "target_workers": 1, "max_model_len": 512}
    with LLM(QWEN, scripted_acceptance=0, **options, **H100) as llm:
        llm.generate([{"prompt_token_ids": [index]} for index in range(8)], SamplingParams(max_tokens=200))
        assert 0 < llm.stats()["rounds"] < 0.25 * llm.stats()["generated_tokens"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device": "emulated:h100"}, "needs load_format dummy"),
        ({"scripted_acceptance": 0.5}, "needs an emulated device"),
        (H100 | {"scripted_acceptance": 1.5}, "between 0 and 1"),
        (H100 | {"device": "emulated:h100,cpu"} | PP, "cannot be mixed"),
        (H100 | {"device": "emulated:b900"}, "no emulated card 'b900'.*h100, rtx4090, rtxpro6000"),
        (H100 | PP | {"adapter": "folder"}, "its adapter must be scripted"),
    ],
)
def test_bad_options(tiny, options, cause):
    with pytest.raises(ValueError, match=cause):
        LLM(tiny, **options)


@pytest.mark.parametrize(
    ("figures", "cause"),
    [
        ({"tflops": 5}, "tflops must have a value and a source"),
        ({"tflops": {"value": 0, "source": "x"}}, "tflops must be a number above 0"),
        ({"teraflops": {"value": 1, "source": "x"}}, "no figure 'teraflops'"),
        ({"tflops": None}, "tflops is missing"),
    ],
)
def test_a_cards_file(tmp_path, figures, cause):
    card, path = json.loads(path_of("h100").read_text()), tmp_path / "card.json"
    path.write_text(json.dumps(card | {"name": "mine"}), encoding="utf-8-sig")
    assert read_card(str(path)) == replace(read_card("h100"), name="mine")
    card["figures"] = {name: figure for name, figure in (card["figures"] | figures).items() if figure}
    path.write_text(json.dumps(card))
    with pytest.raises(ValueError, match=cause):
        read_card(str(path))


def test_the_plans_best_row_runs_and_everything_says_emulated(tmp_path):
    flags = "--device=emulated:h100", "--devices=2", "--draft-model", SMALL_QWEN, "--adapter=scripted"
    plan = run_python("-m", "runtime.plan", "--model", ROOT / "bench/models/llama-3.3-70b", *flags, "--concurrency=4")
    assert "2 × emulated H100" in plan.stdout and "SP 2" in plan.stdout and "Left out, plain" in plan.stdout, (
        plan.stderr
    )
    call = {"custom_id": "b", "method": "POST", "url": "/v1/completions", "body": {"prompt": [1, 2]}}
    (tmp_path / "prompts.jsonl").write_text(f'{{"prompt_token_ids": [1, 2]}}\n{json.dumps(call)}\n')
    command = shlex.split(plan.stdout.splitlines()[-1])[1:]
    done = run_python(*command, "--max-tokens=4", "--stats=stats", "--trace=trace", cwd=tmp_path)
    assert done.returncode == 0 and done.stderr.splitlines()[-1].startswith("emulated: 2 rows done"), done.stderr
    written = [
        *(tmp_path / "out.jsonl").read_text().splitlines(),
        *((tmp_path / name).read_text() for name in ("stats", "trace")),
    ]
    assert len(written) == 4 and all("emulated" in text for text in written)


def test_the_real_path_imports_no_emulation(tiny):
    script = f"import sys, runtime; runtime.LLM({str(tiny)!r}).generate('a'); print('.emulated' in str([*sys.modules]))"
    assert run_python("-c", script).stdout == "False\n"


def test_a_large_quantised_model_loads_without_torchs_compiler():
    """Operations on the meta device would import it, which takes seconds in every rank."""
    script = f"import sys, runtime; runtime.LLM('qwen3-30b-a3b', quantization='int4', **{H100}); print([*sys.modules])"
    modules = run_python("-c", script).stdout
    assert "runtime.executor.emulated" in modules and "torch._dynamo" not in modules


def test_a_plan_charges_a_draft_model_for_its_reduced_head():
    card, config = read_card("h100"), load_config("qwen3-0.6b", load_format="dummy")
    drafter = config.as_drafter(layers=config.layers)
    whole, reduced = (EmulatedTicks(card, each).tick_seconds(1, 100) for each in (config, drafter))
    unread = card.kernel_seconds(config.head_bytes - drafter.covered_head_bytes)
    assert whole - reduced == pytest.approx(unread, rel=0.1)
