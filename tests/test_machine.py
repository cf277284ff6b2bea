"""Busy cores, quotas, forks, and processes that stop."""

import os
import re
import subprocess
import sys
import threading
from contextlib import suppress

import psutil
import pytest
import torch

from runtime import LLM, cgroups
from runtime.executor.memory import free_host_bytes
from tests.support import ROOT, all_gone, run_python, wait_until
from tests.test_http import serving

TWO_THREADS = os.environ | {"OMP_NUM_THREADS": "2", "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def in_cgroups(tmp_path, monkeypatch):
    """Makes this process a member of made-up cgroups, given the text of their files."""

    def write(membership, files):
        for name, text in (files | {"membership": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(cgroups, "MOUNTS", tmp_path)
        monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")

    return write


def cpu_v1(folder, quota):
    return {f"cpu/{folder}/cpu.cfs_quota_us": quota, f"cpu/{folder}/cpu.cfs_period_us": 50000}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("1:name=systemd:/", {}, float("inf")),
        ("0::/", {"cpu.max": "max 100000"}, float("inf")),
        ("0::/", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/jobs/7", {"jobs/cpu.max": "300000 100000", "jobs/7/cpu.max": "max 100000"}, 3),
        ("3:cpu,cpuacct:/docker/a\n2:cpuset:/", cpu_v1(".", 50000), 1),
        ("3:cpu,cpuacct:/docker/a/job\n0::/", cpu_v1(".", -1) | cpu_v1("job", 100000), 2),
    ],
)
def test_a_cgroups_quota(in_cgroups, membership, files, cores):
    in_cgroups(membership, files)
    assert cgroups.cpu_quota() == cores


def memory_v2(folder, limit, used, stat="anon 1", high="max"):
    files = {"max": limit, "high": high, "current": used, "stat": stat}
    return {f"{folder}/memory.{name}": text for name, text in files.items()}


def memory_v1(folder, limit, used, stat="total_rss 1"):
    files = {"limit_in_bytes": limit, "usage_in_bytes": used, "stat": stat}
    return {f"memory/{folder}/memory.{name}": text for name, text in files.items()}


NO_LIMIT_V1 = 9223372036854771712
MEMORY_LIMITS = {
    "a container's page cache": ("0::/", memory_v2(".", 1000, 950, "inactive_file 200\nactive_file 500"), 750),
    "shared memory is in use": ("0::/", memory_v2(".", 1000, 900, "file 800\nshmem 700\nactive_file 100"), 200),
    "on the job above a task": ("0::/job/task", memory_v2("job", 800, 300) | memory_v2("job/task", "max", 10), 500),
    "a sibling fills the parent": ("0::/job/task", memory_v2("job", 800, 750) | memory_v2("job/task", 400, 10), 50),
    "a leaf with no controller": ("0::/job/task", memory_v2("job", 800, 300) | {"job/task/cgroup.procs": 1}, 500),
    "systemd's MemoryHigh": ("0::/unit", memory_v2("unit", 900, 100, high=600), 500),
    "over the limit": ("0::/unit", memory_v2("unit", "max", 700, high=600), 0),
    "version 1, in a job": (
        "4:memory:/slurm/job\n0::/",
        memory_v1(".", NO_LIMIT_V1, 5000)
        | memory_v1("slurm/job", 900, 800, "total_active_file 300\ntotal_inactive_file 100"),
        500,
    ),
    "version 1, in a container": ("4:memory:/docker/a", memory_v1(".", 900, 300), 600),
    "version 1, above a container": (
        "4:memory:/pod/a",
        memory_v1(".", NO_LIMIT_V1, 300, "hierarchical_memory_limit 700"),
        400,
    ),
}


@pytest.mark.parametrize(("membership", "files", "free"), MEMORY_LIMITS.values(), ids=MEMORY_LIMITS)
def test_a_cgroups_limit_bounds_free_memory(in_cgroups, membership, files, free):
    in_cgroups(membership, files)
    assert free_host_bytes() == free


def test_no_name_is_used_that_some_builds_of_python_lack():
    """Python has each of these only if the C library and headers that it was built on did, and conda's are old."""
    optional = re.compile(
        r"\bos\.(memfd_create|MFD_|pidfd_open|copy_file_range|getrandom|O_TMPFILE|preadv|pwritev|setns|timerfd)"
        r"|\bmmap\.MADV_(HUGEPAGE|NOHUGEPAGE|DONTDUMP|FREE)|\bfcntl\.F_(ADD_SEALS|SEAL_|OFD_|SETPIPE_SZ)"
        r"|\bsocket\.(TCP_USER_TIMEOUT|TCP_NOTSENT_LOWAT|SO_REUSEPORT)|\bsignal\.pidfd_send_signal"
    )
    for path in (ROOT / "runtime").rglob("*.py"):
        code = re.sub(r"`.*?`", "", path.read_text())  # A comment may quote one.
        assert not optional.search(code), path


def test_threads_follow_the_free_cores_and_the_quota(tmp_path, monkeypatch):
    """On a simulated machine of eight cores."""
    from types import SimpleNamespace

    from runtime.kernels import cores

    clock = SimpleNamespace(now=0.0, own=0.0, all=0.0)
    monkeypatch.setattr(cores, "time", SimpleNamespace(monotonic=lambda: clock.now, process_time=lambda: clock.own))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.setattr(psutil, "cpu_times", lambda **_: [SimpleNamespace(user=clock.all / 8, system=0)] * 16)
    monkeypatch.setattr(cgroups, "cpu_quota", lambda: 6.5)
    monkeypatch.setattr(cores, "LOAD_AVERAGE", tmp_path / "loadavg")
    free, chosen = cores.FreeCores(), []
    for own, others in ((6, 0), (4, 4), (0.5, 7.5), (1, 0.2)):
        clock.now, clock.own, clock.all = clock.now + 1, clock.own + own, clock.all + own + others
        chosen.append(free.threads(wanted=8))
    assert chosen == [6, 4, 1, 6] and free.threads(wanted=2) == 2
    with cores.FreeCores().taken():  # another engine of this process
        assert free.threads(wanted=8) == 3
    for still_running, threads in ((0, 6), (5, 3)):  # after a minute in which others had every core
        cores.LOAD_AVERAGE.write_text(f"8.0 8.0 8.0 {1 + still_running}/200 4242")
        clock.now, clock.all = clock.now + 60, clock.all + 8 * 60
        assert free.threads(wanted=8) == threads


def test_an_engine_gives_up_threads_to_a_busy_neighbour(tiny):
    script = f"""
import os, subprocess, sys, time, torch
from runtime import LLM, SamplingParams
from runtime.model.decoder import Stage
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
llm, seen = LLM({str(tiny)!r}), []
Stage.logits = lambda stage, x, head=Stage.logits: seen.append(torch.get_num_threads()) or head(stage, x)
spin = "import time\\nend = time.time() + 20\\nwhile time.time() < end: pass"
neighbours = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(2)]
deadline = time.time() + 15
while 1 not in seen and time.time() < deadline:
    llm.generate("a", SamplingParams(max_tokens=4))
for each in neighbours:
    each.kill()
print(min(seen), torch.get_num_threads())
"""
    done = run_python("-c", script, env=TWO_THREADS)
    assert done.stdout.split() == ["1", "2"], done.stderr


def test_a_forked_child_works_or_is_told(tiny):
    script = f"""
import asyncio, os, signal, sys, torch
from runtime import LLM, AsyncLLM, EngineError, SamplingParams
def tokens(llm):
    return llm.generate("hello " * 50, SamplingParams(seed=1, max_tokens=5))[0].outputs[0].token_ids
model = {str(tiny)!r}
plain, swapping, threaded = LLM(model), LLM(model, host_kv_gb=0.01), AsyncLLM(model)
piped = LLM(model, pipeline_parallel_size=2)
expected = tokens(plain)
torch.ones(10**6).sum()
if not os.fork():
    signal.alarm(60)
    assert tokens(plain) == tokens(LLM(model)) == expected
    for use in (lambda: tokens(swapping), lambda: tokens(piped), lambda: asyncio.run(threaded.generate("a"))):
        try:
            use()
        except EngineError as error:
            print("fork" in str(error), flush=True)
    swapping.close(), piped.close()
    sys.exit()
assert os.wait()[1] == 0 and tokens(swapping) == tokens(piped) == expected
"""
    done = run_python("-c", script, env=TWO_THREADS)
    assert (done.returncode, done.stdout.split()) == (0, ["True"] * 3), done.stderr


def test_a_forked_c_host_is_told():
    script = """
import ctypes, os
library = ctypes.CDLL("runtime/embed/liboutrider.so")
library.outrider_last_error.restype = ctypes.c_char_p
def create():
    return library.outrider_create(b"{}", ctypes.byref(ctypes.c_void_p())), b"fork" in library.outrider_last_error()
print(*create(), flush=True)
os.wait() if os.fork() else print(*create())
"""
    assert run_python("-c", script).stdout.splitlines() == ["1 False", "4 True"]


@pytest.mark.timeout(120)
def test_a_server_with_a_stopped_rank_still_ends(tiny, monkeypatch):
    monkeypatch.setenv("OUTRIDER_WORKER_TIMEOUT_S", "1000")
    with serving(tiny, "--pipeline-parallel-size=2") as server:
        ranks = psutil.Process(server.process.pid).children()
        ranks[0].suspend()

        def call():
            with suppress(OSError):
                server.fetch("/v1/completions", {"prompt": "a"})

        threading.Thread(target=call, daemon=True).start()
        wait_until(lambda: server.metric("sequences_in_flight") == 1)
        server.process.terminate()
        assert "draining" in server.process.stderr.readline()
        server.process.terminate()
        assert server.process.wait(20) == 143
        wait_until(lambda: all_gone(ranks), 10)


def test_a_driver_that_is_too_old(tiny, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="update the driver"):
        LLM(tiny)


@pytest.mark.parametrize(
    ("release", "reason"), [("11.4", "11.8 or newer is needed"), ("12.0", "failed"), ("", "not report")]
)
def test_an_unusable_nvcc_leaves_the_rest_to_build(tmp_path, release, reason):
    for name in ("bin/nvcc", "include/cuda_runtime_api.h"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(
            f'#!/bin/sh\necho "Cuda compilation tools, release {release}"\n[ $1 = --version ]\n'
        )
        (tmp_path / name).chmod(0o755)
    script = f"""
import runpy, setuptools
setuptools.setup = lambda **_: None
setup = runpy.run_path("setup.py")
build = setup["Build"](setuptools.Distribution())
build.build_temp = {str(tmp_path)!r}
extension = setup["extension"]("_dma", "csrc/dma")
build.add_cuda(extension)
print(extension.define_macros, extension.libraries)
"""
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=ROOT,
        env=os.environ | {"CUDA_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert reason in done.stdout and "cudart" not in done.stdout and "building without CUDA" in done.stderr, done.stderr
