"""What `outrider train` refuses and reports. tests/test_pipeline.py tests what it learns."""

import json
import os

from runtime.engine.options import EngineOptions
from runtime.training.run import sole_run_in, stages_to_collect_on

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
