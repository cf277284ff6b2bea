"""usage: outrider COMMAND [MODEL] [options]

commands:
  generate     text for a prompt, or for every row of a file
  serve        an HTTP server with OpenAI's and Anthropic's routes
  train        an adapter for speculative pipeline stages
  plan         ranks the layouts for some devices
  check        proves this device's kernels, and prints a table for a bug report
  bench NAME   a benchmark

Each takes --help. `outrider --version` prints the version."""

import os
import runpy
import sys
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

_COMMANDS = ("generate", "serve", "train", "plan", "check")


def _refuse(cause: str) -> NoReturn:
    print(f"error: {cause}", file=sys.stderr)
    sys.exit(2)


def _bench(words: list[str]) -> None:
    """Runs a benchmark. A wheel has the `bench` package in a folder off the path, and a checkout beside `runtime`."""
    in_wheel = Path(__file__).with_name("_benchmarks")
    home = in_wheel if in_wheel.is_dir() else Path(__file__).parents[1]
    names = sorted(path.stem for path in home.glob("bench/*.py") if "parser_for(__doc__" in path.read_text())
    if words[:1] in (["-h"], ["--help"]):
        print(f"usage: outrider bench NAME [options]\n\nnames: {', '.join(names)}")
        return
    if not words or words[0] not in names:
        _refuse(f"outrider bench needs one of {', '.join(names)}")
    paths = os.pathsep.join(filter(None, [str(home), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-P", "-m", f"bench.{words[0]}", *words[1:]]
    os.execve(sys.executable, command, os.environ | {"PYTHONPATH": paths})


def main() -> None:
    command, *words = sys.argv[1:] or ["--help"]
    if command in ("-h", "--help"):
        print(__doc__)
    elif command == "--version":
        print(f"outrider {version('outrider')}")
    elif command == "bench":
        _bench(words)
    elif command in _COMMANDS:
        sys.argv = [f"outrider {command}", *words]
        runpy.run_module(f"runtime.{command}", run_name="__main__")
    else:
        _refuse(f"{command!r} is not a command; choose from {', '.join(_COMMANDS)} and bench")


if __name__ == "__main__":
    main()
