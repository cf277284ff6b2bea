from contextlib import closing

import pytest
import torch

from runtime import LLM, SamplingParams
from runtime.api.frontend import Frontend
from runtime.engine.config.limits import limits_of
from runtime.engine.config.options import EngineOptions
from runtime.executor.devices import place_replica
from runtime.model.loading.describe import load_config
from runtime.model.shapes import BUNDLED_SHAPES, bundled_shape
from runtime.pipeline.adapter import AdapterConfig
from runtime.planning.advice import advise
from runtime.planning.hardware import devices_present
from runtime.planning.layouts import LayoutPredictor, Workload
from runtime.planning.profile import Profile, shape_of
from runtime.planning.profiler import Timing, extend
from runtime.planning.timing import median_curve, spread_of, time_ticks
from runtime.speculation.depth import tokens_per_round
from tests.support import ROOT, run_python

pytest_plugins = ["tests.commands"]

TARGET, DRAFT = (str(BUNDLED_SHAPES[name]) for name in ("qwen3-8b", "qwen3-0.6b"))
REPORT = {"held out": {"accuracy": 0.75, "accuracy after dropping the least confident": {"30%": 0.85}}}


def ranking(concurrency, devices=2, tp_seconds=0.030, gigabytes=80, spreads=None, **extras):
    """On made-up devices where a step takes 20 ms up to 16 rows."""
    config = load_config(TARGET)
    ticks = {
        "PP1 TP1": [(1, 0.02), (16, 0.02), (64, 0.08)],
        "PP1 TP2": [(1, tp_seconds), (16, tp_seconds), (64, 4 * tp_seconds)],
    }
    ticks |= {
        "PP2 TP1": [(1, 0.01), (16, 0.01), (64, 0.04)],
        "SP2 TP1": [(1, 0.011), (16, 0.011), (64, 0.044)],
        "draft": [(1, 0.002), (64, 0.002)],
    }
    profile = Profile(
        TARGET, shape_of(config), "made up", gigabytes * 2**30, 2, 0, 256, 1e-5, DRAFT, ticks, spreads or {}
    )
    workload = Workload(concurrency, 128, 256)
    ranked, left_out = LayoutPredictor(profile, config, workload, **extras).rank(devices)
    return {each.name: each for each in ranked}, advise(ranked, left_out, profile, workload, devices, ["--model", "m"])


def test_table_1():
    adapter = "folder", AdapterConfig("m", "", 2, 18, report=REPORT)
    layouts, text = ranking(8, adapter=adapter)
    rates = {name: each.decode_rate for name, each in layouts.items()}
    expected = {
        "PP 2": 4 / 0.01,
        "TP 2": 8 / 0.03,
        "plain decoding": 2 * 4 / 0.02,
        "SP 2": 8 / 1.25 / 0.011,
        "SP 2 dropping 0.3": 8 / 1.405 / 0.011,
    }
    assert rates == pytest.approx(expected)
    assert next(iter(layouts)) == "SP 2" and "--adapter folder --drop-ratio 0 " in text
    assert layouts["TP 2"].bottleneck == "communication"


def test_a_lone_request_has_its_own_point_on_a_pipelines_curve(tiny):
    with closing(Frontend(EngineOptions(str(tiny), pipeline_parallel_size=2))) as frontend:
        assert list(time_ticks(frontend, 16, 0)) == [0.5, 1, 4, 16, 64]
    assert median_curve([{1: 2.0, 4: 3.0}, {1: 9.0, 4: 3.5}, {1: 2.5, 4: 1.0}]) == [(1, 2.5), (4, 3.0)]


def test_a_winner_is_named_only_beyond_the_error():
    assert "TP 2 wins; no speculative mode" in ranking(1, tp_seconds=0.011)[1]
    for close in (ranking(1, tp_seconds=0.018)[1], ranking(1, tp_seconds=0.011, spreads={"PP1 TP2": 0.5})[1]):
        assert "Too close to call, within the error: TP 2; " in close and " wins" not in close
    assert spread_of([{1: 9.0, 4: 2.0}, {1: 10.0, 4: 2.0}, {1: 13.0, 4: 2.0}]) == 0.1


def test_drafts_combine_with_every_split():
    layouts, _ = ranking(1, devices=4, tp_seconds=0.011, draft=load_config(DRAFT))
    assert {"draft model", "draft model × PP 2", "draft model × TP 2", "pool 1+3", "pool 2+1 × TP 2"} <= layouts.keys()
    best = max(tokens_per_round(0.7, depth) / (0.002 * depth + 0.011) for depth in range(1, 8))
    assert layouts["draft model × TP 2"].decode_rate == pytest.approx(best)
    layouts, text = ranking(127, draft=load_config(DRAFT))
    assert next(iter(layouts)) == "plain decoding" and "--data-parallel-size 2 --max-num-seqs 64" in text


