"""The one command for a bare GPU machine: builds, then tests and benchmarks on dummy weights, most important first.

It needs no network. Each part runs in its own process with a time limit, so one crash does not hide the rest.
Every line goes to the terminal and to one log as it is printed, so a run that is cut short keeps what it found.
"""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TextIO

ROOT = Path(__file__).parents[1]
LOG_NAME = "gpu-check.log"
_SECONDS_TO_REPORT = 5  # that an interrupted part has, in which pytest prints the failures that it has seen


class Part(NamedTuple):
    seconds: int  # its time limit
    arguments: str  # to Python
    tiny_arguments: str | None = None  # for --tiny, where they differ by more than that flag


def _tests(seconds: int, selection: str, tiny_selection: str) -> Part:
    pytest = "-m pytest -q --tb=short"
    return Part(seconds, f"{pytest} -n {min(12, os.cpu_count() or 1)} {selection}", f"{pytest} {tiny_selection}")


def _throughput(seconds: int, flags: str, tiny_flags: str = "--batches 1") -> Part:
    alone = "-m bench.throughput --transformers"  # with no dtype after it, that flag leaves the peer out
    return Part(seconds, f"{alone} {flags}", f"{alone} {tiny_flags}")


def _check(seconds: int, flags: str, tiny_flags: str = "") -> Part:
    return Part(seconds, f"-m runtime.check {flags}", f"-m runtime.check tiny {tiny_flags}")


_PAIR = "--model qwen3-8b --draft-model qwen3-0.6b"
# What runs by default. With the time to report, these limits add up to less than ten minutes.
FIRST_RUN = {
    "build": Part(80, "setup.py build_ext --inplace"),
    "check": _check(90, f"{_PAIR} --host-kv-gb 1", "--draft-model tiny"),
    "throughput": _throughput(70, "--model qwen3-8b"),
    "kernels": Part(60, "-m bench.kernels"),
    "invariance": Part(100, "-m bench.invariance"),
    "engine-tests": _tests(
        100,
        "tests/test_real_shapes.py tests/test_engine.py tests/test_speculation.py tests/test_migration.py "
        "tests/test_hybrid.py -k '(not test_hybrid.py or mtp) and not sanitizers and not properties'",
        "tests/test_engine.py -k abort",
    ),
    "card": Part(25, "-m bench.card"),
}
PARTS = FIRST_RUN | {
    "check-quantised": _check(90, "qwen3-8b --quantization int4 --kv-cache-dtype int8", "--quantization int4"),
    "check-hybrid": _check(90, "qwen3.5-0.8b"),
    "check-experts": _check(90, "qwen3-30b-a3b"),
    "check-shards": _check(180, "qwen3-8b --tensor-parallel-size 2", "--tensor-parallel-size 2"),
    "startup": Part(200, "-m bench.startup"),
    "kernel-tests": _tests(
        200,
        "tests/test_kernels.py tests/test_quantised_kernels.py tests/test_fp8.py tests/test_hybrid.py "
        "tests/test_batch_invariance.py -k triton",
        "tests/test_kernels.py -k 'triton and offsets'",
    ),
    "quantised": _throughput(
        90, "--model qwen3-8b --quantization int4", "--batches 1 --quantization int4 --kv-cache-dtype int8"
    ),
    "draft-forward": _throughput(40, "--model qwen3-0.6b --batches 1"),
    "hybrid": _throughput(60, "--model qwen3.5-0.8b --prompt-tokens 2048 --batches 1 8"),
    "experts": _throughput(90, "--model qwen3-30b-a3b --batches 1 32 --repeats 1"),
    "speculation": Part(90, f"-m bench.speculation {_PAIR} --count 4 --depths 4", "-m bench.speculation"),
    "interference": Part(90, "-m bench.interference --sizes 2 1024 --repeats 3", "-m bench.interference"),
    "family-tests": _tests(
        200,
        "tests/test_models.py tests/test_quantised.py -k 'logits_match_transformers or published'",
        "tests/test_models.py -k 'logits_match_transformers and mixtral'",
    ),
    "process-tests": _tests(
        200,
        "tests/test_pool.py tests/test_pipeline.py tests/test_layouts.py -k 'plain_decoding or shards_and'",
        "tests/test_pipeline.py -k refused",
    ),
    "pool": Part(
        120,
        f"-m bench.pool {_PAIR} --workers 1 1 --batches 128 32 --requests 256 --policies pooled off",
        "-m bench.pool",
    ),
    "transformers": Part(240, "-m bench.throughput --model qwen3-8b --batches 1 32 --repeats 1", "-m bench.throughput"),
}


