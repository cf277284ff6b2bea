"""The one command for a bare GPU machine: builds, tests, then benchmarks on dummy weights, most important first.

It needs no network. Each part runs in its own process with a time limit, so one crash does not hide the rest.
"""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
_BUDGET_SECONDS = 530
_PYTEST = "-m pytest -q -n 6"
_PAIR = "--model qwen3-8b --draft-model qwen3-0.6b"
# name: (time limit, the arguments to Python, and those for --tiny where they differ by more than that flag)
PARTS = {
    "build": (100, "setup.py build_ext --inplace", None),
    "kernel-tests": (
        120,
        "-m pytest -q -n 12 tests/test_kernels.py tests/test_real_shapes.py -k 'triton or real_shapes'",
        "-m pytest -q tests/test_kernels.py -k 'triton and offsets'",
    ),
    "quantised-tests": (
        120,
        "-m pytest -q -n 12 tests/test_quantised_kernels.py tests/test_quantised.py -k 'triton or published'",
        "-m pytest -q tests/test_quantised_kernels.py -k 'triton and saturate'",
    ),
    "engine-tests": (
        120,
        f"{_PYTEST} tests/test_models.py tests/test_engine.py tests/test_migration.py tests/test_speculation.py "
        "-k 'not smollm2 and not sanitizers and not properties and not logits_match'",
        "-m pytest -q tests/test_engine.py -k abort",
    ),
    "card": (30, "-m bench.card", None),
    "kernels": (50, "-m bench.kernels", None),
    "throughput": (70, "-m bench.throughput --model qwen3-8b --transformers", "-m bench.throughput --transformers"),
    "quantised": (
        90,
        "-m bench.throughput --model qwen3-8b --transformers --quantization int4",
        "-m bench.throughput --transformers --batches 1 --quantization int4 --kv-cache-dtype int8",
    ),
    "draft-forward": (
        40,
        "-m bench.throughput --model qwen3-0.6b --transformers --batches 1",
        "-m bench.throughput --transformers --batches 1",
    ),
    "interference": (90, "-m bench.interference --sizes 2 1024 --repeats 3", "-m bench.interference"),
    "speculation": (90, f"-m bench.speculation {_PAIR} --count 4 --depths 4", "-m bench.speculation"),
    "family-tests": (
        100,
        "-m pytest -q -n 12 tests/test_models.py -k logits_match_transformers",
        "-m pytest -q tests/test_models.py -k 'logits_match_transformers and mixtral'",
    ),
    "experts": (
        90,
        "-m bench.throughput --model qwen3-30b-a3b --transformers --batches 1 32 --repeats 1",
        "-m bench.throughput --transformers --batches 1",
    ),
    "process-tests": (
        120,
        f"{_PYTEST} tests/test_pool.py tests/test_pipeline.py tests/test_layouts.py -k 'plain_decoding or shards_and'",
        "-m pytest -q tests/test_pipeline.py -k refused",
    ),
    "pool": (
        120,
        f"-m bench.pool {_PAIR} --workers 1 1 --batches 128 32 --requests 256 --policies pooled off",
        "-m bench.pool",
    ),
    "sweep": (240, "-m bench.kernels --sweep", None),
    "quantised-sweep": (240, "-m bench.kernels --sweep --quantization int4 --kv-cache-dtype int8", None),
    "transformers": (240, "-m bench.throughput --model qwen3-8b --batches 1 32 --repeats 1", "-m bench.throughput"),
}


def run_part(name: str, args: argparse.Namespace, seconds_left: float) -> str:
    limit, full, tiny = PARTS[name]
    command = [sys.executable, *shlex.split(tiny if args.tiny and tiny else full)]
    if "bench." in full:
        command += ["--device", args.device, "--json", str(args.out / f"{name}.json"), *["--tiny"] * args.tiny]
    rehearsed = name.endswith("sweep") and args.device == "cpu"
    env = os.environ | ({"OUTRIDER_KERNELS": "triton", "TRITON_INTERPRET": "1"} if rehearsed else {})
    with (args.out / f"{name}.log").open("w") as log:
        part = subprocess.Popen(
            command, cwd=ROOT, env=env, stdout=log, stderr=subprocess.STDOUT, start_new_session=True
        )
        try:
            return "ok" if part.wait(min(limit, seconds_left)) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            os.killpg(part.pid, signal.SIGKILL)
            part.wait()
            return "TIMED OUT"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check"), help="a folder for each part's log and JSON")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true", help="a tiny dummy model and workload, to check that it runs")
    parser.add_argument("--json", type=Path, help="also write the summary here")
    args = parser.parse_args()
    args.out = args.out.absolute()
    args.out.mkdir(parents=True, exist_ok=True)
    deadline, summary = time.monotonic() + _BUDGET_SECONDS, []
    for name in args.only:
        started = time.monotonic()
        result = (
            run_part(name, args, deadline - started) if deadline - started > 10 else "NOT RUN: out of time; use --only"
        )
        summary.append({"part": name, "result": result, "seconds": round(time.monotonic() - started)})
        if "NOT RUN" not in result and (result != "ok" or "bench." in PARTS[name][1]):
            print(f"\n== {name}", *(args.out / f"{name}.log").read_text().splitlines()[-50:], sep="\n", flush=True)
    print("", *(f"{row['part']:16} {row['seconds']:4} s  {row['result']}" for row in summary), sep="\n")
    if args.json:
        args.json.write_text(json.dumps(summary, indent=1) + "\n")
    sys.exit(any(row["result"] in ("FAILED", "TIMED OUT") for row in summary))


if __name__ == "__main__":
    main()
