"""Emulated cards. Their clocks are tested by what they add up, never by how long a test takes."""

import io
import json
import shlex
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from runtime import LLM, SamplingParams
from runtime.api.frontend import Frontend
from runtime.engine.config.options import EngineOptions
from runtime.engine.host_delay import HostDelay
from runtime.engine.trace import Trace
from runtime.executor.emulated.card import path_of, read_card
from runtime.executor.emulated.clock import Clock, EmulatedStopwatch
from runtime.executor.emulated.counting import AttentionKernel, CountingKernels
from runtime.executor.emulated.drafts import RANKS, DraftRecord, DraftScript
from runtime.executor.emulated.roofline import Cost, Requests, Roofline, attention_work
from runtime.kernels import kernels_for
from runtime.model.decoder import Stage
from runtime.model.kv_cache import CacheLayout, KVCache
from runtime.model.loading.describe import load_config
from runtime.model.loading.weights import DummyWeights
from runtime.model.runner import Runner
from runtime.model.weight_shapes import WeightShapes
from runtime.paged_kv.groups import SlidingWindow
from runtime.planning.emulated import EmulatedModel
from runtime.planning.hardware import Step
from tests.families import FAMILIES
from tests.support import ROOT, engine_of, frontend_of, loaded_model, mixed_workload, run_python, write_checkpoint
from tests.test_layouts import PP, TIGHT, TP, always_swap

H100 = {"device": "emulated:h100", "load_format": "dummy"}
DRAFTS = {"draft_model": True, "num_speculative_tokens": 3}
POOL = DRAFTS | {"draft_workers": 1, "target_workers": 2, "max_num_seqs": 3}
QWEN, SMALL_QWEN = (str(ROOT / "bench/models" / name) for name in ("qwen3-8b", "qwen3-0.6b"))


RELEASED_H100 = str(ROOT / "tests/releases/2/card-h100.json")  # It has no fits.


def step_seconds(card, config, *step):
    return EmulatedModel([card], config).stage_seconds(Step(*step))[0]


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
        assert roofline.forward(rows, Requests.each_of(np.full(rows, 1), np.full(rows, 1))).launches == len(in_layers)


def test_a_kernel_with_no_fit_takes_the_longer_of_its_bytes_and_its_arithmetic():
    card = read_card(RELEASED_H100)
    assert card.kernel_seconds(2.55e9, 1e9) == pytest.approx(1e-3 + 1.3e-6)
    assert card.kernel_seconds(1e6, 6e11) == pytest.approx(1e-3 + 1.3e-6, rel=1e-3)
    assert card.all_reduce_seconds(360e6, 4) == pytest.approx(1e-5 + 1.5e-3)
    config = load_config(QWEN, load_format="dummy")
    assert step_seconds(card, config, 1, 0) == pytest.approx(config.step_bytes / 2.55e12 + 36 * 7 * 1.3e-6, rel=0.01)
    reading_kv = step_seconds(card, config, 128, 2048) - step_seconds(card, config, 128, 0)
    assert reading_kv == pytest.approx(128 * 2048 * config.kv_layout(1).token_bytes / 2.55e12)
    prefill = step_seconds(card, config, 0, 0, 1, 2048, 32)
    assert 1 < prefill / (2048 * 36 * config.layer_bytes / 600e12) < 1.15
    assert step_seconds(read_card("rtx4090"), config, 32, 100, 5) == pytest.approx(0.0288)


@pytest.mark.parametrize("window", [0, 1, 4, 9])
def test_attention_counts_the_pairs_that_its_mask_leaves(window):
    shapes = [(queries, keys) for keys in range(1, 14) for queries in range(1, keys + 1)]
    _, operations, _ = attention_work(AttentionKernel(1, 1, 1, 2, 4, window), *np.array(shapes).T)
    seen = [sum(min(at + 1, window or keys) for at in range(keys - queries, keys)) for queries, keys in shapes]
    assert (operations / 4).tolist() == seen


@pytest.mark.parametrize(("shards", "measured_ms"), [(2, 16.154), (4, 10.142), (8, 7.568)])
def test_the_fitted_h100_decodes_as_a_real_server_does(shards, measured_ms):
    """SGLang's time between tokens for 16 requests of 1,024 + 256, from NVIDIA's aiconfigurator (Apache-2.0)."""
    model = EmulatedModel([read_card("h100")] * shards, load_config("qwen3-32b", load_format="dummy"))
    assert 1e3 * model.stage_seconds(Step(16, 1024 + 128))[0] == pytest.approx(measured_ms, rel=0.15)


