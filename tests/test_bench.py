"""Each benchmark runs. Their figures are never tested."""

import json
import os
from argparse import Namespace

import pytest

from bench.gpu_check import FIRST_RUN, LOG_NAME, PARTS, Part, run_part
from bench.peers import BatchedBench
from runtime.executor.emulated.card import read_card
from tests.support import run_python

# Every other part is one of these commands with other flags. Installing has just done `build`.
EACH_COMMAND = [*list(FIRST_RUN)[1:], "startup", "speculation", "interference", "pool", "transformers"]
OTHER_FLAGS = ["card", "speculation", *(name for name in PARTS if name not in ("build", *EACH_COMMAND))]


@pytest.mark.parametrize("parts", [EACH_COMMAND, OTHER_FLAGS], ids=["each command", "other flags"])
def test_gpu_check_rehearses_on_a_cpu(tmp_path, tmp_path_factory, parts):
    done = run_python(
        "-m",
        "bench.gpu_check",
        "--device=cpu",
        "--tiny",
        "--out",
        tmp_path,
        "--json",
        tmp_path / "all.json",
        "--only",
        *parts,
        env=os.environ | {"XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache"))},
    )
    assert done.returncode == 0, done.stdout
    assert [row["result"] for row in json.loads((tmp_path / "all.json").read_text())] == ["ok"] * len(parts)
    assert read_card(str(tmp_path / "card-file.json")).memory_gb_s > 0
    assert "SCRIPTED" in done.stdout and done.stdout == (tmp_path / LOG_NAME).read_text()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["all.json", "card-file.json", LOG_NAME]


def test_gpu_check_stops_if_the_build_fails(tmp_path):
    (tmp_path / "built.tgz").write_text("not an archive")
    done = run_python("-m", "bench.gpu_check", "--out", tmp_path, "--extensions", tmp_path / "built.tgz")
    assert done.returncode == 1 and "== build: FAILED" in done.stdout and "== check" not in done.stdout


def test_a_part_that_fell_back_has_failed(monkeypatch, tmp_path):
    monkeypatch.setitem(PARTS, "check", Part(30, """-c 'print("tile matmul failed its proof")'"""))
    with (tmp_path / LOG_NAME).open("w") as log:
        assert run_part("check", Namespace(tiny=False, device="cpu"), log) == "FAILED"


def test_gpu_checks_first_run_ends_within_ten_minutes():
    assert sum(part.seconds + 10 for part in FIRST_RUN.values()) < 600


@pytest.mark.parametrize(
    "command",
    [
        "simulate --plot",
        "simulate --paper --plot",
        "pipeline --plot",
        "pipeline --device=emulated:h100 --no-shards --drop-ratio=0 --sections steady arrivals",
        "pool --device=emulated:h100 --measure=steady",
        "pool --measure=driver",
        "layouts --plot",
        "plans --requests-per-second=200",
        "draft_record",
        "ahead",
        "speculation --device=emulated:h100 --depths auto in-parts:2",
        "speculation --busy-spell --batches=1 --depths no-lookup:2 whole-head:2 ngram:auto",
        "replicas",
        "capacity",
        "formats",
        "first_token",
        "interference --device=emulated:h100 --plot",
        "conversations --device=emulated:h100",
        "jobs --ordered",
        "updates",
        "neighbours",
        "agreement",
        "quality",
        "structured",
        "soak",
    ],
)
def test_the_other_benchmarks_run(tmp_path, command):
    name, *flags = command.replace("--plot", f"--plot={tmp_path / 'plot.png'}").split()
    done = run_python("-m", f"bench.{name}", "--tiny", "--json", tmp_path / "out.json", *flags)
    assert done.returncode == 0, done.stderr
    assert all(json.loads((tmp_path / "out.json").read_text()).values())
    assert ("Emulated" in done.stdout) == ("emulated" in command or name in ("layouts", "plans"))
    assert (tmp_path / "plot.png").exists() == ("--plot" in command)


def test_a_peer_counts_with_its_best_settings_for_each_phase(tmp_path):
    program = tmp_path / "llama-batched-bench"
    program.write_text(
        """#!/bin/sh
        case "$*" in *"-fa on") rates="500.5 | 20";; *"-fa off") rates="400 | 30.5";; *) echo bad flag; exit 1;; esac
        printf 'loading\\n| B | S_PP t/s | S_TG t/s |\\n|---|---|---|\\n| 1 | %s |\\n' "$rates"
        """
    )
    program.chmod(0o755)
    assert BatchedBench(program, tmp_path, ["-fa on", "-fa off"]).rates(1, 8, 8) == (500.5, 30.5)
    with pytest.raises(RuntimeError, match="bad flag"):
        BatchedBench(program, tmp_path, ["-fa maybe"]).rates(1, 8, 8)


def test_a_saved_pool_profile_is_simulated(tmp_path):
    profile = tmp_path / "profile.json"
    saved = run_python("-m", "bench.pool", "--tiny", "--policies=pooled", "--save-profile", profile)
    assert saved.returncode == 0, saved.stderr
    assert "tiny drafting for tiny" in run_python("-m", "bench.simulate", "--tiny", "--profile", profile).stdout
