"""Generates text for a prompt, or for every row of a file."""

import argparse
import os
import re
from dataclasses import fields, replace
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any, NoReturn

from runtime.api.flags import Parser, add_chat_flags, add_flags, given, run_command
from runtime.engine.config.options import EngineOptions
from runtime.model.sampling.params import SamplingParams, check_schema

_OPTIONS = [option.name for option in fields(EngineOptions) if option.name != "seed"]  # Here --seed is a sampling flag.


def _shard(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)/(\d+)", text)) or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"must be I/N with I from 0 to N - 1, not {text!r}")
    return int(match[1]), int(match[2])


def _parser() -> Parser:
    parser = Parser("runtime.generate", __doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", help="one prompt; its text is printed")
    source.add_argument(
        "-i", "--input", help="JSON Lines (- for standard input), .json, .csv, .tsv, .parquet or .txt; plain or .gz"
    )
    parser.add_argument("--prompt-template", metavar="TEXT", help="makes prompts of columns, as in 'Summarise: {text}'")
    parser.add_argument("--id-column", metavar="NAME", help="the column that holds each row's id; default: id, if any")
    names: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "NAME"}
    parser.add_argument(
        "--setting-columns", **names, help="columns that are settings, such as temperature beside a template"
    )
    parser.add_argument("--metadata-columns", **names, help="columns that are data, though named like settings")
    parser.add_argument(
        "--tsv-quotes",
        action=argparse.BooleanOptionalAction,
        help="whether a TSV quotes its cells, as a spreadsheet does; default: told from the file",
    )
    parser.add_argument("--ordered", action="store_true", help="the finished output is in the input's order")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        help=".parquet; or .jsonl, .json, .csv or .tsv, plain or .gz; default: JSON Lines on standard output",
    )
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="run only the samples that the output lacks")
    existing.add_argument("--overwrite", action="store_true", help="start again if the output exists")
    parser.add_argument("--retry-errors", action="store_true", help="with --resume, run failed rows again too")
    parser.add_argument(
        "--shard", type=_shard, default=(0, 1), metavar="I/N", help="take the records whose number modulo N is I"
    )
    add_chat_flags(parser)
    parser.add_argument(
        "--json-schema", type=Path, metavar="FILE", help="constrains every row that has no constraint of its own"
    )
    parser.add_argument("--stats", type=Path, help="write the statistics here, as JSON")
    parser.add_argument("--trace", type=Path, help="write a Perfetto timeline here")
    add_flags(parser, EngineOptions, "engine", only=_OPTIONS)
    add_flags(parser, SamplingParams, "sampling (the checkpoint's generation_config.json overrides these defaults)")
    return parser


def _check_paths(arguments: argparse.Namespace) -> None:
    if arguments.resume and arguments.output is None:
        raise ValueError("--resume needs -o, the output to go on with")
    for flag, value in (("--prompt-template", arguments.prompt_template), ("--id-column", arguments.id_column)):
        if value is not None and arguments.input is None:
            raise ValueError(f"{flag} needs -i, whose columns it reads")
    if not arguments.chat and arguments.prompt_template is not None and "system" in arguments.setting_columns:
        raise ValueError("--setting-columns system needs --chat, since only a chat has a system message")
    if arguments.retry_errors and not arguments.resume:
        raise ValueError("--retry-errors needs --resume")
    named = {"input": "/dev/stdin" if arguments.input == "-" else arguments.input, "output": arguments.output}
    named |= {"statistics": arguments.stats, "trace": arguments.trace, "schema": arguments.json_schema}
    if arguments.output:
        real_output = os.path.realpath(arguments.output)
        named |= {f"{suffix} file": f"{real_output}.{suffix}" for suffix in ("job", "journal", "partial")}
    paths = {name: path for name, path in named.items() if path}
    # A device or a pipe, such as /dev/null, may be named twice.
    files = {name: path for name, path in paths.items() if os.path.isfile(path) or not os.path.exists(path)}
    for (name, path), (other_name, other) in combinations(files.items(), 2):
        both_exist = os.path.exists(path) and os.path.exists(other)
        if os.path.samefile(path, other) if both_exist else os.path.realpath(path) == os.path.realpath(other):
            raise ValueError(f"the {other_name} and the {name} are the same file, {other}")


def _read_schema(path: Path) -> str:
    try:
        return check_schema(str(path), path.read_text("utf-8-sig"))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text") from None


def _run(arguments: argparse.Namespace) -> int:
    options = EngineOptions(**given(arguments, EngineOptions, _OPTIONS))
    sampling = given(arguments, SamplingParams)
    if arguments.json_schema:
        if "structured_outputs" in sampling:
            raise ValueError("give only one of --json-schema and --structured-outputs")
        sampling["structured_outputs"] = {"json": _read_schema(arguments.json_schema)}
    params = replace(SamplingParams(max_tokens=None), **sampling)  # This refuses a bad value early.
    _check_paths(arguments)
    # Imported only now, so that --help and a bad flag answer at once.
    from runtime.api.engines import serve_if_not_first_rank
    from runtime.api.jobs.command import generate
    from runtime.api.text.structured.grammars import check_structure

    check_structure(params)
    serve_if_not_first_rank(options)
    return generate(arguments, options, sampling)


def main() -> NoReturn:
    run_command(partial(_run, _parser().parse_command()))


if __name__ == "__main__":
    main()
