"""What `python -m runtime.generate` does once its arguments are parsed."""

import argparse
import json
import logging
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from runtime.api.frontend import Frontend
from runtime.api.jobs.columns import Columns
from runtime.api.jobs.input.file import InputFile
from runtime.api.jobs.input.records import Record, record_of
from runtime.api.jobs.job import Job
from runtime.api.jobs.output.formats import format_named_by
from runtime.api.jobs.output.writers import FileOutput, Output, Stream
from runtime.api.jobs.results import is_cut_off
from runtime.api.jobs.resuming import description
from runtime.api.jobs.resuming.progress import Progress
from runtime.api.jobs.rows import Row, parse_record
from runtime.api.jobs.settings import Rules
from runtime.api.outputs import failure_of
from runtime.checks import shown
from runtime.engine.config.options import EngineOptions
from runtime.engine.trace import Trace
from runtime.errors import EngineError
from runtime.garbage import collect_garbage_rarely
from runtime.model.sampling.params import SamplingParams

logger = logging.getLogger(__name__)

_SOME_ROWS_FAILED = 3  # This is the exit status of a job whose output has an error row.


def _open_output(arguments: argparse.Namespace) -> Output:
    path: Path | None = arguments.output
    if path is None or str(path) in ("-", "/dev/stdout"):
        return Stream(sys.stdout.fileno(), arguments.ordered)
    if path.exists() and not path.is_file():  # The path names a pipe or a device.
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
    """Delays log lines until the answer has been printed, since a terminal would show them in the middle of it."""
    package_logger = logging.getLogger("runtime")
    held = BufferingHandler(capacity=sys.maxsize)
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
    """Runs `--prompt`: streams the first sample's text, then prints any others."""
    if row.cause:
        raise ValueError(row.cause)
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
    for output in result.outputs[1:]:
        print(f"\n{output.text}", flush=True)
    return Counter({"cut off": int(is_cut_off(result))})


def _summary_of_drafts(stats: dict[str, Any], has_drafter: bool) -> str:
    """What the drafts gained. Tokens that a grammar forces count as drafts, and are the only ones without a drafter."""
    share = stats["accepted_tokens"] / max(1, stats["generated_tokens"])
    if not has_drafter:
        return f"{share:.0%} of them forced by a grammar"
    acceptance = stats["accepted_tokens"] / stats["verified_drafts"]
    per_round = 1 + stats["accepted_tokens"] / stats["rounds"]
    accepted = f"{acceptance:.0%} of verified drafts accepted ({per_round:.2f} tokens a round)"
    return f"{share:.0%} of them from drafts, {accepted}"


def _summary(stats: dict[str, Any], counts: Counter[str], has_drafter: bool) -> str:
    """What this run did. The rows that are done include those that were cut off."""
    rate = stats["generated_tokens"] / stats["elapsed_s"] if stats["elapsed_s"] else 0.0
    parts = [
        f"{stats['requests'] - counts['failed midway']:,} rows done",
        f"{counts['errors']:,} failed",
        f"{counts['cut off']:,} cut off by length",
        f"{stats['prompt_tokens']:,} prompt tokens ({stats['cached_prompt_tokens']:,} cached)",
        f"{stats['generated_tokens']:,} generated in {stats['elapsed_s']:.1f} s ({rate:,.1f} tokens/s)",
    ]
    if stats["verified_drafts"]:
        parts.append(_summary_of_drafts(stats, has_drafter))
    parts += [f"{stats[name]:,} {name.replace('_', ' ')}" for name in ("preemptions", "worker_restarts") if stats[name]]
    parts += [f"{counts[name]:,} {name} kept" for name in ("earlier rows", "earlier errors") if counts[name]]
    if stats.get("host_limited"):
        parts.append("limited by the host, and not by the cards")
    summary = ", ".join(parts)
    return f"emulated: {summary}" if "emulated" in stats else summary


def _log_sampling(defaults: SamplingParams) -> None:
    """Logs the temperature, the token limit, and any other field that differs from its built-in default."""
    logged = {
        name: shown(value)
        for name, value in asdict(defaults).items()
        if name in ("temperature", "max_tokens") or value != getattr(SamplingParams, name)
    }
    logger.info("sampling with %s", ", ".join(f"{name}={value}" for name, value in logged.items()))