def test_memory_and_extrapolation_are_named():
    layouts, text = ranking(500, devices=4, gigabytes=12)
    assert "plain decoding" not in layouts and layouts["PP 2"].bottleneck == "KV memory"
    assert "Left out, plain decoding: the model and one request do not fit 1 device(s)" in text
    assert "not profiled: it needs 4 devices, and the profiled machine has 2" in layouts["PP 2 × TP 2"].extrapolated
    assert not any("not profiled" in note for note in layouts["PP 2"].extrapolated)
    assert "Left out, TP 3: 3 does not divide the attention heads" in ranking(1, devices=3)[1]
    assert all(f"\n{column}: " in text for column in text.splitlines()[2].split())


def test_a_few_layers_are_extended_to_all_with_their_error():
    shallow, deep = (Timing([(1, 1 + 0.5 * layers)], 0.01, 0.1 * layers) for layers in (2, 8))
    whole = extend(shallow, deep, factor=(80 - 2) / (8 - 2))
    assert whole.curve == [(1, 41)] and whole.prefill_seconds == pytest.approx(8) and whole.spread > 0.02


def test_a_saved_profile_gives_the_same_plan(tiny, tiny_draft, tmp_path):
    command = ["-m", "runtime.plan", "--model", tiny, "--draft-model", tiny_draft, "--devices=2"]
    command.append("--max-model-len=400")
    first = run_python(*command, "--save-profile", tmp_path / "profile.json")
    second = run_python(*command, "--profile", tmp_path / "profile.json")
    assert first.returncode == 0 and "python -m runtime.generate" in first.stdout and second.stdout == first.stdout, (
        first.stderr
    )
    assert "--max-model-len 400" in first.stdout
    other = run_python(*command, "--profile", tmp_path / "profile.json", "--dtype=float16")
    assert other.returncode == 2 and "another shape or dtype" in other.stderr


@pytest.mark.parametrize(
    ("device", "cause"),
    [
        ("emulated:h100,emulated:rtxpro6000", "one kind, and these are h100 and rtxpro6000"),
        ("emulated:h100,emulated:h100,emulated:h100", "lists 3 devices for 2"),
    ],
)
def test_a_plan_is_never_for_only_the_first_of_its_cards(command, device, cause):
    done = command("runtime.plan", DRAFT, "--devices=2", f"--device={device}")
    assert (done.returncode, done.stdout) == (2, "") and cause in done.stderr


def test_a_list_of_equal_cards_is_planned_for(command):
    one, listed = (
        command("runtime.plan", DRAFT, "--devices=2", f"--device={device}").stdout
        for device in ("emulated:h100", "emulated:h100,emulated:h100")
    )
    assert "TP 2" in one and listed == one


def test_a_machines_gpus_are_profiled_only_if_they_are_alike(monkeypatch):
    names = ["big", "big", "small", "small"]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(names))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: names[device.index])

    def indices(device, wanted):
        return [each.index for each in devices_present(EngineOptions("m", device=device), wanted)]

    assert (indices("auto", 2), indices("cuda:3,cuda:2", 2), indices("cuda:2", 4)) == ([0, 1], [3, 2], [2])
    for device, wanted, cause in [
        ("auto", 3, "big and small"),
        ("cuda:0,cpu", 2, "big and a CPU"),
        ("cuda:1,cuda:1", 2, "repeats one"),
    ]:
        with pytest.raises(ValueError, match=cause):
            indices(device, wanted)


@pytest.mark.parametrize("device", ["emulated:h100,emulated:rtx4090", "emulated:rtx4090,emulated:h100"])
def test_the_smallest_card_sets_the_default_batch(device):
    options = EngineOptions(DRAFT, device=device, load_format="dummy", pipeline_parallel_size=2)
    limits = limits_of(options, load_config(DRAFT), None, place_replica(device, workers=2))
    assert (limits.max_num_seqs, limits.max_num_batched_tokens) == (256, 8192)


def test_a_bundled_shape_has_a_name_that_works_in_any_folder(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plan = command("runtime.plan", "qwen3-32b", "--draft-model=qwen3-0.6b", "--device=emulated:h100", "--devices=2")
    assert "--model qwen3-32b" in plan.stdout and "--draft-model qwen3-0.6b" in plan.stdout, plan.stderr
    with LLM("bench/models/tiny", load_format="dummy") as llm:
        (result,) = llm.generate({"prompt_token_ids": [1]}, SamplingParams(max_tokens=3, ignore_eos=True))
    assert len(result.outputs[0].token_ids) == 3
    with pytest.raises(ValueError, match="tiny is a bundled shape, which has no weights"):
        LLM("tiny")
    (tmp_path / "tiny").mkdir()
    assert bundled_shape("tiny") is None


def test_the_manual_lists_the_bundled_shapes():
    manual = (ROOT / "docs/emulation.md").read_text()
    assert all(f"`{name}`" in manual for name in BUNDLED_SHAPES)
