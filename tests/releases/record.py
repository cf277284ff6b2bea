"""Records a release: `python -m tests.releases.record FOLDER`, run in a built checkout of it."""

import json
import shutil
import subprocess
import sys
from contextlib import chdir
from dataclasses import asdict
from pathlib import Path

from runtime import LLM, SamplingParams
from tests.releases import surface
from tests.support import ROOT, SMOL, mixed_workload, wait_until, write_checkpoint

JOB_FLAGS = ["--seed=7", "--temperature=0.9", "--ignore-eos", "--max-num-seqs=1"]
TRAINING_FLAGS = ["--stages=2", "--max-model-len=40", "--max-num-seqs=4"]
PLAN_FLAGS = ["--devices=2", "--draft-model=model", "--adapter=adapter"]
HELLO = [{"role": "user", "content": "Hello"}]
ROWS = [
    {"id": "a", "prompt": "one", "n": 2, "max_tokens": 5, "source": {"page": 3}},
    {"prompt": ""},
    {"custom_id": "b", "method": "POST", "url": "/v1/completions", "body": {"prompt": "two", "max_tokens": 4}},
    {"id": 7, "messages": HELLO, "n": 3, "max_tokens": 6},
    {"prompt_token_ids": [1, 2, 3]},
    {"custom_id": "c", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": HELLO}},
]


def python(*arguments):
    return subprocess.Popen([sys.executable, "-m", *arguments], env={"PYTHONPATH": str(ROOT)}, text=True)


def write_json(path, value):
    Path(path).write_text(json.dumps(value) + "\n")


def record_tokens():
    settings = [{"temperature": 0}, {"seed": 1}, {"seed": 2, "temperature": 0.7, "top_k": 20, "top_p": 0.9}]
    real = ["Once upon a time"] * len(settings), [SamplingParams(max_tokens=16, **each) for each in settings]
    requests = {}
    for model, (prompts, params) in {"model": mixed_workload(), SMOL: real}.items():
        with LLM(model, dtype="float32") as llm:
            tokens = [[each.token_ids for each in result.outputs] for result in llm.generate(prompts, params)]
            requests[model] = list(zip(prompts, map(asdict, params), tokens, strict=True))
            statistics = sorted(llm.stats())
    write_json("tokens.json", requests)
    return statistics


def record_job():
    """The whole job, and what a kill leaves of it: a row with samples missing, and a torn line."""
    Path("job").mkdir()
    Path("job/in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    python("runtime.generate", "--model=model", "-i", "job/in.jsonl", "-o", "job/out.jsonl", *JOB_FLAGS).wait()
    lines = Path(shutil.copy("job/out.jsonl", "job/whole.jsonl")).read_text().splitlines(keepends=True)
    Path("job/out.jsonl").write_text("".join(lines[:5]) + lines[5][:20])


def record_training():
    """A run that is killed while it collects, and again while it distils; and the adapter that it ends as."""
    command = ["runtime.train", "--model=model", *TRAINING_FLAGS]
    for minutes, sign in ((10, "state.json"), (0.05, "adapter.safetensors")):
        with python(*command, "-o", "training", f"--minutes={minutes}") as run:
            wait_until(Path("training/in-progress", sign).exists)
            wait_until(
                lambda minutes=minutes: minutes > 1 or "layer" in Path("training/in-progress/state.json").read_text()
            )
            run.kill()
    shutil.copytree("training", "adapter")
    python(*command, "-o", "adapter", "--minutes=0.4").wait()


def record_pool_profile():
    with LLM("model", draft_model="model", draft_workers=1, target_workers=1) as llm:
        llm._frontend.engine.profile.write(Path("pool-profile.json"))


def main():
    folder = Path(sys.argv[1]).absolute()
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "max_position_embeddings": 320}
    write_checkpoint(folder / "model", **shape)
    with chdir(folder):
        statistics = record_tokens()
        record_job()
        record_training()
        python("runtime.plan", "--model=model", *PLAN_FLAGS, "--save-profile=planning-profile.json").wait()
        record_pool_profile()
        flags = {command: surface.flags(command) for command in surface.COMMANDS}
        public = {"classes": surface.classes(), "options": surface.options(), "flags": flags, "statistics": statistics}
        write_json("surface.json", public)
    (folder / "include").mkdir()
    for header in ("outrider.h", "outrider.hpp"):
        shutil.copy(ROOT / "csrc/embed" / header, folder / "include")
    shutil.copy(ROOT / "tests/native/embed_host.c", folder)


if __name__ == "__main__":
    main()
