"""What `outrider train` refuses and reports. tests/test_pipeline.py tests what it learns."""

import itertools
import json
import os

import pytest

from runtime.engine.config.options import EngineOptions
from runtime.training.run import sole_run_in, stages_to_collect_on
from runtime.training.state import TrainingState

pytest_plugins = ["tests.commands"]


def test_a_second_run_is_kept_out_of_the_folder(tiny, tmp_path, command):
    with sole_run_in(tmp_path):
        done = command("runtime.train", str(tiny), "--stages=2", "-o", str(tmp_path))
    assert done.returncode == 2 and "another training run is writing" in done.stderr
    assert not list(tmp_path.iterdir())


def test_prompts_from_a_pipe_are_refused(tiny, tmp_path, command):
    """They would be used up by the check, and the run would train on none of them."""
    os.mkfifo(tmp_path / "pipe")
    done = command("runtime.train", str(tiny), "--stages=2", "-o", str(tmp_path), "-i", str(tmp_path / "pipe"))
    assert done.returncode == 2 and "not a pipe" in done.stderr


def test_prompts_that_cannot_run_are_counted(tiny, tmp_path, command):
    (tmp_path / "in.jsonl").write_text(json.dumps({"prompt": "long " * 200}))
    flags = ["--stages=2", "--minutes=0.01", "--max-model-len=400", "--max-tokens=4", "--max-num-seqs=4"]
    done = command("runtime.train", str(tiny), *flags, "-o", str(tmp_path), "-i", str(tmp_path / "in.jsonl"))
    assert "left out; the first because the prompt has 1001 tokens" in done.stderr, done.stderr


def test_every_listed_device_answers_prompts(tiny):
    assert stages_to_collect_on(EngineOptions(str(tiny), device="cpu,cpu,cpu"), stages=2) == 3
    assert stages_to_collect_on(EngineOptions(str(tiny), device="cpu"), stages=2) == 1


def test_a_run_resumes_only_on_the_prompts_that_it_began_with(tmp_path):
    prompts = ["one", {"prompt_token_ids": [2]}, "three"]
    state = TrainingState("fingerprint", stages=2)
    assert list(itertools.islice(state.untaken(iter(prompts)), 2)) == prompts[:2]
    state.write(tmp_path / "state.json")
    resumed = TrainingState.read(tmp_path / "state.json")
    for others in (["uno", *prompts[1:]], prompts[:1]):
        with pytest.raises(ValueError, match="began with 2 other prompt"):
            resumed.untaken(iter(others))
    assert list(resumed.untaken(iter([*prompts, "four"]))) == ["three", "four"]


def test_one_sequence_at_a_time_gives_enough_answers(tiny, tmp_path, command):
    flags = ["--stages=2", "--minutes=0.15", "--max-model-len=64", "--max-tokens=4", "--max-num-seqs=1"]
    done = command("runtime.train", str(tiny), *flags, "-o", str(tmp_path))
    assert done.returncode == 0 and (tmp_path / "adapter.json").exists(), done.stderr
