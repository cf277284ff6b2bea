"""The C interface: its contracts through ctypes, then real hosts against the checkout and an installed wheel."""

import ctypes
import json
import os
import select
import shutil
import subprocess
import sys
import sysconfig
import threading
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from bench import c_interface
from runtime import SamplingParams
from runtime.api.frontend import Frontend
from tests.support import ROOT, wait_until

pytestmark = pytest.mark.xdist_group("installed")

OK, INVALID, QUEUE_FULL, ENGINE_FAILED, UNAVAILABLE = range(5)
ENDLESS = {"prompt": "a", "max_tokens": 500, "ignore_eos": True}
CLEAN = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "OUTRIDER_PYTHON")}
QUICK_BUILD = dict.fromkeys(("CC", "CXX"), str(ROOT / "tests/native/unoptimised-g++")) | {"OUTRIDER_CUDA": "0"}


class Host:
    """Each method returns the call's status."""

    def __init__(self):
        self.library, self.engine = c_interface.load(), ctypes.c_void_p()

    @property
    def error(self):
        return self.library.outrider_last_error().decode()

    def create(self, options):
        return self.library.outrider_create(as_json(options), ctypes.byref(self.engine))

    def submit(self, number, row, tokens=None, size=None):
        prompt = (ctypes.c_int32 * len(tokens))(*tokens) if tokens else None
        size = size or ctypes.sizeof(c_interface.Request)
        request = c_interface.Request(size, number, as_json(row), prompt, len(tokens or ()))
        return self.library.outrider_submit(self.engine, ctypes.byref(request))

    def take(self, number, into, timeout_ms=-1):
        events, count = (c_interface.Event * 3)(c_interface.Event(ctypes.sizeof(c_interface.Event))), ctypes.c_size_t()
        status = self.library.outrider_next_events(self.engine, number, timeout_ms, events, 3, count)
        for event in events[: count.value]:
            copied = {name: getattr(event, name) for name in ("sample", "last", "status", "finish_reason", "error")}
            text, tokens = event.text[: event.text_size].decode(), event.token_ids[: event.token_count]
            into.append(SimpleNamespace(**copied, text=text, tokens=tokens, row=json.loads(event.json)))
        return status

    def events_of(self, number):
        events = []
        while not (events and events[-1].last):
            assert self.take(number, events) == OK, self.error
        return events


def as_json(value):
    return value if isinstance(value, bytes) else json.dumps(value).encode()


@pytest.fixture
def host(tiny):
    host = Host()
    assert host.create({"model": str(tiny), "max_requests": 2}) == OK, host.error
    yield host
    host.library.outrider_destroy(host.engine)


def test_events_add_up_to_what_python_gets(host, llm):
    sampling = {"n": 3, "seed": 5, "max_tokens": 40, "stop": ["e", "7", "A"], "logprobs": 1}
    assert host.submit(2**64 - 1, {"prompt": "Hello", "tag": "mine", **sampling}) == OK
    events = host.events_of(2**64 - 1)
    assert all(event.row["metadata"] == {"tag": "mine"} for event in events)
    for output in llm.generate("Hello", SamplingParams(**sampling))[0].outputs:
        own = [event for event in events if event.sample == output.index]
        assert [token for event in own for token in event.tokens] == output.token_ids
        assert [entry["token_id"] for event in own for entry in event.row["logprobs"]] == output.token_ids
        assert "".join(event.text for event in own) == output.text
        assert [event.finish_reason.decode() for event in own] == [""] * (len(own) - 1) + [output.finish_reason]
    assert host.take(2**64 - 1, []) == INVALID
    late = []
    assert host.take(0, late, timeout_ms=1) == OK and not late
    stats = ctypes.c_char_p()
    assert host.library.outrider_stats(host.engine, ctypes.byref(stats)) == OK
    assert json.loads(stats.value)["requests"] == 1


def test_cache_salt_parts_the_cache(host):
    cached, stats = [], ctypes.c_char_p()
    for number, salt in enumerate(("ann", "bob", "ann"), 1):
        assert host.submit(number, {"max_tokens": 1, "cache_salt": salt}, list(range(20))) == OK
        host.events_of(number)
        assert host.library.outrider_stats(host.engine, ctypes.byref(stats)) == OK
        cached.append(json.loads(stats.value)["cached_prompt_tokens"])
    assert cached == [0, 0, 16]


