import json
import shlex
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from runtime import LLM, SamplingParams
from runtime.api.frontend import Frontend
from runtime.engine.config.limits import limits_of
from runtime.engine.config.options import EngineOptions
from runtime.executor.devices import place_replica
from runtime.model.loading.describe import load_config
from runtime.model.shapes import BUNDLED_SHAPES, bundled_shape
from runtime.planning.advice import Plan
from runtime.planning.layouts import Layout
from runtime.planning.profile import Profile, shape_of
from runtime.planning.profiled import ProfiledHardware
from runtime.planning.profiler import Timing, devices_present, extend
from runtime.planning.question import Question
from runtime.planning.search import Adapter, Goal, Search
from runtime.planning.serving import Workload
from runtime.planning.splits import rounds_for
from runtime.planning.timing import median_curve, spread_of, time_ticks
from tests.support import ROOT, engine_of, run_python
from tests.test_pipeline import write_adapter

pytest_plugins = ["tests.commands"]

TARGET, DRAFT = (str(BUNDLED_SHAPES[name]) for name in ("qwen3-8b", "qwen3-0.6b"))


def ranking(concurrency, devices=2, tp_seconds=0.030, gigabytes=80, spreads=None, draft=None, adapter=None):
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
    search = Search(ProfiledHardware(profile, config, draft, devices, 256), config, Workload(128, 256), draft, adapter)
    ranked, left_out = search.rank(goal := Goal(concurrency))
    plan = Plan(search, goal, ranked, left_out, [], {"model": "m"}, "outrider generate")
    return {each["name"]: each for each in plan.as_json()["layouts"]}, " ".join(plan.as_text().split())


def test_table_1():
    layouts, text = ranking(8, adapter=Adapter("folder", 2, {0.0: 0.75, 0.3: 0.85}))
    rates = {name: each["decoding_tokens_per_second"] for name, each in layouts.items()}
    expected = {
        "PP 2": 4 / 0.01,
        "TP 2": 8 / 0.03,
        "plain decoding, 2 replicas": 2 * 4 / 0.02,
        "SP 2": 8 / 1.25 / 0.011,
        "SP 2 dropping 0.3": 8 / 1.405 / 0.011,
    }
    assert rates == pytest.approx(expected)
    assert next(iter(layouts)) == "SP 2" and "--adapter folder --drop-ratio 0.0 " in text
    assert layouts["TP 2"]["bottleneck"] == "all-reduces"


def test_a_lone_request_has_its_own_point_on_a_pipelines_curve(tiny):
    with closing(Frontend(EngineOptions(str(tiny), pipeline_parallel_size=2))) as frontend:
        assert list(time_ticks(frontend, 16, 0)) == [0.5, 1, 4, 16, 64]
    assert median_curve([{1: 2.0, 4: 3.0}, {1: 9.0, 4: 3.5}, {1: 2.5, 4: 1.0}]) == [(1, 2.5), (4, 3.0)]


def test_one_layout_is_recommended_with_those_within_its_error():
    assert "Use TP 2. No other layout is within its error of 10%" in ranking(1, tp_seconds=0.011)[1]
    for close in (ranking(1, tp_seconds=0.0185)[1], ranking(1, tp_seconds=0.011, spreads={"PP1 TP2": 0.5})[1]):
        assert "Use TP 2. Within its error of " in close and "%: PP 2; plain decoding, 2 replicas. To run" in close
    assert spread_of([{1: 9.0, 4: 2.0}, {1: 10.0, 4: 2.0}, {1: 13.0, 4: 2.0}]) == 0.1


def test_drafts_combine_with_every_split():
    layouts, _ = ranking(1, devices=4, tp_seconds=0.011, draft=load_config(DRAFT))
    splits = {"draft model, 4 replicas", "draft model × PP 2, 2 replicas", "draft model × TP 2, 2 replicas"}
    assert splits | {"pool 1+3 ahead", "pool 2+1 ahead × TP 2", "pool 1+1 ahead, 2 replicas"} <= layouts.keys()
    best = max(255 / rounds_for(Workload(128, 256), depth) / (0.002 * depth + 0.011) for depth in range(1, 8))
    assert layouts["draft model × TP 2, 2 replicas"]["decoding_tokens_per_second"] == pytest.approx(best)
    layouts, _ = ranking(300, draft=load_config(DRAFT))
    assert layouts["plain decoding, 2 replicas"]["options"] == {"data_parallel_size": 2, "max_num_seqs": 150}
    assert layouts["pool 1+1"]["options"]["draft_ahead"] == "off"
    assert "draft_model" not in next(iter(layouts.values()))["options"]


