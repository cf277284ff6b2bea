"""The two promises: programs written against a release keep working, and what it stored still opens."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from runtime import LLM, SamplingParams
from tests.releases import surface
from tests.releases.record import HELLO, JOB_FLAGS, PLAN_FLAGS, TRAINING_FLAGS
from tests.support import ROOT, SMOL, edit_weights, run_python
from tests.test_embed import printed_tokens, run
from tests.test_http import serving

FIRST = ROOT / "tests/releases/1"  # commit 2b44a01
SURFACE, TOKENS = (json.loads((FIRST / name).read_text()) for name in ("surface.json", "tokens.json"))


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy of the release's files, as the working folder."""
    monkeypatch.chdir(shutil.copytree(FIRST, tmp_path / "stored"))


def command(module, *flags):
    return run_python("-m", module, *flags, cwd=Path.cwd(), env=os.environ | {"PYTHONPATH": str(ROOT)})


def assert_released_tokens(llm, model="model"):
    prompts, fields, expected = zip(*TOKENS[model], strict=True)
    results = llm.generate(prompts, [SamplingParams(**each) for each in fields])
    assert [[output.token_ids for output in result.outputs] for result in results] == list(expected)


def test_names_and_arguments():
    classes = surface.classes()
    for name, members in SURFACE["classes"].items():
        assert classes[name].keys() >= members.keys(), name
        for member, released in members.items():
            if released is None:
                continue
            now = classes[name][member]
            assert all(parameter in now for parameter in released), (name, member)
            assert all(default != "required" for *_, default in (each for each in now if each not in released))
            positional = [each for each in released if each[1] == "POSITIONAL_OR_KEYWORD"]
            assert now[: len(positional)] == positional, (name, member)


def test_options_and_statistics(llm):
    scheduler = llm._frontend.engine.scheduler  # these two defaults now depend on the device
    on_a_cpu = {"max_num_seqs": scheduler.max_seqs, "max_num_batched_tokens": scheduler.max_tokens}
    assert (surface.options() | on_a_cpu).items() >= SURFACE["options"].items()
    assert llm.stats().keys() >= set(SURFACE["statistics"])


@pytest.mark.parametrize("name", SURFACE["flags"])
def test_flags(name):
    assert set(surface.flags(name)) >= set(SURFACE["flags"][name]) >= {"--model", "--help"}


def test_routes():
    with serving(FIRST / "model") as server:
        for path in ("/v1/models", "/v1/models/tiny", "/health", "/metrics"):
            assert server.fetch(path)[0] == 200, path
        for path, body in {"/v1/completions": {"prompt": "a"}, "/v1/chat/completions": {"messages": HELLO}}.items():
            status, text = server.fetch(path, body | {"max_tokens": 2})
            assert status == 200 and json.loads(text).keys() >= {"id", "object", "created", "model", "choices", "usage"}


@pytest.mark.parametrize("model", ["model", pytest.param(SMOL, marks=pytest.mark.xdist_group("smol"))])
def test_a_seed_gives_the_released_tokens(stored, model):
    with LLM(model, dtype="float32") as llm:
        assert_released_tokens(llm, model)


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.gz", "out.parquet"])
def test_a_half_finished_job_resumes(stored, name):
    """The release wrote JSON Lines whatever the output was called."""

    def rows(path):
        rows = [json.loads(line) for line in Path(path).read_bytes().splitlines()]
        for row in rows:
            if row.get("response"):
                body = row["response"]["body"]
                texts = [choice.get("text") or choice["message"]["content"] for choice in body["choices"]]
                row["response"] = texts, body["usage"]
        return sorted(rows, key=lambda row: (str(row["id"]), row.get("index", 0)))

    for suffix in ("", ".job"):
        os.rename(f"job/out.jsonl{suffix}", f"job/{name}{suffix}")
    done = command(
        "runtime.generate", "--model=model", "-i", "job/in.jsonl", "-o", f"job/{name}", "--resume", *JOB_FLAGS
    )
    assert done.returncode == 3 and "1 earlier errors kept" in done.stderr, done.stderr
    assert rows(f"job/{name}") == rows("job/whole.jsonl")


def test_a_half_finished_job_keeps_its_rules_for_settings(stored):
    """The release took these for metadata."""
    settings = {"max_new_tokens": 1, "guided_json": {}}
    with open("job/in.jsonl", "a") as file:
        file.write(json.dumps({"id": "new", "prompt": "a", "max_tokens": 3, "ignore_eos": True} | settings) + "\n")
    done = command(
        "runtime.generate", "--model=model", "-i", "job/in.jsonl", "-o", "job/out.jsonl", "--resume", *JOB_FLAGS
    )
    rows = map(json.loads, Path("job/out.jsonl").read_bytes().splitlines())
    new = next(row for row in rows if row["id"] == "new")
    assert (len(new["token_ids"]), new["metadata"]) == (3, settings) and "has no effect" in done.stderr


def test_an_adapter_drafts(stored):
    with LLM("model", pipeline_parallel_size=2, adapter="adapter", drop_ratio=0) as llm:
        assert_released_tokens(llm)
        assert llm.stats()["accepted_tokens"] > 0 and llm._frontend.engine.scheduler.lookahead


def test_a_training_run_goes_on(stored):
    done = command("runtime.train", "--model=model", "-o", "training", "--minutes=0.25", *TRAINING_FLAGS)
    assert done.returncode == 0 and "resuming after" in done.stderr, done.stderr
    assert "trained on 457 generated tokens" in done.stdout


def test_a_planning_profile_gives_its_ranking(stored):
    done = command("runtime.plan", "--model=model", *PLAN_FLAGS, "--profile=planning-profile.json")
    assert "plain decoding, 2 replicas   16,760.9" in done.stdout and "SP 2 dropping" in done.stdout, done.stderr


def test_a_pool_profile_is_simulated(stored):
    done = command("bench.simulate", "--tiny", "--profile=pool-profile.json")
    assert done.returncode == 0 and "model drafting for model" in done.stdout, done.stderr


def test_a_c_host_built_on_the_released_header(stored):
    package = run(sys.executable, "-m", "runtime.embed", cwd=ROOT).stdout.strip()
    run("cc", "-Iinclude", "embed_host.c", "-o", "host", f"-L{package}", f"-Wl,-rpath,{package}", "-loutrider", cwd=".")
    done = run("./host", *['{"model": "model"}'] * 2, cwd=".", OUTRIDER_PYTHON=sys.executable)
    with LLM("model") as llm:
        (result,) = llm.generate({"prompt_token_ids": [1, 2, 3]}, SamplingParams(seed=1, max_tokens=12))
    assert printed_tokens(done) == [result.outputs[0].token_ids] * 2


def test_an_old_fingerprint_still_tells_models_apart(stored):
    edit_weights("model", lambda tensors: tensors | {"model.norm.weight": tensors["model.norm.weight"] + 1})
    with pytest.raises(ValueError, match="has other weights"):
        LLM("model", pipeline_parallel_size=2, adapter="adapter")