def test_a_constraint_and_a_call(host):
    assert host.submit(1, {"prompt": "a", "structured_outputs": {"choice": ["yes", "no"]}}) == OK
    assert "".join(event.text for event in host.events_of(1)) in ("yes", "no")
    tools = [{"type": "function", "function": {"name": "ping"}}]
    named = {"messages": [{"role": "user", "content": "?"}], "tools": tools, "tool_choice": tools[0]}
    assert host.submit(2, named) == OK
    calls = [call["function"] for event in host.events_of(2) for call in event.row.get("tool_calls", ())]
    assert calls == [{"name": "ping", "arguments": "{}"}]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (b"{", "not valid JSON"),
        ([], "JSON object"),
        ({}, "model"),
        ({"model": "/no/such/model"}, "/no/such/model"),
        ({"model": "any", "dtyp": "auto"}, "did you mean dtype"),
        ({"model": "any", "max_requests": 0}, "max_requests"),
    ],
)
def test_bad_options_are_a_code_and_a_message(options, cause):
    host = Host()
    assert host.create(options) == INVALID and cause in host.error and not host.engine


def test_bad_requests_are_a_code_and_a_message(host):
    for arguments, cause in [
        ((1, b"{"), "not valid JSON"),
        ((1, b'{"prompt": "\xff"}'), "UTF-8"),
        ((1, {}), "exactly one of"),
        ((1, {"prompt": "a"}, [1]), "exactly one of"),
        ((1, {}, [-1]), "token id"),
        ((1, {"prompt": "a", "top_p": 2}), "top_p"),
        ((1, {"prompt": "a", "tools": [1]}), "tools"),
        ((1, {"prompt": "a", "guided_json": {"type": "thing"}}), "cannot be enforced"),
        ((1, {"prompt": "a", "priority": 0.5}), "priority must be an integer"),
        ((1, {"prompt": "a", "deadline": -1}), "deadline"),
        ((1, {"prompt": "a", "deadline_ms": 5}), "'deadline_ms' is not supported"),
        ((1, {"prompt": "a", "timeout_ms": 0}), "'timeout_ms' is not supported"),
        ((1, {"prompt": "a", "lora_request": {"lora_name": "sql"}}), "'lora_request' is not supported"),
        ((1, {"prompt": "a", "regex": "b+"}), "'regex' is not supported"),
        ((1, {"prompt": "a", "topP": 0.5}), "did you mean top_p"),
        ((1, {"prompt": "a", "responseFormat": {"type": "json_object"}}), "did you mean response_format"),
        ((1, {"prompt": "a", "cache_slat": "ann"}), "did you mean cache_salt"),
        ((0, {"prompt": "a"}), "cannot be 0"),
        ((1, {"prompt": "a"}, None, 8), "struct_size"),
    ]:
        assert host.submit(*arguments) == INVALID and cause in host.error
    assert host.library.outrider_submit(host.engine, None) == INVALID
    assert host.library.outrider_cancel(None, 1) == INVALID
    harmless = {"priority": 0, "lora_request": None, "suffix": "", "speed": 3, "n_tokens": 7, "mine": {"timeout": 5}}
    harmless |= {"prompt_id": 7, "echo": False}
    assert host.submit(1, {"max_tokens": 1} | harmless, [1, 2]) == OK
    assert host.submit(1, {"max_tokens": 1}, [1, 2]) == INVALID and "in use" in host.error
    assert len(host.events_of(1)) == 1


def test_priorities_deadlines_and_live_figures(host):
    def figure(name):
        text = ctypes.c_char_p()
        assert host.library.outrider_metrics(host.engine, ctypes.byref(text)) == OK
        return next(metric for metric in json.loads(text.value) if metric["name"] == f"outrider_{name}")

    assert host.submit(1, ENDLESS | {"priority": 1, "n": 300}) == OK
    wait_until(lambda: figure("num_requests_running")["value"] and figure("num_requests_waiting")["value"])
    assert host.submit(2, {"prompt": "a", "max_tokens": 1, "priority": -3}) == OK
    assert host.events_of(2)[-1].finish_reason == b"length"
    assert host.submit(3, ENDLESS | {"priority": 2, "deadline": 0.01}) == OK
    assert host.events_of(3)[-1].row["stop_reason"] == "deadline"
    assert figure("time_to_first_token_seconds")["buckets"]["+Inf"] == 2


