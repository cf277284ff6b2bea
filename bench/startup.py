"""Seconds to start an engine, with empty caches and then with full ones; and what graphs' padding costs a prefill."""

import json
import os
import subprocess
import sys
import tempfile
import time
from typing import Any
from unittest import mock

from bench.common import Row, exactly, model_options, parse, parser_for, random_prompts, report
from runtime import LLM
from runtime.executor.proofs.prover import Prover

_CHILD = "from bench.startup import start_once; start_once()"


def _prefill_seconds(llm: LLM, tokens: int) -> float:
    times = []
    for seed in range(3):
        started = time.perf_counter()
        llm.generate(random_prompts(1, tokens, seed), exactly(1))
        times.append(time.perf_counter() - started)
    return min(times)


def start_once() -> None:
    """Runs in a new process, and prints one row."""
    options, lengths = json.loads(sys.argv[1])
    row: Row = {}

    def timed_findings(prover: Prover, findings: Any = Prover.findings) -> Any:
        started = time.monotonic()
        found = findings(prover)
        row["of which proofs and compiling"] = time.monotonic() - started
        return found

    started = time.monotonic()
    with mock.patch.object(Prover, "findings", timed_findings), LLM(**options) as llm:
        row = {"seconds": time.monotonic() - started} | row
        for length in lengths:  # One more token needs the next graph.
            exact, padded = (_prefill_seconds(llm, tokens) for tokens in (length, length + 1))
            row[f"prefill of {length + 1} over {length}"] = padded / exact
    print(json.dumps(row))


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--model", default="qwen3-8b", help="a checkpoint, or a bundled shape")
    parser.add_argument("--lengths", type=int, nargs="*", default=[512, 1024, 2048, 4096])
    args = parse(parser, model="tiny", lengths=[16])
    options = model_options(args.model) | {"device": args.device, "enable_prefix_caching": False}
    starts: dict[str, tuple[Row, list[int]]] = {"first": ({}, []), "later": ({}, args.lengths)}
    if not args.tiny:
        starts |= {f"{name}, int4": ({"quantization": "int4"}, []) for name in starts}
    rows = []
    with tempfile.TemporaryDirectory() as caches:
        env = os.environ | {"XDG_CACHE_HOME": caches, "TRITON_CACHE_DIR": caches}
        for name, (own, lengths) in starts.items():
            command = [sys.executable, "-c", _CHILD, json.dumps([options | own, lengths])]
            printed = subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout
            rows.append({"start": name} | json.loads(printed))
    report(args, {f"Starting {args.model}": rows})


if __name__ == "__main__":
    main()
