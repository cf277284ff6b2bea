"""Whether a job's time and memory keep in step with its rows: `runtime.generate` on a tiny dummy model."""

import csv
import gzip
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from bench.common import Row, model_path, parse, parser_for, report

_FORMATS = ("jsonl", "jsonl.gz", "json", "csv", "tsv", "parquet")


def _rows(count: int) -> Iterator[Row]:
    for row in range(count):
        yield {"id": f"row-{row}", "prompt_token_ids": [row % 256, row // 256 % 256, 3], "note": f"{row:0200}"}


def _write(path: Path, count: int) -> None:
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(_rows(count))), path)
        return
    with gzip.open(path, "wt") if path.suffix == ".gz" else path.open("w", newline="") as file:
        if path.suffix == ".json":
            json.dump(list(_rows(count)), file)
        elif path.suffix in (".csv", ".tsv"):
            table = csv.DictWriter(file, next(_rows(1)), delimiter="," if path.suffix == ".csv" else "\t")
            table.writeheader()
            table.writerows(_rows(count))
        else:
            file.writelines(json.dumps(row) + "\n" for row in _rows(count))


def _peak_megabytes(job: subprocess.Popen[bytes]) -> float:
    """Waits for it. A child's `ru_maxrss` would start from this process's own peak."""
    peak = 0
    while job.poll() is None:
        status = Path(f"/proc/{job.pid}/status").read_text()
        peak = max([peak, *(int(line.split()[1]) for line in status.splitlines() if line.startswith("VmHWM"))])
        time.sleep(0.05)
    return peak / 1024


def run(kind: str, rows: int, ordered: bool, device: str) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, f"in.{kind}")
        _write(source, rows)
        command = [sys.executable, "-m", "runtime.generate", model_path("tiny"), "--load-format=dummy", "--seed=0"]
        command += [f"--device={device}", "--max-tokens=2", f"--input={source}", f"--output={folder}/out.jsonl"]
        command += [f"--stats={folder}/stats.json", *["--ordered"] * ordered]
        started = time.perf_counter()
        job = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        peak = _peak_megabytes(job)
        seconds = time.perf_counter() - started
        if job.returncode:
            raise SystemExit(f"the job failed with status {job.returncode}")
        generating = json.loads(Path(folder, "stats.json").read_text())["elapsed_s"]
    return {"format": kind, "rows": rows, "seconds": seconds, "of which generating": generating, "peak MB": peak}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--formats", nargs="+", choices=_FORMATS, default=_FORMATS)
    parser.add_argument("--ordered", action="store_true")
    args = parse(parser, rows=[20], formats=["csv", "parquet"])
    runs = [run(kind, rows, args.ordered, args.device) for kind in args.formats for rows in args.rows]
    report(args, {"Jobs": runs})


if __name__ == "__main__":
    main()