def test_a_full_queue_has_room_after_a_cancel(host):
    assert [host.submit(number, ENDLESS) for number in (1, 2, 3)] == [OK, OK, QUEUE_FULL]
    assert host.library.outrider_cancel(host.engine, 1) == OK
    assert host.events_of(1)[-1].finish_reason == b"abort"
    assert host.submit(3, ENDLESS) == OK


def test_every_request_gets_the_engines_failure(host, monkeypatch):
    fail, fd = threading.Event(), ctypes.c_int()

    def broken_step():
        fail.wait()
        raise RuntimeError("the device is gone")

    engine_of = Frontend.engine.fget
    monkeypatch.setattr(Frontend, "engine", property(lambda self: mock.Mock(wraps=engine_of(self), step=broken_step)))
    assert host.submit(1, ENDLESS) == host.submit(2, ENDLESS) == OK
    fail.set()
    for (event,) in map(host.events_of, (1, 2)):
        assert event.status == ENGINE_FAILED and b"the device is gone" in event.error
    assert host.library.outrider_event_fd(host.engine, ctypes.byref(fd)) == OK
    assert select.select([fd.value], [], [], 0)[0]
    assert host.take(0, []) == host.submit(3, ENDLESS) == ENGINE_FAILED and "the device is gone" in host.error


def test_destroy_wakes_a_waiting_thread(host, monkeypatch):
    wait_for, waiting = threading.Condition.wait_for, threading.Event()
    monkeypatch.setattr(threading.Condition, "wait_for", lambda *given: waiting.set() or wait_for(*given))
    with ThreadPoolExecutor(1) as threads:
        waiter = threads.submit(host.take, 0, [])
        waiting.wait()
        assert host.library.outrider_destroy(host.engine) == OK
        assert waiter.result() == ENGINE_FAILED
    assert host.submit(1, ENDLESS) == INVALID and "destroyed" in host.error


def run(*command, cwd, check=True, **environment):
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=CLEAN | environment, capture_output=True, text=True)
    assert not (check and done.returncode), done.stdout[-3000:] + done.stderr[-3000:]
    return done


def install(source, folder):
    """Into a new environment, which borrows this one's dependencies but not its Outrider. Returns its Python."""
    venv.create(folder / "env", symlinks=True)
    (packages,) = folder.glob("env/lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python, offline = folder / "env/bin/python", ("--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir")
    run(python, "-m", "pip", "install", "--ignore-installed", *offline, source, cwd=folder, **QUICK_BUILD)
    return python


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """The Python of an environment outside the checkout, with a wheel that was built from the sdist."""
    folder = tmp_path_factory.mktemp("installed")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT, cwd=folder, **QUICK_BUILD)
    (wheel,) = folder.glob("*.whl")
    return install(wheel, folder)


@pytest.fixture(scope="session")
def streams(installed, tmp_path_factory):
    """The C++ example."""
    folder = shutil.copytree(ROOT / "examples/cpp", tmp_path_factory.mktemp("example") / "cpp")
    package = run(installed, "-m", "runtime.embed", cwd=folder).stdout.strip()
    assert Path(package).is_relative_to(installed.parents[1].resolve())
    run("cmake", "-B", "build", f"-Doutrider_DIR={package}", "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror", cwd=folder)
    run("cmake", "--build", "build", cwd=folder)
    return folder / "build/streams"


@pytest.fixture
def modes(tiny, tiny_draft):
    pool = {"draft_model": str(tiny_draft), "draft_workers": 1, "target_workers": 1}
    modes = {"plain": {}, "pool": pool, "pipeline": {"pipeline_parallel_size": 2}}
    return {name: json.dumps({"model": str(tiny), **options}) for name, options in modes.items()}


