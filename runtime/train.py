"""Trains the drafting adapter and the length predictor for a pipeline. Run it again to go on after a kill."""

import argparse
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from runtime.api.flags import Parser, add_chat_flags, add_flags, given, run_command
from runtime.api.jobs.columns import Columns
from runtime.api.jobs.input.file import InputFile
from runtime.checks import check_integer, check_number
from runtime.engine.config.options import EngineOptions
from runtime.training.state import DEFAULT_MAX_TOKENS

_MODEL_OPTIONS = ("model", "revision", "lora", "tokenizer", "chat_template", "dtype", "quantization", "load_format")
_CAPACITY_OPTIONS = ("max_model_len", "max_num_seqs", "kv_cache_tokens", "gpu_memory_utilization")
_OPTIONS = (*_MODEL_OPTIONS, *_CAPACITY_OPTIONS, "device", "tensor_parallel_size")


def _prompts(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """The prompts of the input file. Its rows' sampling fields are not used."""
    from runtime.api.jobs.rows import parse_record  # This module imports torch, which --help must not wait for.

    path = arguments.input
    with closing(InputFile(path)) as file:
        for record in file.records(Columns()):
            row = parse_record(record, arguments.chat, arguments.chat_template_kwargs)
            if row.error:
                raise ValueError(f"{path}, {row.error}")
            yield row.prompt


def _print_report(folder: Path, report: dict[str, Any]) -> None:
    held_out = report["held out"]
    print(f"wrote {folder}, trained on {report['answer tokens generated']:,} generated tokens")
    print(f"draft accuracy on {held_out['tokens']:,} held-out tokens: {held_out['accuracy']:.3f}")
    for drop, accuracy in held_out["accuracy after dropping the least confident"].items():
        print(f"  dropping the least confident {drop}: {accuracy:.3f}")
    ended = report["answers that ended"]
    advice = "; raise --max-tokens to learn more of endings" if ended < 0.5 else ""
    print(f"{ended:.0%} of answers ended by themselves{advice}")
    for bound, (precision, recall) in report["length precision and recall"].items():
        print(f"remaining length {bound:>8}: precision {precision:.2f}, recall {recall:.2f}")


def _train(arguments: argparse.Namespace, started: float) -> int:
    options = EngineOptions(**given(arguments, EngineOptions, _OPTIONS))
    if options.emulated:
        raise ValueError("an emulated card has no model to train on; there, pass --adapter scripted to other commands")
    stages = check_integer("--stages", arguments.stages, 2)
    minutes = check_number("--minutes", arguments.minutes, 0.01, 1e6)
    max_tokens = check_integer("--max-tokens", arguments.max_tokens, 1, 2**20)
    from runtime.api.engines import serve_if_not_first_rank
    from runtime.pipeline.adapter import CONFIG_FILE
    from runtime.training.run import Recipe, TrainingRun, sole_run_in, stages_to_collect_on

    if not hasattr(arguments, "pipeline_parallel_size"):
        options = replace(options, pipeline_parallel_size=stages_to_collect_on(options, stages))
    serve_if_not_first_rank(options)
    if (arguments.output / CONFIG_FILE).exists() and not arguments.overwrite:
        raise ValueError(f"{arguments.output} already holds an adapter; pass --overwrite to train another")
    prompts: Iterator[dict[str, Any]] = iter(())
    if arguments.input:
        if arguments.input == "-" or Path(arguments.input).is_fifo():
            raise ValueError("training reads its prompts twice, so it needs a file and not a pipe")
        count = sum(1 for _ in _prompts(arguments))  # Reading every row refuses a bad one before the model loads.
        if not count:
            raise ValueError(f"{arguments.input} has no prompts")
        prompts = _prompts(arguments)
    recipe = Recipe(stages, minutes, arguments.seed, max_tokens, arguments.chat_template_kwargs)
    try:
        with sole_run_in(arguments.output):
            adapter = TrainingRun(options, recipe, arguments.output, started).run(prompts)
    except KeyboardInterrupt as error:
        error.add_note("run the same command again to go on")
        raise
    _print_report(arguments.output, adapter.report)
    return 0


def main() -> None:
    started = time.monotonic()
    parser = Parser("runtime.train", __doc__)
    parser.add_argument("--stages", type=int, required=True, help="the pipeline_parallel_size that it is for")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the adapter's folder")
    parser.add_argument("-i", "--input", help="prompts as for outrider generate; after them the model writes its own")
    add_chat_flags(parser)
    parser.add_argument(
        "--max-tokens", type=int, default=DEFAULT_MAX_TOKENS, help="the most in an answer (default: %(default)s)"
    )
    parser.add_argument(
        "--pipeline-parallel-size",
        type=int,
        default=argparse.SUPPRESS,
        help="the stages that answer the prompts; default: one if the model fits, and otherwise --stages",
    )
    parser.add_argument("--minutes", type=float, default=30, help="the time budget (default: 30)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--overwrite", action="store_true", help="replace a finished adapter")
    add_flags(parser, EngineOptions, "engine", only=_OPTIONS)
    run_command(partial(_train, parser.parse_command(), started))


if __name__ == "__main__":
    main()