@pytest.mark.parametrize(("acceptance", "rounds"), [(0, 64), (1, 64 / 4 + 3 / 8)])
def test_the_rounds_of_a_request(acceptance, rounds):
    assert rounds_for(Workload(1, 65, acceptance), 3) == pytest.approx(rounds)


def test_memory_and_extrapolation_are_named():
    layouts, text = ranking(500, devices=4, gigabytes=12)
    assert "plain decoding, 4 replicas" not in layouts and layouts["PP 2, 2 replicas"]["bottleneck"] == "KV memory"
    assert "Left out, plain decoding: the model and one request do not fit 1 device(s)" in text
    assert "not profiled: it needs 4 devices, and the profiled machine has 2" in layouts["PP 2 × TP 2"]["assumptions"]
    assert not any("not profiled" in note for note in layouts["PP 2, 2 replicas"]["assumptions"])
    assert "Left out, TP 3: 3 does not divide the attention heads" in ranking(1, devices=3)[1]


@pytest.fixture
def plan(command):
    def as_json(*flags, model="qwen3-8b", device="h100"):
        device = ",".join(f"emulated:{card}" for card in device.split(","))
        done = command("runtime.plan", model, f"--device={device}", "--json", *flags)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return as_json


def test_a_plan_for_a_program(plan):
    layouts = plan("--devices=4", "--concurrency=24", "--new-tokens=100")["layouts"]
    assert [each["options"] for each in layouts if "pipeline_parallel_size" not in each["options"]] == [
        {"tensor_parallel_size": 4},
        {"data_parallel_size": 2, "tensor_parallel_size": 2},
        {"data_parallel_size": 4},
    ]
    rates = [each["tokens_per_second"] for each in layouts]
    assert len(layouts) == 6 and rates == sorted(rates, reverse=True)
    for each in layouts:  # Little's law
        whole_seconds = (each["first_token_ms"] + 99 * each["token_ms"]) / 1e3
        assert each["tokens_per_second"] == pytest.approx(24 * 100 / whole_seconds)


def test_heads_are_ranked_in_every_layout_but_drafting_ahead(plan):
    def by_name(head):
        layouts = plan("--devices=2", "--concurrency=1", f"--draft-model={head}", "--acceptance=0.86")["layouts"]
        return {each["name"]: each for each in layouts}

    block, stepwise = by_name("qwen3-8b-dflash"), by_name("qwen3-8b-eagle3")
    for layouts in (block, stepwise):
        assert {"draft model × TP 2", "draft model × PP 2", "pool 1+1"} <= layouts.keys()
        assert not any("ahead" in name for name in layouts)
    rates = [each["draft model × TP 2"]["tokens_per_second"] for each in (block, stepwise)]
    assert rates[0] > rates[1] > 2 * block["TP 2"]["tokens_per_second"]


def test_a_plan_fits_a_terminal_and_is_drawn(command, tmp_path):
    flags = f"--device=emulated:l40s{',emulated:rtxpro6000-pcie' * 4}", "--draft-model=qwen3-0.6b", "--adapter=scripted"
    *lines, last = command("runtime.plan", "qwen3-32b", *flags, f"--plot={tmp_path}/plan.png").stdout.splitlines()
    assert (
        max(map(len, lines)) <= 80 and len(lines) < 40 and shlex.split(last)[:3] == ["python", "-m", "runtime.generate"]
    )
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


def test_limits_cost_capacity_and_are_kept(plan):
    def best(*limits):
        return plan("--devices=2", "--prompt-tokens=1024", *limits)["layouts"]

    loose, tight, prompt = (
        best(f"--first-token-ms={a}", f"--token-ms={b}") for a, b in ((900, 50), (900, 6), (40, 50))
    )
    assert loose[0]["most_requests_per_second"] > max(each[0]["most_requests_per_second"] for each in (tight, prompt))
    assert tight[0]["token_ms"] == pytest.approx(6, rel=0.02) and prompt[0]["first_token_ms"] <= 40
    assert [each["within_limits"] for each in tight] == [True, False, False]
    assert tight[0]["options"] == {"tensor_parallel_size": 2} and loose[0]["options"] == {"data_parallel_size": 2}