def printed_tokens(done):
    return [list(map(int, line.split())) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("mode", ["plain", "pool"])
def test_the_cpp_example_gets_pythons_tokens(streams, modes, mode, llm, tmp_path):
    prompts, sampling = ["Once", "upon", "a time", "there was"], {"seed": 2, "max_tokens": 24}
    done = run(streams, modes[mode], *(json.dumps({"prompt": prompt, **sampling}) for prompt in prompts), cwd=tmp_path)
    expected = [result.outputs[0].token_ids for result in llm.generate(prompts, SamplingParams(**sampling))]
    assert (printed_tokens(done), done.stderr) == (expected, "")


def test_the_cpp_example_of_priorities(streams, tiny, tmp_path):
    done = run(streams.with_name("priorities"), json.dumps({"model": str(tiny), "max_num_seqs": 4}), cwd=tmp_path)
    *_, busy, cancelled, idle = done.stdout.splitlines()
    running, waiting = (int(part.split()[0]) for part in busy.split(","))
    assert running <= 4 < waiting and int(cancelled.split()[0]) > 4 and idle == "0 running, 0 waiting"


def test_the_cpp_example_reports_a_bad_model(streams, tmp_path):
    done = run(streams, '{"model": "/no/such/model"}', "{}", cwd=tmp_path, check=False)
    assert done.returncode == 1 and done.stderr.startswith(f"error {INVALID}: ") and "/no/such/model" in done.stderr


def test_a_python_with_no_shared_library_is_named(streams, tmp_path):
    python = tmp_path / "it's static"
    python.write_text(f"#!/bin/sh\necho {tmp_path}/libpython.so\n")
    python.chmod(0o755)
    done = run(streams, "{}", "{}", cwd=tmp_path, check=False, OUTRIDER_PYTHON=str(python))
    assert done.returncode == 1 and done.stderr.startswith(f"error {UNAVAILABLE}: {python} has no shared libpython")


def check_c_host(package, flags, options, llm, folder, **environment):
    linking = f"-I{package}/include", f"-L{package}", f"-Wl,-rpath,{package}", "-loutrider"
    run("cc", "-Wall", "-Werror", ROOT / "tests/native/embed_host.c", "-o", "host", *linking, *flags, cwd=folder)
    expected = llm.generate({"prompt_token_ids": [1, 2, 3]}, SamplingParams(seed=1, max_tokens=12))[0].outputs[0]
    assert printed_tokens(run(folder / "host", *options, cwd=folder, **environment)) == [expected.token_ids] * 2


def test_a_c_host_of_the_checkout_creates_and_destroys_twice(modes, llm, tmp_path):
    package = run(sys.executable, "-m", "runtime.embed", cwd=ROOT).stdout.strip()
    activated = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    check_c_host(package, [], [modes["plain"], modes["pipeline"]], llm, tmp_path, PATH=activated)


def test_a_host_with_its_own_python_starts_workers(installed, modes, llm, tmp_path):
    package = run(installed, "-m", "runtime.embed", cwd=tmp_path).stdout.strip()
    flags = "-DOWN_PYTHON -I{INCLUDEPY} -L{LIBDIR} -Wl,-rpath,{LIBDIR} -lpython{LDVERSION}"
    flags = flags.format_map(sysconfig.get_config_vars()).split()
    check_c_host(package, flags, [modes["plain"], modes["pool"]], llm, tmp_path)


def check_job(python, tiny, llm, folder):
    (folder / "in.jsonl").write_text('{"prompt": "Hello", "temperature": 0, "max_tokens": 8}\n')
    done = run(python, "-m", "runtime.generate", "--model", tiny, "-i", "in.jsonl", cwd=folder)
    expected = llm.generate("Hello", SamplingParams(temperature=0, max_tokens=8))[0].outputs[0]
    assert json.loads(done.stdout)["token_ids"] == expected.token_ids
    assert len(list(python.parents[1].glob("lib/*/site-packages/runtime/py.typed"))) == 1


def test_the_installed_wheel_runs_a_job(installed, tiny, llm, tmp_path):
    check_job(installed, tiny, llm, tmp_path)


def test_the_wheel_has_every_data_file(installed):
    (packages,) = installed.parents[1].glob("lib/*/site-packages")
    files = [path.relative_to(ROOT) for path in ROOT.glob("runtime/**/*.json")]
    assert files and [path for path in files if not (packages / path).exists()] == []


def test_an_install_from_git_runs_a_job(tiny, llm, tmp_path):
    check_job(install(f"git+file://{ROOT}", tmp_path), tiny, llm, tmp_path)


def test_the_wheels_command_generates_and_runs_benchmarks(installed, tiny, llm, tmp_path):
    outrider = installed.with_name("outrider")
    done = run(
        outrider, "generate", tiny, "--prompt", "a", "--seed=1", "--temperature=0", "--max-tokens=4", cwd=tmp_path
    )
    assert done.stdout == llm.generate("a", SamplingParams(temperature=0, max_tokens=4))[0].outputs[0].text + "\n"
    assert "Machine" in run(outrider, "bench", "interference", "--tiny", cwd=tmp_path).stdout
    assert run(outrider, "bench", "plans", "--help", cwd=tmp_path).stdout.startswith("usage: outrider bench plans")
    assert "No module named 'bench'" in run(installed, "-c", "import bench", cwd=tmp_path, check=False).stderr
