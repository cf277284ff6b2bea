"""The two promises: programs written against a release keep working, and what it stored still opens."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from runtime import LLM, SamplingParams
from tests.releases import surface
from tests.releases.record import HELLO, JOB_FLAGS, PLAN_FLAGS, TRAINING_FLAGS
from tests.support import ROOT, SMOL, edit_weights, engine_of
from tests.test_embed import printed_tokens, run
from tests.test_http import serving

pytest_plugins = ["tests.commands"]

FIRST = ROOT / "tests/releases/1"  # commit 2b44a01
SECOND = ROOT / "tests/releases/2"  # commit 59f1df6
each_release = pytest.mark.parametrize("release", [FIRST, SECOND], ids=["first", "second"])
the_second_release = pytest.mark.parametrize("release", [SECOND], ids=["second"])


def recorded(release, name):
    return json.loads((release / f"{name}.json").read_text())


@pytest.fixture
def release():
    return FIRST


@pytest.fixture
def stored(release, tmp_path, monkeypatch):
    """A copy of the release's files, as the working folder. All releases share the first one's model."""
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "stored"))
    shutil.copytree(FIRST / "model", "model", dirs_exist_ok=True)


def assert_released_tokens(llm, release, model="model"):
    prompts, fields, expected = zip(*recorded(release, "tokens")[model], strict=True)
    results = llm.generate(prompts, [SamplingParams(**each) for each in fields])
    assert [[output.token_ids for output in result.outputs] for result in results] == list(expected)


@each_release
def test_names_and_arguments(release):
    classes = surface.classes()
    for name, members in recorded(release, "surface")["classes"].items():
        assert classes[name].keys() >= members.keys(), name
        for member, released in members.items():
            if released is None:
                continue
            now = classes[name][member]
            assert all(parameter in now for parameter in released), (name, member)
            assert all(default != "required" for *_, default in (each for each in now if each not in released))
            positional = [each for each in released if each[1] == "POSITIONAL_OR_KEYWORD"]
            assert now[: len(positional)] == positional, (name, member)


@each_release
def test_options_and_statistics(release, llm):
    options, released = surface.options(), recorded(release, "surface")
    if release == FIRST:  # These two defaults now depend on the device, and on a CPU they are what they were.
        scheduler = engine_of(llm).scheduler
        options |= {"max_num_seqs": scheduler.max_seqs, "max_num_batched_tokens": scheduler.max_tokens}
    assert options.items() >= released["options"].items()
    assert llm.stats().keys() >= set(released["statistics"])


@pytest.mark.parametrize("name", surface.COMMANDS)
def test_flags(name):
    flags = set(surface.flags(name))
    for release in (FIRST, SECOND):
        assert flags >= set(recorded(release, "surface")["flags"][name]) >= {"--model", "--help"}


def test_routes(command):
    with serving(FIRST / "model") as server:
        for path in ("/v1/models", "/v1/models/tiny", "/health", "/metrics"):
            assert server.fetch(path)[0] == 200, path
        for path, body in {"/v1/completions": {"prompt": "a"}, "/v1/chat/completions": {"messages": HELLO}}.items():
            status, text = server.fetch(path, body | {"max_tokens": 2})
            assert status == 200 and json.loads(text).keys() >= {"id", "object", "created", "model", "choices", "usage"}
        tokens = json.loads(server.fetch("/tokenize", {"prompt": "ab", "add_special_tokens": False})[1])["tokens"]
        assert json.loads(server.fetch("/detokenize", {"tokens": tokens})[1]) == {"prompt": "ab"}
        client = command(str(SECOND / "programs/http_client.py"), server.address)
        assert client.returncode == 0 and client.stdout.strip()


@pytest.mark.parametrize(
    ("release", "model"),
    [(FIRST, "model"), pytest.param(FIRST, SMOL, marks=pytest.mark.xdist_group("smol")), (SECOND, "model")],
    ids=["first", "first, SmolLM2", "second"],
)
def test_a_seed_gives_the_released_tokens(stored, release, model):
    with LLM(model, dtype="float32") as llm:
        assert_released_tokens(llm, release, model)


@the_second_release
@pytest.mark.parametrize(
    ("program", "printed"),
    [
        ("readme_md.py", r"\S"),
        ("python_md.py", "'requests': 3,"),
        ("migration_md.py", "^40 "),
        ("async_streams.py model", "'The capital of France is' -> "),
        ("step_loop.py model", r"(?s)short \(length\).*long \(abort\)"),
        ("rl_loop.py model --steps=2", r"step 1: reward .* logprobs (\d\.\de-0[4-9]|0\.0e\+00)"),
        ("extract.py model", r"007 kettle \w+ [1-5]\n008 lamp \w+ [1-5]\n009 desk \w+ [1-5]\n"),
    ],
    ids=lambda value: value.split()[0] if ".py" in value else "",
)
def test_a_documented_program_runs(stored, command, monkeypatch, program, printed):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    shutil.copytree("model", SMOL)  # A folder with the name of the manual's model stands in for it.
    done = command(*f"programs/{program}".split())
    assert done.returncode == 0 and re.search(printed, done.stdout), done


def output_rows(path):
    """A job's rows in a fixed order, without the parts of OpenAI's replies that differ from run to run."""
    rows = [json.loads(line) for line in Path(path).read_bytes().splitlines()]
    for row in rows:
        if row.get("response"):
            body = row["response"]["body"]
            texts = [choice.get("text") or choice["message"]["content"] for choice in body["choices"]]
            row["response"] = texts, body["usage"]
    return sorted(rows, key=lambda row: (str(row["id"]), row.get("index", 0)))


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.gz", "out.parquet"])
def test_a_job_of_the_first_release_resumes(stored, command, name):
    """The release wrote JSON Lines whatever the output was called."""
    for suffix in ("", ".job"):
        os.rename(f"job/out.jsonl{suffix}", f"job/{name}{suffix}")
    done = command(
        "runtime.generate", "--model=model", "-i", "job/in.jsonl", "-o", f"job/{name}", "--resume", *JOB_FLAGS
    )
    assert done.returncode == 3 and "1 earlier errors kept" in done.stderr, done.stderr
    assert output_rows(f"job/{name}") == output_rows("job/whole.jsonl")


@the_second_release
@pytest.mark.parametrize("name", recorded(SECOND, "commands")["jobs"])
def test_a_job_of_the_second_release_resumes(stored, command, name):
    """Its command, with --resume, ends with the rows that the release wrote when nothing stopped it."""
    done = command("runtime.generate", *recorded(SECOND, "commands")["jobs"][name], "--resume")
    expected = output_rows(f"job/{name}.whole")
    status = 3 if any(row.get("error") for row in expected) else 0
    assert done.returncode == status and "earlier rows kept" in done.stderr, done.stderr
    assert output_rows(f"job/{name}") == expected


def test_a_half_finished_job_keeps_its_rules_for_settings(stored, command):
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


@each_release
def test_an_adapter_drafts(stored, release):
    with LLM("model", pipeline_parallel_size=2, adapter="adapter", drop_ratio=0) as llm:
        assert_released_tokens(llm, release)
        assert llm.stats()["accepted_tokens"] > 0 and engine_of(llm).scheduler.lookahead


@each_release
def test_a_training_run_goes_on(stored, command, release):
    state = recorded(release, "training/in-progress/state")
    flags = ["--model=model", *TRAINING_FLAGS] if release == FIRST else recorded(release, "commands")["training"]
    done = command("runtime.train", *flags, "-o", "training", f"--minutes={(state['seconds'] + 2) / 60}")
    assert done.returncode == 0 and "resuming after" in done.stderr, done.stderr
    assert f"trained on {state['tokens']:,} generated tokens" in done.stdout


@pytest.mark.parametrize(("release", "rate"), [(FIRST, 20444.1), (SECOND, 13493.5)], ids=["first", "second"])
def test_a_planning_profile_gives_its_ranking(stored, command, rate):
    """The rate is that of the release's own `decoding` column."""
    done = command("runtime.plan", "--model=model", *PLAN_FLAGS, "--profile=planning-profile.json", "--json")
    layouts = {each["name"]: each for each in json.loads(done.stdout)["layouts"]}
    assert next(iter(layouts)) == "plain decoding, 2 replicas" and "SP 2" in layouts
    assert layouts["plain decoding, 2 replicas"]["decoding_tokens_per_second"] == pytest.approx(rate, abs=0.05)


@each_release
def test_a_pool_profile_is_simulated(stored, command):
    done = command("bench.simulate", "--tiny", "--profile=pool-profile.json")
    assert done.returncode == 0 and "model drafting for model" in done.stdout, done.stderr


@the_second_release
@pytest.mark.parametrize("card", ["card", "card-with-curves"])
def test_a_card_is_planned_for(stored, command, card):
    done = command("runtime.plan", "--model=model", f"--device=emulated:{card}.json", "--devices=1")
    assert done.returncode == 0 and f"emulated {recorded(SECOND, card)['name']}" in done.stdout, done.stderr


def test_a_c_host_built_on_the_released_header(stored):
    """The second release's header declares what the first one's does."""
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


def test_the_cpp_example_compiles_with_todays_headers():
    run("c++", "-std=c++17", "-fsyntax-only", "-Icsrc/embed", SECOND / "programs/cpp/streams.cpp", cwd=ROOT)
