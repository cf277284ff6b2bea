"""Two torchrun nodes, on loopback."""

import json
import os
import re
import socket
import subprocess
import sys
import urllib.request
from contextlib import contextmanager, suppress

import psutil
import pytest

from runtime import LLM, SamplingParams
from tests.support import ROOT, all_gone, wait_until

ROWS = [{"id": index, "prompt": f"row {index}", "seed": index, "temperature": index % 2} for index in range(24)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def two_nodes(*command, processes=1):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--nproc-per-node={processes}"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes = [
        subprocess.Popen(
            [*torchrun, f"--node-rank={rank}", "-m", *command], cwd=ROOT, stderr=subprocess.PIPE, text=True
        )
        for rank in range(2)
    ]
    try:
        yield nodes
    finally:
        for node in nodes:
            node.terminate()
            node.communicate()


def job(tiny, folder, rows, *flags):
    (folder / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = "-i", folder / "in.jsonl", "-o", folder / "out.jsonl"
    return "runtime.generate", "--model", tiny, "--max-tokens=12", "--max-num-seqs=2", *files, *flags


@pytest.mark.parametrize(
    ("flags", "processes"),
    [(["--data-parallel-size=2"], 1), (["--data-parallel-size=2", "--tensor-parallel-size=2"], 2)],
    ids=["a process a replica", "a process a rank"],
)
def test_a_job_on_two_replicas(tiny, llm, tmp_path, flags, processes):
    with two_nodes(*job(tiny, tmp_path, ROWS, *flags, f"--trace={tmp_path}/trace"), processes=processes) as nodes:
        assert [node.wait(200) for node in nodes] == [0, 0], nodes[0].stderr.read()
    params = [SamplingParams(seed=row["seed"], temperature=row["temperature"], max_tokens=12) for row in ROWS]
    expected = [result.outputs[0].token_ids for result in llm.generate([row["prompt"] for row in ROWS], params)]
    rows = sorted(map(json.loads, (tmp_path / "out.jsonl").read_bytes().splitlines()), key=lambda row: row["id"])
    assert [row["token_ids"] for row in rows] == expected and "replica 1" in (tmp_path / "trace").read_text()


def test_the_manuals_command_for_one_machine_listens_only_on_loopback(tiny, llm, tmp_path):
    """torchrun serves no store there, so our first process does."""
    (tmp_path / "script.py").write_text(
        f"""import json, psutil
from runtime import LLM, SamplingParams
with LLM({str(tiny)!r}, tensor_parallel_size=2) as llm:
    tokens = llm.generate("a", SamplingParams(temperature=0, max_tokens=5))[0].outputs[0].token_ids
    torchrun = psutil.Process().parent()
    sockets = [each for one in (torchrun, *torchrun.children(recursive=True)) for each in one.net_connections()]
    print(json.dumps([tokens, sorted({{each.laddr.ip for each in sockets if each.status == "LISTEN"}})]))"""
    )
    manual = (ROOT / "docs/layouts.md").read_text().replace("\\\n", "")
    setting, *flags = re.search(r"^(\S+=\S+ torchrun .*?) -m ", manual, re.MULTILINE)[1].split()
    command = ["env", setting, sys.executable, "-m", "torch.distributed.run", *flags[1:], tmp_path / "script.py"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    (expected,) = llm.generate("a", SamplingParams(temperature=0, max_tokens=5))[0].outputs
    assert done.returncode == 0 and json.loads(done.stdout) == [expected.token_ids, ["127.0.0.1"]], done.stderr


def test_a_script_that_ends_with_a_step_in_flight_and_closes_nothing(tiny, llm, tmp_path, monkeypatch):
    (expected,) = llm.generate("a", SamplingParams(temperature=0, max_tokens=5))[0].outputs
    (tmp_path / "script.py").write_text(
        f"""from runtime import LLM, SamplingParams
llm = LLM({str(tiny)!r}, tensor_parallel_size=2)
llm.generate("a", SamplingParams(temperature=0, stop_token_ids=[{expected.token_ids[-1]}]))"""
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with two_nodes("script") as nodes:
        assert [node.wait(200) for node in nodes] == [0, 0], nodes[0].stderr.read()


def test_a_lost_machine_is_a_clear_error(tiny, tmp_path):
    out, rows = tmp_path / "out.jsonl", [{"prompt": "a"}] * 20000
    with two_nodes(*job(tiny, tmp_path, rows, "--data-parallel-size=2")) as nodes:
        wait_until(lambda: out.exists() and out.stat().st_size, 200)
        everyone = [each for node in nodes for each in psutil.Process(node.pid).children(recursive=True)]
        psutil.Process(nodes[1].pid).children()[0].kill()
        assert "error: replica 1 was lost" in nodes[0].stderr.read() and nodes[0].wait() == 1
        assert all_gone(everyone) and all(json.loads(line)["token_ids"] for line in out.read_bytes().splitlines())


def test_a_server_on_two_stages(tiny, tiny_draft, llm):
    port, flags = (
        free_port(),
        ["--pipeline-parallel-size=2", f"--draft-model={tiny_draft}", "--num-speculative-tokens=2"],
    )

    def complete(**body):
        call = urllib.request.Request(f"http://127.0.0.1:{port}/v1/completions", json.dumps(body).encode())
        with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(call) as reply:
            return json.load(reply)["choices"][0]["text"]

    with two_nodes("runtime.serve", "--model", tiny, f"--port={port}", *flags) as nodes:
        wait_until(lambda: complete(prompt="a", max_tokens=1) is not None or nodes[0].poll(), 200)
        for params in ({"temperature": 0, "max_tokens": 20}, {"seed": 4, "max_tokens": 20}):
            assert (
                complete(prompt="hello", **params) == llm.generate("hello", SamplingParams(**params))[0].outputs[0].text
            )
        psutil.Process(nodes[0].pid).children()[0].terminate()
        assert nodes[1].wait(100) == 0


def test_the_wrong_number_of_processes(tiny, monkeypatch):
    for name in ("TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
        monkeypatch.setenv(name, "3" if "SIZE" in name else "0")
    with pytest.raises(ValueError, match="torchrun started 3 processes, and this layout has 2 replicas with 4 ranks"):
        LLM(tiny, data_parallel_size=2, tensor_parallel_size=2)
