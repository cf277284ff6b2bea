"""Records a release: `python record.py FOLDER`, with a built checkout of that release as `PYTHONPATH`.

Every release's files are made for the first release's tiny model, which is not stored again.
"""

import json
import re
import shutil
import subprocess
import sys
from contextlib import chdir
from dataclasses import asdict
from pathlib import Path

import pyarrow
import pyarrow.parquet

from runtime import LLM
from tests.releases import surface
from tests.support import RECORD, ROOT, constrained_workload, mixed_workload, wait_until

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
    {"id": "aliases", "prompt": "three", "max_new_tokens": 4, "logit_bias": {"65": 3}},
    {"id": "schema", "messages": HELLO, "guided_json": RECORD, "max_tokens": 80},
    {"id": "sharegpt", "conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes?"}]},
]
PROMPTS = [{"id": f"p{number}", "prompt": f"Count to {number}", "n": 1 + number % 2} for number in range(5)]
PERSONAS = [{"id": name, "system": f"You are {name}.", "prompt": "Hello"} for name in ("Ann", "Bo", "Cy", "Di", "Ed")]
CITIES = 'id,city,temperature,max_tokens\n01,Oslo,0,3\n02,"Bath, UK",,\n03,Graz,1.5,5\n04,Pune,0,\n05,Kobe,2,4\n'
# Parquet gives every message the `name` that only one has, as a null.
CHATS = [{"id": number, "messages": [{"role": "user", "content": f"Say {number}"}]} for number in range(4)]
CHATS.append({"id": 4, "messages": [{"role": "user", "content": "Hello", "name": "Ann"}]})
JOBS = {  # by output: the input, and the flags beyond JOB_FLAGS
    "out.jsonl": ["in.jsonl"],
    "out.parquet": ["prompts.jsonl"],
    "out.csv": ["prompts.jsonl"],
    "out.jsonl.gz": ["prompts.jsonl", "--ordered"],
    "personas-out.jsonl": ["personas.jsonl", "--chat"],
    "cities-out.jsonl": ["cities.csv", "--chat", "--prompt-template=Describe {city}."],
    "chats-out.jsonl": ["chats.parquet"],
}


def python(*arguments, **options):
    return subprocess.Popen([sys.executable, "-m", *arguments], env={"PYTHONPATH": str(ROOT)}, text=True, **options)


def write_json(path, value):
    Path(path).write_text(json.dumps(value) + "\n")


def record_tokens():
    """Returns the names of the statistics."""
    (plain_prompts, plain), (constrained_prompts, constrained) = mixed_workload(), constrained_workload()
    prompts, params = plain_prompts + constrained_prompts[:8], plain + constrained[:8]
    with LLM("model", dtype="float32") as llm:
        tokens = [[each.token_ids for each in result.outputs] for result in llm.generate(prompts, params)]
        write_json("tokens.json", {"model": list(zip(prompts, map(asdict, params), tokens, strict=True))})
        return sorted(llm.stats())


def record_jobs():
    """Each job whole, and as a kill leaves it: rows started and not written, samples missing, and a torn line."""
    Path("job").mkdir()
    for name, rows in {"in": ROWS, "prompts": PROMPTS, "personas": PERSONAS}.items():
        Path(f"job/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("job/cities.csv").write_text(CITIES)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(CHATS), "job/chats.parquet")
    commands = {}
    for name, (source, *flags) in JOBS.items():
        output = Path("job", name)
        commands[name] = ["--model=model", "-i", f"job/{source}", "-o", str(output), "--max-tokens=8"]
        commands[name] += [*JOB_FLAGS, *flags]
        python("runtime.generate", *commands[name]).wait()
        lines = Path(shutil.copy(output, f"{output}.whole")).read_bytes().splitlines(keepends=True)
        kept = 5 if len(lines) > 7 else 2
        output.write_bytes(b"".join(lines[:kept]) + lines[kept][:20])
    return commands


def record_training():
    """A run that is killed while it collects, and again while it distils; and the adapter that it ends as."""
    flags = ["--model=model", *TRAINING_FLAGS, "--max-tokens=12", '--chat-template-kwargs={"mood": "!"}']
    state = Path("training/in-progress/state.json")
    with python("runtime.train", *flags, "-o", "training", "--minutes=10") as run:
        wait_until(state.exists, seconds=600)
        run.kill()
    with python("runtime.train", *flags, "-o", "training", "--minutes=0.05") as run:
        wait_until(lambda: json.loads(state.read_text())["distilling_from"], seconds=600)
        run.kill()
    shutil.copytree("training", "adapter")
    python("runtime.train", *flags, "-o", "adapter", "--minutes=1.5").wait()
    return flags


def record_profiles():
    with open("plan.txt", "w") as plan:
        python("runtime.plan", "--model=model", *PLAN_FLAGS, "--save-profile=planning-profile.json", stdout=plan).wait()
    python("bench.pool", "--tiny", "--policies=pooled", "--save-profile=pool-profile.json").wait()


def record_cards():
    """One that was measured, and a bundled one with curves, as a user would copy it to edit."""
    python("bench.card", "--tiny", "--out=card.json").wait()
    shutil.copy(ROOT / "runtime/executor/emulated/cards/rtx4090.json", "card-with-curves.json")


def record_programs():
    """The examples, and each block of Python in the manual that is a whole program. Pool policies are experimental."""
    shutil.copytree(ROOT / "examples", "programs", ignore=shutil.ignore_patterns("__pycache__", "pool_policy.py"))
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
            if "from runtime" in block and "with " in block:
                Path("programs", f"{page.stem.lower()}_md.py").write_text(block)
    Path("include").mkdir()
    for header in ("outrider.h", "outrider.hpp"):
        shutil.copy(ROOT / "csrc/embed" / header, "include")


def main():
    folder = Path(sys.argv[1]).absolute()
    shutil.copytree(ROOT / "tests/releases/1/model", folder / "model")
    with chdir(folder):
        statistics = record_tokens()
        write_json("commands.json", {"jobs": record_jobs(), "training": record_training()})
        record_profiles()
        record_cards()
        record_programs()
        flags = {command: surface.flags(command) for command in surface.COMMANDS}
        public = {"classes": surface.classes(), "options": surface.options(), "flags": flags, "statistics": statistics}
        write_json("surface.json", public)
        shutil.rmtree("model")


if __name__ == "__main__":
    main()