def _rows(
    records: Iterable[Record], arguments: argparse.Namespace, columns: Columns, rules: Rules, progress: Progress
) -> Iterator[Row]:
    """The shard's rows. Other shards' ids count as duplicates too, so that the shards together equal the whole job."""
    index, shards = arguments.shard
    for record in records:
        row = parse_record(record, arguments.chat, arguments.chat_template_kwargs, rules, columns)
        if not row.error and (first := progress.first_line_of(row.key, row.line)) != row.line:
            row.fail(f"duplicate id {row.key!r}, first used on {row.unit} {first}")
        if record.number % shards == index:
            yield row


def _write_stats(stats: dict[str, Any], file: TextIO, path: Path) -> None:
    """Replaces the file's content. The file was opened to append, so that a refused job leaves it as it was."""
    if path.is_file():
        file.truncate(0)
    file.write(json.dumps(stats, indent=2) + "\n")


def generate(arguments: argparse.Namespace, options: EngineOptions, sampling: dict[str, Any]) -> int:
    """Runs the job and returns its exit status. Whatever can be refused is refused before any output row changes."""
    with ExitStack() as stack:
        columns = Columns(arguments.prompt_template, arguments.id_column)
        output = stack.enter_context(closing(_open_output(arguments)))
        recorded = output.recorded if isinstance(output, FileOutput) else {}
        rules = description.rules_of(arguments, columns, recorded)
        file = None
        if arguments.input is not None:
            file = stack.enter_context(closing(InputFile(arguments.input, rereadable=arguments.resume)))

        def read_rows() -> Iterator[Row]:
            records = file.records(columns, rules) if file else [record_of(0, 1, arguments.prompt, plain_text=True)]
            return _rows(records, arguments, columns, rules, output.progress)

        total = file.count_rows(columns, rules, arguments.shard) if file and file.is_rereadable else None
        piped_rows = read_rows() if file and not file.is_rereadable else None  # A pipe's start is checked now.
        stats_file = stack.enter_context(_open_to_write(arguments.stats, "a")) if arguments.stats else None
        config = description.config_of(options, recorded)
        defaults = description.defaults_of(config, sampling, recorded)
        if isinstance(output, FileOutput):
            described = description.describe_model(options, config, recorded)
            described |= description.describe_flags(arguments, defaults)
            description.check_same_job(arguments, described, recorded)
            if output.resuming:
                output.recall(read_rows(), arguments.retry_errors)

        trace = Trace(stack.enter_context(_open_to_write(arguments.trace)) if arguments.trace else None)
        stack.callback(trace.finish)
        frontend = stack.enter_context(closing(Frontend(options, trace, config)))
        collect_garbage_rarely()
        rows = piped_rows or read_rows()
        if isinstance(output, FileOutput):
            described |= description.describe_tokenizer(frontend)
            description.check_same_job(arguments, described, recorded)
            output.begin(described | description.describe_rules(rules))
        _log_sampling(defaults.params)

        try:
            if arguments.input is None and arguments.output is None:
                counts = _print_samples(frontend, next(rows), defaults.params)
            else:
                with (
                    tqdm(total=total, unit="row", mininterval=0.2 if sys.stderr.isatty() else 30) as bar,
                    logging_redirect_tqdm(),
                ):
                    job = Job(frontend, defaults, output, rules, bar.update)
                    job.run(rows)
                output.finish()
                counts = job.counts
        except BaseException as error:
            if isinstance(output, FileOutput) and output.rows_path.exists():
                error.add_note(f"finished rows are in {output.rows_path}; run the same command with --resume to go on")
            raise
        finally:
            if stats_file:
                _write_stats(frontend.stats(), stats_file, arguments.stats)
    logger.info("%s", _summary(frontend.stats(), counts, has_drafter=bool(options.draft_model or options.adapter)))
    return _SOME_ROWS_FAILED if counts["errors"] or counts["earlier errors"] else 0