def pack_extensions(archive: Path) -> None:
    """Builds the extensions for the Python that runs this, so that a GPU machine need not spend its time on them."""
    with tempfile.TemporaryDirectory() as scratch:
        built = f"{scratch}/lib"
        build = [sys.executable, "setup.py", "--quiet", "build_ext", "--build-lib", built, "--build-temp", scratch]
        subprocess.run(build, cwd=ROOT, check=True)
        with tarfile.open(archive, "w:gz") as packed:
            packed.add(f"{built}/runtime", "runtime")


def _write(log: TextIO, text: str) -> None:
    for stream in (log, sys.stdout):
        stream.write(text)
        stream.flush()


def _command(name: str, args: argparse.Namespace) -> list[str]:
    part = PARTS[name]
    if name == "build" and args.extensions:
        return [sys.executable, "-m", "tarfile", "--extract", str(args.extensions), str(ROOT)]
    command = [
        sys.executable,
        *shlex.split(part.tiny_arguments if args.tiny and part.tiny_arguments else part.arguments),
    ]
    if part.arguments.startswith(("-m bench.", "-m runtime.")):
        command += ["--device", args.device]
    if part.arguments.startswith("-m bench.") and args.tiny:
        command += ["--tiny"]
    if name == "card":
        command += ["--out", str(args.out / "card-file.json")]
    return command


def _stop(process: subprocess.Popen[str]) -> None:
    """Ends a part and every process that it started."""
    process.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        process.wait(_SECONDS_TO_REPORT)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run_part(name: str, args: argparse.Namespace, log: TextIO) -> str:
    env = os.environ | {"PYTHONUNBUFFERED": "1"}
    if name == "kernels" and args.device == "cpu":
        env |= {"TRITON_INTERPRET": "1"}
    process = subprocess.Popen(
        _command(name, args),
        cwd=ROOT,
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    )

    fallbacks = []  # `outrider check` succeeds if any path is right, but here every path must be.

    def copy_output() -> None:
        for line in process.stdout or ():
            _write(log, line)
            if "failed its proof" in line:
                fallbacks.append(line)

    copier = threading.Thread(target=copy_output, daemon=True)
    copier.start()
    try:
        status = process.wait(PARTS[name].seconds)
    except subprocess.TimeoutExpired:
        return "TIMED OUT"
    finally:
        _stop(process)
        copier.join(_SECONDS_TO_REPORT)
    return "FAILED" if status or fallbacks else "ok"


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check"), help=f"a folder for {LOG_NAME} and the card")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(FIRST_RUN), help="default: %(default)s")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true", help="a tiny dummy model and workload, to check that it runs")
    parser.add_argument("--json", type=Path, help="also write the summary here")
    parser.add_argument("--pack-extensions", type=Path, metavar="ARCHIVE", help="only build them, into this archive")
    parser.add_argument("--extensions", type=Path, metavar="ARCHIVE", help="`build` unpacks this, and compiles nothing")
    args = parser.parse_args()
    args.out = args.out.absolute()
    args.extensions = args.extensions and args.extensions.absolute()
    return args


def main() -> None:
    args = arguments()
    if args.pack_extensions:
        pack_extensions(args.pack_extensions)
        return
    args.out.mkdir(parents=True, exist_ok=True)
    summary = []
    with (args.out / LOG_NAME).open("a") as log:
        for name in args.only:
            _write(log, f"\n== {name}\n")
            started = time.monotonic()
            result = run_part(name, args, log)
            summary.append({"part": name, "result": result, "seconds": round(time.monotonic() - started)})
            _write(log, f"== {name}: {result}\n")
            if name == "build" and result != "ok":
                _write(log, "No other part can run without the extensions.\n")
                break
        _write(log, "".join(f"\n{row['part']:16} {row['seconds']:4} s  {row['result']}" for row in summary) + "\n")
    if args.json:
        args.json.write_text(json.dumps(summary, indent=1) + "\n")
    sys.exit(any(row["result"] != "ok" for row in summary))


if __name__ == "__main__":
    main()
