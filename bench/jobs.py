"""Whether a job's time and memory keep in step with its rows: `runtime.generate` on a tiny dummy model."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.common import Row, model_path, parse, parser_for, report


def run(rows: int, device: str) -> Row:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with (folder / "in.jsonl").open("w") as file:
            file.writelines(
                json.dumps({"id": f"row-{row}", "prompt_token_ids": [row % 256, row // 256 % 256, 3]}) + "\n"
                for row in range(rows)
            )
        flags = [
            "--model",
            model_path("tiny"),
            "--load-format=dummy",
            f"--device={device}",
            "--max-tokens=2",
            "--seed=0",
        ]
        files = ["-i", folder / "in.jsonl", "-o", folder / "out.jsonl", "--stats", folder / "stats.json"]
        started = time.perf_counter()
        job = subprocess.Popen(
            [sys.executable, "-m", "runtime.generate", *flags, *map(str, files)], stderr=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(job.pid, 0)
        if status:
            raise SystemExit(f"the job failed with status {os.waitstatus_to_exitcode(status)}")
        working = json.loads((folder / "stats.json").read_text())["elapsed_s"]
        return {
            "rows": rows,
            "seconds": time.perf_counter() - started,
            "without start-up": working,
            "peak MB": usage.ru_maxrss / 1024,
        }


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    args = parse(parser, rows=[20])
    report(args, {"Jobs": [run(rows, args.device) for rows in args.rows]})


if __name__ == "__main__":
    main()