def test_a_rate_is_served_by_the_cards_that_it_is_said_to_need_and_by_no_fewer(plan):
    flags = "--prompt-tokens=1024", "--token-ms=12", "--requests-per-second=60"
    answer = plan(*flags)
    (fewest,) = answer["fewest_cards"]
    assert answer["hardware"].startswith(f"{fewest['cards']} × ") and fewest["token_ms"] <= 12
    assert answer["layouts"][0]["requests_per_second"] == 60
    too_few = plan(*flags, f"--devices={fewest['cards'] - 1}")
    assert too_few["layouts"][0]["most_requests_per_second"] < 60 and too_few["fewest_cards"] == [fewest]


@pytest.mark.parametrize("flag", ["--first-token-ms", "--token-ms"])
def test_an_impossible_limit_is_named_with_the_nearest_that_is_not(command, plan, flag):
    limits = {"--first-token-ms": 1000, "--token-ms": 1000, flag: 0.5}
    flags = [f"{name}={value}" for name, value in limits.items()]
    done = command("runtime.plan", "qwen3-8b", "--device=emulated:h100", "--devices=2", *flags)
    assert done.returncode == 2 and done.stderr.count("cannot be met") == 1 and f"{flag} 0.5 cannot" in done.stderr
    nearest = float(done.stderr.split("the nearest that can is ")[1].split()[0])
    assert plan("--devices=2", f"{flag}={nearest}")["layouts"][0]["within_limits"]
    assert command(
        "runtime.plan", "qwen3-8b", "--device=emulated:h100", "--devices=2", f"{flag}={nearest - 0.2}"
    ).returncode


def test_mixed_cards(plan):
    mixed = plan("--draft-model=qwen3-0.6b", device="h100,l40s,h100")
    assert mixed == plan("--draft-model=qwen3-0.6b", device="l40s,h100,h100") | {"command": mixed["command"]}
    layouts = {each["name"]: each for each in mixed["layouts"]}
    assert layouts["pool 1+2"]["options"]["device"] == "emulated:l40s,emulated:h100,emulated:h100"
    alone = {each["name"]: each["tokens_per_second"] for each in plan("--devices=2")["layouts"]}
    assert layouts["TP 2 (h100)"]["tokens_per_second"] == alone["TP 2"]
    slow, fast = (plan("--devices=3", device=card)["layouts"] for card in ("l40s", "h100"))
    assert slow[0]["tokens_per_second"] < layouts["plain decoding, 3 replicas"]["tokens_per_second"]
    assert layouts["plain decoding, 3 replicas"]["tokens_per_second"] < fast[0]["tokens_per_second"]


def test_more_cards_are_never_planned_to_be_slower(plan):
    four, seven = (plan(f"--devices={count}", model="llama-3.3-70b")["layouts"][0] for count in (4, 7))
    assert seven["tokens_per_second"] >= four["tokens_per_second"] and seven["cards"] < 7 and "cards)" in seven["name"]


def test_a_limit_that_more_cards_would_keep_says_how_many(command):
    flags = "--device=emulated:h100", "--devices=2", "--requests-per-second=5", "--token-ms=20"
    done = command("runtime.plan", "llama-3.3-70b", *flags)
    assert done.returncode == 2 and "cannot be met" in done.stderr and "5 requests a second need 4 card" in done.stderr


def test_one_new_token_is_all_prefill(plan):
    flags = "--devices=2", "--new-tokens=1", "--prompt-tokens=2048", "--draft-model=qwen3-0.6b", "--first-token-ms=9000"
    layouts = plan(*flags)["layouts"]
    assert {each["token_ms"] for each in layouts} == {0}
    assert layouts[0]["most_requests_per_second"] < 2 * 989e12 / (2048 * 2 * 6.9e9)  # two cards' peak arithmetic


def test_a_pools_host_store_holds_its_requests_and_fits_its_machine(plan):
    for prompt, requests in (4096, 512), (2048, 192):
        flags = "--devices=8", f"--prompt-tokens={prompt}", f"--concurrency={requests}", "--draft-model=qwen3-0.6b"
        pools = [each["options"] for each in plan(*flags)["layouts"] if "draft_workers" in each["options"]]
        totals = [each["host_kv_gb"] * each.get("data_parallel_size", 1) for each in pools]
        assert max(totals) <= 256 and (requests == 512 or max(totals) >= requests * prompt * 256 / 2**20)