@pytest.mark.parametrize("name", ["h100", "h200", "a100", "l40s", "rtxpro6000-pcie"])
def test_no_fitted_card_beats_its_specification(name):
    card = read_card(name)
    assert {"matmul", "decode_attention", "prefill_attention", "experts"} <= card.kernels.keys()
    for kind, fit in card.kernels.items():
        assert fit.gb_s < card.memory_gb_s and fit.tflops < card.tflops * (2 if kind == "fp8_matmul" else 1)
    by_cards = [[card.all_reduce_seconds(2**power, cards) for power in range(8, 33)] for cards in (2, 3, 4, 8, 16)]
    assert all(each == sorted(each) for each in by_cards) and by_cards[1] == by_cards[2]


def test_shards_on_mixed_cards_keep_the_slowest_ones_pace():
    config, fast, slow = load_config(QWEN, load_format="dummy"), read_card("h100"), read_card("l40s")
    mixed, only_slow = (EmulatedModel(cards, config).stage_seconds(Step(8, 99)) for cards in ([fast, slow], [slow] * 2))
    assert mixed == only_slow


def test_scripted_drafts_miss_as_their_record_says():
    record, uniform = DraftRecord.read(), np.random.default_rng(0).random((2, 100_000))
    confidences, ranks = DraftScript(record, record.acceptance).draw(*uniform)
    again = DraftRecord.of("", confidences, ranks)
    assert again.runners_up() == pytest.approx(record.runners_up(), abs=0.01)
    assert again.confidences == pytest.approx(record.confidences, abs=0.02)
    assert np.mean(ranks == 0) - confidences.mean() > 0.02  # This drafter is right more often than it says.
    for acceptance in (0, 0.3, 0.9, 1):
        script = DraftScript(record, acceptance)
        assert np.mean(script.draw(*uniform).ranks == 0) == pytest.approx(acceptance, abs=0.005)
        assert script.accuracy_after_dropping(0) == pytest.approx(acceptance, abs=1e-6)


def test_a_users_own_record_sets_the_acceptance(tiny, tmp_path):
    DraftRecord.of("mine", [0.5] * 400, [0, 1, 2, RANKS] * 100).write(tmp_path / "record.json")
    with LLM(tiny, draft_model=tiny, num_speculative_tokens=2, scripted_drafts=tmp_path / "record.json", **H100) as llm:
        tokens_of(llm)
        assert llm.stats()["accepted_tokens"] / llm.stats()["verified_drafts"] == pytest.approx(0.25, abs=0.06)


def test_the_hosts_delay_leaves_out_waits_for_other_cards():
    delay = HostDelay()
    assert delay.of(10, 2, 2) == 0 and delay.of(12, 2, 2) == 0 and delay.of(15, 2, 1.5) == 1.5
    delay.note(20)
    delay.note(30)
    assert delay.of(21, 1, 1) == 1 and delay.of(40, 1, 1, inputs_at=40) == 0


def test_a_run_that_the_host_limited_says_so(tmp_path, caplog):
    """This card takes no time to speak of, however fast the host is."""
    card = json.loads(path_of("rtxpro6000").read_text())
    card["figures"]["launch_us"]["value"] = 1e-6
    (tmp_path / "card.json").write_text(json.dumps(card))
    with LLM("tiny", device=f"emulated:{tmp_path}/card.json", load_format="dummy") as llm:
        llm.generate({"prompt_token_ids": [1]}, SamplingParams(max_tokens=20))
        assert llm.stats()["host_limited"] is True
    assert caplog.text.count("the host limited this run") == 1


