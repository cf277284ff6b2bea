"""What `python -m runtime.generate` does once its arguments are parsed."""

import argparse
import json
import logging
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from runtime.api.frontend import Frontend
from runtime.api.jobs.columns import Columns
from runtime.api.jobs.description import (
    check_same_job,
    config_of,
    describe_conventions,
    describe_job,
    describe_text,
    rules_of,
    sampling_of,
)
from runtime.api.jobs.job import Job, check_unchanged
from runtime.api.jobs.ledger import Ledger
from runtime.api.jobs.output import FileOutput, Output, Stream
from runtime.api.jobs.output_formats import format_named_by
from runtime.api.jobs.rows import Row
from runtime.api.jobs.source import Source
from runtime.api.outputs import failure_of
from runtime.engine.config.options import EngineOptions
from runtime.engine.trace import Trace
from runtime.errors import EngineError
from runtime.garbage import collect_garbage_rarely
from runtime.model.sampling.params import SamplingParams, shown

logger = logging.getLogger(__name__)


def _open_output(arguments: argparse.Namespace) -> Output:
    path: Path | None = arguments.output
    if path is None or str(path) in ("-", "/dev/stdout"):
        return Stream(sys.stdout.fileno(), arguments.ordered)
    if path.exists() and not path.is_file():
        with _open_to_write(path) as file:
            return Stream(file.fileno(), arguments.ordered, format_named_by(path))
    return FileOutput(path, arguments.resume, arguments.overwrite, arguments.ordered)


def _open_to_write(path: Path, mode: str = "w") -> TextIO:
    try:
        return open(path, mode, encoding="utf-8")  # type: ignore[return-value]
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from error


@contextmanager
def _holding_back_the_log() -> Iterator[None]:
    """A terminal shows the log and the answer together, so log lines wait until the answer has been printed."""
    package_logger, held = logging.getLogger("runtime"), BufferingHandler(capacity=sys.maxsize)
    package_logger.addHandler(held)
    package_logger.propagate = False
    try:
        yield
    finally:
        package_logger.removeHandler(held)
        package_logger.propagate = True
        for record in held.buffer:
            package_logger.handle(record)


@_holding_back_the_log()
def _print_samples(frontend: Frontend, row: Row, params: SamplingParams) -> Counter[str]:
    """`--prompt`: streams the first sample's text, then prints any others."""
    if row.error:
        raise ValueError(row.error.partition(": ")[2])
    request = frontend.intake.prepare(row.prompt, params)
    frontend.submit(request)
    try:
        while frontend.busy:
            if frontend.step():
                print(request.samples[0].output(only_new=True).text, end="", flush=True)
    finally:
        print(flush=True)
    result = request.output()
    if cause := failure_of(result):
        raise EngineError(cause)
    outputs = result.outputs
    for output in outputs[1:]:
        print(f"\n{output.text}", flush=True)
    return Counter({"cut off": int(any(output.finish_reason == "length" for output in outputs))})


def _summary(stats: dict[str, Any], counts: Counter[str]) -> str:
    rate = stats["generated_tokens"] / stats["elapsed_s"] if stats["elapsed_s"] else 0.0
    parts = [
        f"{stats['requests'] - counts['failed midway']:,} rows done",
        f"{counts['errors']:,} failed",
        f"{counts['cut off']:,} cut off by length",
        f"{stats['prompt_tokens']:,} prompt tokens ({stats['cached_prompt_tokens']:,} cached)",
        f"{stats['generated_tokens']:,} generated in {stats['elapsed_s']:.1f} s ({rate:,.1f} tokens/s)",
    ]
    if stats["verified_drafts"]:
        acceptance = stats["accepted_tokens"] / stats["verified_drafts"]
        per_round = 1 + stats["accepted_tokens"] / stats["rounds"]
        parts.append(f"{acceptance:.0%} of verified drafts accepted ({per_round:.2f} tokens a round)")
    parts += [f"{stats[name]:,} {name.replace('_', ' ')}" for name in ("preemptions", "worker_restarts") if stats[name]]
    parts += [f"{counts[name]:,} {name} kept" for name in ("earlier rows", "earlier errors") if counts[name]]
    return "emulated: " * ("emulated" in stats) + ", ".join(parts)


def _log_sampling(defaults: SamplingParams) -> None:
    unusual = {
        name: shown(value)
        for name, value in asdict(defaults).items()
        if name in ("temperature", "max_tokens") or value != getattr(SamplingParams, name)
    }
    logger.info("sampling with %s", ", ".join(f"{name}={value}" for name, value in unusual.items()))


def generate(arguments: argparse.Namespace, options: EngineOptions, sampling: dict[str, Any]) -> int:
    with ExitStack() as stack:
        # Everything that can be refused is, before the weights load and before any row is changed.
        columns, ledger = Columns(arguments.prompt_template), Ledger()
        output = stack.enter_context(closing(_open_output(arguments)))
        recorded = output.recorded if isinstance(output, FileOutput) else {}
        rules = rules_of(arguments, columns, recorded)
        source = stack.enter_context(closing(Source(arguments, columns, rules)))
        total = source.survey()
        rows = None if source.is_rereadable else source.rows(ledger)
        stats_file = stack.enter_context(_open_to_write(arguments.stats, "a")) if arguments.stats else None
        config = config_of(options, recorded)
        defaults, chat_max_tokens = sampling_of(config, sampling, recorded)
        description: dict[str, Any] = {}
        if isinstance(output, FileOutput):
            description = describe_job(arguments, options, config, sampling, recorded)
            check_same_job(arguments, description, recorded)
            if output.resuming:
                output.recall(ledger)
                check_unchanged(source.rows(ledger), ledger)
                output.drop_errors(ledger, every_one=arguments.retry_errors)
        trace = Trace(stack.enter_context(_open_to_write(arguments.trace)) if arguments.trace else None)
        stack.callback(trace.finish)
        frontend = stack.enter_context(closing(Frontend(options, trace, config)))
        collect_garbage_rarely()
        if isinstance(output, FileOutput):
            description |= describe_text(frontend)
            check_same_job(arguments, description, recorded)
            description |= describe_conventions(output.format, rules)
        _log_sampling(defaults)

        rows = rows or source.rows(ledger)
        output.begin(description, ledger)
        try:
            if arguments.input is None and arguments.output is None:
                counts = _print_samples(frontend, next(rows), defaults)
            else:
                with (
                    tqdm(total=total, unit="row", mininterval=0.2 if sys.stderr.isatty() else 30) as bar,
                    logging_redirect_tqdm(),
                ):
                    job = Job(frontend, defaults, chat_max_tokens, output, ledger, bar.update, rules)
                    job.run(rows)
                output.finish(ledger)
                counts = job.counts
        except BaseException as error:
            if isinstance(output, FileOutput) and output.rows_path.exists():
                error.add_note(f"finished rows are in {output.rows_path}; run the same command with --resume to go on")
            raise
        finally:
            if stats_file:
                if arguments.stats.is_file():
                    stats_file.truncate(0)
                stats_file.write(json.dumps(frontend.stats(), indent=2) + "\n")
        logger.info("%s", _summary(frontend.stats(), counts))
        return 3 if counts["errors"] or counts["earlier errors"] else 0
