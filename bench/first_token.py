"""Seconds for a whole job of one token, with warm caches, beside `import torch`. The two alternate."""

import os
import statistics
import subprocess
import sys
import time

from bench.common import SMOL, model_options, parse, parser_for, range_of, report


def seconds_of(*arguments: str, stdin: str = "") -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *arguments], input=stdin, text=True, capture_output=True, check=True)
    return time.perf_counter() - started


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--model", default=SMOL.format("135M"), help="a checkpoint, or a bundled shape")
    parser.add_argument("--repeats", type=int, default=15)
    args = parse(parser, model="tiny", repeats=1)
    options = model_options(args.model)
    job = ["-m", "runtime", "generate", options["model"], f"--load-format={options['load_format']}"]
    job += [f"--device={args.device}", "--max-tokens=1", "-i", "-"]
    row = '{"prompt_token_ids": [20, 21]}'
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # pip compiled torch's source, and does not compile a checkout's.
    seconds_of(*job, stdin=row)  # This run fills the caches.
    pairs = [(seconds_of(*job, stdin=row), seconds_of("-c", "import torch")) for _ in range(args.repeats)]
    ratios = [ours / floor for ours, floor in pairs]
    ours, floor = map(statistics.median, zip(*pairs, strict=True))
    result = {"job, s": ours, "import torch, s": floor, "ratio": statistics.median(ratios), "range": range_of(ratios)}
    report(args, {f"One token from {args.model}": [result]})


if __name__ == "__main__":
    main()