def test_reported_times_have_the_slowdown_taken_out(monkeypatch):
    """The host's own work takes no time on this clock."""
    now = [100.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    monkeypatch.setattr("time.sleep", lambda seconds: now.__setitem__(0, now[0] + seconds))
    monkeypatch.setattr(Clock, "spend_launching", lambda *_: None)
    step = step_seconds(read_card("h100"), load_config(QWEN, load_format="dummy"), 1, 10)
    trace = Trace(text := io.StringIO())
    with closing(Frontend(EngineOptions(QWEN, max_model_len=64, emulated_slowdown=50, **H100), trace)) as frontend:
        frontend.submit(request := frontend.intake.prepare({"prompt_token_ids": [1]}, SamplingParams(max_tokens=20)))
        while frontend.busy:
            frontend.step()
        stats, times = frontend.stats(), request.output().metrics
    trace.finish()
    traced = sum(event["dur"] for event in json.loads(text.getvalue()) if event["name"] == "forward") / 1e6
    reported = [stats["elapsed_s"], times.finished_time - times.arrival_time, traced, (now[0] - 100) / 50]
    assert reported == pytest.approx([20 * step] * 4, rel=0.01)
    assert stats["busy_share"] == pytest.approx(1) and stats["host_limited"] is False


def test_cards_share_one_slowdown(tiny, tmp_path):
    card = json.loads(path_of("h100").read_text())
    card["figures"]["slowdown"] = {"value": 3, "source": "x"}
    (tmp_path / "slow.json").write_text(json.dumps(card))
    with pytest.raises(ValueError, match=r"share one clock.*\[1.0, 3\]"):
        LLM(tiny, device=f"emulated:h100,emulated:{tmp_path}/slow.json", load_format="dummy", **PP)


@pytest.mark.parametrize(
    ("options", "ranks", "beside_compute"),
    [
        (PP | TP, [f"stage {stage} shard {shard}" for stage in (0, 1) for shard in (0, 1)], "stage 0 shard 1 sends"),
        (POOL | TP | {"target_workers": 1}, ["target 0 shard 0", "target 0 shard 1"], "target 0 shard 1 D2H"),
    ],
    ids=["stages", "pool"],
)
def test_a_trace_has_every_rank(tiny, options, ranks, beside_compute):
    options = options | ({"draft_model": str(tiny)} if "draft_model" in options else {})
    trace = Trace(text := io.StringIO())
    with closing(Frontend(EngineOptions(str(tiny), **options, **H100), trace)) as frontend:
        frontend.submit(frontend.intake.prepare("hello", SamplingParams(max_tokens=30)))
        while frontend.busy:
            frontend.step()
    trace.finish()
    events = json.loads(text.getvalue())
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert {tracks[event["tid"]] for event in events if event["name"] == "all-reduce"} == set(ranks)
    assert beside_compute in tracks.values()


def test_launches_queue_and_only_a_read_back_waits(monkeypatch):
    now = [100.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    monkeypatch.setattr("time.sleep", lambda seconds: now.__setitem__(0, now[0] + seconds))
    clock = Clock(read_card("h100"))
    clock.graph_launched_at, watch = 100.0, EmulatedStopwatch(clock)
    clock.launch(Cost(2.0, 500))
    clock.stream.wait_until(103.0)
    clock.launch(Cost(1.0, 500))
    watch.mark()
    assert now == [100.0] and clock.link.occupy(1) == (100, 101) and clock.link.occupy(1) == (101, 102)
    assert watch.times() == (100.0, 4.0, 3.0) and now == [104.0]


def test_the_engine_charges_what_the_card_says():
    with LLM(QWEN, max_model_len=64, **H100) as llm:
        llm.generate({"prompt_token_ids": [1]}, SamplingParams(max_tokens=20))
        step = step_seconds(read_card("h100"), load_config(QWEN, load_format="dummy"), 1, 10)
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
        (H100 | {"device": "emulated:b900"}, "no emulated card 'b900'.*a100, h100, h200, l40s, rtx4090, rtxpro6000, "),
        ({"emulated_slowdown": 2}, "emulated_slowdown needs an emulated device"),
        (H100 | {"scripted_drafts": path_of("h100")}, "not an outrider-draft-record file"),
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
    card, path = json.loads(path_of("rtxpro6000").read_text()), tmp_path / "card.json"
    path.write_text(json.dumps(card | {"name": "mine"}), encoding="utf-8-sig")
    assert read_card(str(path)) == replace(read_card("rtxpro6000"), name="mine")
    card["figures"] = {name: figure for name, figure in (card["figures"] | figures).items() if figure}
    path.write_text(json.dumps(card))
    with pytest.raises(ValueError, match=cause):
        read_card(str(path))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"kernels": {"softmax": {}}}, "not 'softmax'"),
        ({"kernels": {"matmul": {"latency_us": 1}}}, "gb_s is missing"),
        ({"all_reduces": [{"cards": 2, "seconds": [[1, -1]], "source": ""}]}, "positive values"),
        ({"all_reduces": [{"seconds": [[1, 1]], "source": ""}]}, "cards is missing"),
    ],
)
def test_a_cards_fits_are_checked(tmp_path, change, cause):
    (tmp_path / "card.json").write_text(json.dumps(json.loads(path_of("h100").read_text()) | change))
    with pytest.raises(ValueError, match=cause):
        read_card(str(tmp_path / "card.json"))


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
    card, config = read_card(RELEASED_H100), load_config("qwen3-0.6b", load_format="dummy")
    drafter = config.as_drafter(layers=config.layers)
    whole, reduced = (step_seconds(card, each, 1, 100) for each in (config, drafter))
    unread = card.kernel_seconds(config.head_bytes - drafter.covered_head_bytes)
    drafts_own_kernels = 7 * card.kernel_seconds(0)  # that spread its logits, and find its probability
    assert whole - reduced == pytest.approx(unread - drafts_own_kernels, rel=0.1)
