from contextlib import closing

import pytest

from runtime.api.frontend import Frontend
from runtime.engine.options import EngineOptions
from runtime.model.describe import load_config
from runtime.pipeline.adapter import AdapterConfig
from runtime.planning.advice import advise
from runtime.planning.layouts import CostModel, Workload
from runtime.planning.profile import Profile, median_curve, shape_of, time_ticks
from tests.support import ROOT, run_python

TARGET, DRAFT = (str(ROOT / "bench/models" / name) for name in ("qwen3-8b", "qwen3-0.6b"))
REPORT = {"held out": {"accuracy": 0.75, "accuracy after dropping the least confident": {"30%": 0.85}}}


def ranking(concurrency, devices=2, tp_seconds=0.030, gigabytes=80, **extras):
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
    profile = Profile(TARGET, shape_of(config), "made up", gigabytes * 2**30, 2, 0, 256, 1e-5, DRAFT, ticks)
    workload = Workload(concurrency, 128, 256)
    ranked = CostModel(profile, config, workload, **extras).rank(devices)
    return {each.name: each for each in ranked}, advise(ranked, profile, workload, devices, ["--model", "m"])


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
    assert (
        "SP 2 wins" in text
        and "--adapter folder --drop-ratio 0 " in text
        and layouts["TP 2"].bottleneck == "communication"
    )


def test_a_lone_request_has_its_own_point_on_a_pipelines_curve(tiny):
    with closing(Frontend(EngineOptions(str(tiny), pipeline_parallel_size=2))) as frontend:
        assert list(time_ticks(frontend, 16, 0)) == [0.5, 1, 4, 16, 64]
    assert median_curve([{1: 2.0, 4: 3.0}, {1: 9.0, 4: 3.5}, {1: 2.5, 4: 1.0}]) == [(1, 2.5), (4, 3.0)]


def test_it_says_when_plain_decoding_or_tp_wins():
    assert "TP 2 wins; no speculative mode" in ranking(1, tp_seconds=0.011)[1]
    assert "Draft model wins" in ranking(1, draft=load_config(DRAFT))[1]
    _, text = ranking(127, draft=load_config(DRAFT))
    assert (
        "Plain decoding wins" in text
        and "CUDA_VISIBLE_DEVICES=1 " in text
        and "--shard 1/2" in text
        and "pool 1+1" in text
    )


def test_memory_and_extrapolation_are_named():
    layouts, _ = ranking(500, devices=4, gigabytes=12)
    assert "plain decoding" not in layouts and layouts["PP 2"].bottleneck == "KV memory"
    assert (
        "layout not profiled" in layouts["PP 2 × TP 2"].extrapolated
        and "layout not profiled" not in layouts["PP 2"].extrapolated
    )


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