def test_a_depth_that_does_not_fit_leaves_those_that_do(plan):
    flags = "--devices=4", "--concurrency=4", "--draft-model=llama-3.1-8b"
    assert "draft model × PP 4" in [
        each["name"] for each in plan(*flags, model="llama-3.3-70b", device="l40s")["layouts"]
    ]


def test_a_forwards_token_limit_bounds_its_requests(plan):
    flags = "--devices=1", "--prompt-tokens=8"
    (limited,) = plan(*flags, "--concurrency=512", "--max-num-batched-tokens=64")["layouts"]
    (as_few,) = plan(*flags, "--concurrency=64")["layouts"]
    assert limited["bottleneck"] == "batch limit"
    assert limited["decoding_tokens_per_second"] == pytest.approx(as_few["decoding_tokens_per_second"])


def test_a_plan_reads_no_weights(command, tiny, tmp_path):
    (tmp_path / "config.json").write_text((tiny / "config.json").read_text())
    done = command("runtime.plan", str(tmp_path), "--devices=1", "--prompt-tokens=16", "--new-tokens=16")
    assert done.returncode == 0 and "dummy" not in done.stdout, done.stderr


@pytest.mark.parametrize(("model", "shards"), [("qwen3-32b", 1), ("qwen3-8b", 4)])
def test_a_plan_has_the_engines_own_memory_and_limits(model, shards):
    options = EngineOptions(model, device="emulated:h100", load_format="dummy")
    hardware = Question(options, 128, 128, "qwen3-0.6b").search(shards).hardware
    layout = Layout(tuple(hardware.devices), shards=shards, draft_model="qwen3-0.6b", depth=3)
    planned = hardware.target(layout, layout.devices)
    with closing(Frontend(replace(options, enforce_eager=True, **layout.options))) as frontend:
        scheduler = frontend.engine.scheduler
        assert (planned.kv_tokens, planned.most_rows) == (frontend.engine.kv_tokens, scheduler.max_tokens)


def test_the_planned_time_of_a_wave_is_what_its_cards_are_charged():
    options = EngineOptions("qwen3-8b", device="emulated:h100", load_format="dummy", max_model_len=700)
    search = Question(options, 600, 12).search(1)
    point = search.with_in_flight(Layout(tuple(search.hardware.devices)), 6)
    with LLM("qwen3-8b", device="emulated:h100", load_format="dummy", max_model_len=700) as llm:
        llm.generate([{"prompt_token_ids": [index] * 600} for index in range(6)], SamplingParams(max_tokens=12))
        assert engine_of(llm).stats.busy_s == pytest.approx(6 / point.requests_per_second, rel=0.01)


def test_a_profile_of_emulated_cards_can_be_saved(command, tmp_path):
    flags = "runtime.plan", "qwen3-8b", "--device=emulated:h100", "--devices=2", "--json"
    direct, saved = (json.loads(command(*flags, f"--{use}={tmp_path}/p").stdout) for use in ("save-profile", "profile"))
    assert saved["layouts"][0]["name"] == direct["layouts"][0]["name"]
    rates = [each["layouts"][0]["decoding_tokens_per_second"] for each in (saved, direct)]
    assert rates[0] == pytest.approx(rates[1])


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
    ("flags", "cause"),
    [
        ("--devices=2 --device=emulated:h100,emulated:h100,emulated:h100", "lists 3 devices for 2"),
        ("--device=emulated:h100", "give --devices"),
        ("--devices=1 --token-ms=0", "--token-ms must be"),
        ("--devices=1 --requests-per-second=nan", "--requests-per-second must be"),
        ("--devices=1 --prompt-tokens=99999", "beyond the 40960 positions"),
        ("--devices=1 --prompt-tokens=9000 --draft-model=smollm2-360m", "8192 positions, too few"),
        ("--devices=2 --adapter=scripted", "scripted needs emulated cards"),
        ("--devices=1 --plot=nowhere/plan.png", "its folder does not exist"),
        ("--devices=1 --plot=plan.doc", "cannot draw plan.doc"),
    ],
)
def test_a_bad_question(command, flags, cause):
    done = command("runtime.plan", DRAFT, *flags.split())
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


def test_an_adapter_of_unknown_accuracy_is_refused(tiny, tmp_path, command):
    write_adapter(tmp_path, tiny, stages=2)
    done = command("runtime.plan", str(tiny), "--devices=2", "--adapter", str(tmp_path))
    assert done.returncode == 2 and "has no training report" in done.stderr
