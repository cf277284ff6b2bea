"""The loop of a batch job: keeps the engine fed from the input, and writes each row as it finishes."""

import difflib
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from runtime.api.frontend import Frontend
from runtime.api.jobs.ledger import Ledger
from runtime.api.jobs.output import Stream
from runtime.api.jobs.results import error_row, result_rows
from runtime.api.jobs.rows import SAMPLING_FIELDS, Row
from runtime.api.jobs.settings import MAYBE_SETTINGS, is_foreign_setting
from runtime.api.outputs import failure_of
from runtime.api.request import Request, hash64
from runtime.engine.params import PROMPT_FIELDS, SamplingParams

logger = logging.getLogger(__name__)
_CAUSES_SHOWN = 5


def check_unchanged(rows: Iterable[Row], ledger: Ledger) -> None:
    """Refuses an input in which a row that an earlier run started is different, or gone."""
    for row in rows:
        if not row.error and ledger.take_started(row.key) not in (None, row.digest):
            raise ValueError(
                f"cannot resume: the row with id {row.key!r}, on {row.unit} {row.line}, has changed since the job began"
            )
    if (key := ledger.any_started()) is not None:
        raise ValueError(f"cannot resume: the row with id {key!r} has changed or left the input since the job began")


class Job:
    def __init__(
        self,
        frontend: Frontend,
        defaults: SamplingParams,
        chat_max_tokens: int | None,
        output: Stream,
        ledger: Ledger,
        row_done: Callable[[], object],
        data_columns: Iterable[str] = (),
    ) -> None:
        """`chat_max_tokens` is the default for chat rows in OpenAI's format."""
        self._frontend = frontend
        self._chat_max_tokens = chat_max_tokens
        self._defaults = defaults
        self._output = output
        self._ledger = ledger
        self._row_done = row_done
        self.counts: Counter[str] = Counter()  # errors, failed midway, earlier rows, earlier errors, cut off
        self._running: dict[Request, Row] = {}
        self._field_names = set(data_columns)  # that need no warning, or have had one
        self._causes: set[str] = set()

    def run(self, rows: Iterator[Row]) -> None:
        frontend = self._frontend
        while True:
            while frontend.live_samples < 2 * frontend.concurrency and (row := next(rows, None)):
                self._start(row)
            if not frontend.busy:
                return
            for request in frontend.step():
                if not request.unfinished:
                    self._finish(self._running.pop(request), request)

    def _start(self, row: Row) -> None:
        done, request = self._ledger.done(row.key), None
        if -row.line in done:
            self.counts["earlier errors"] += 1
        else:
            try:
                request = None if row.error else self._prepare(row, done)
            except ValueError as error:
                row.fail(error)
        if request:
            self._output.started(row.key, row.digest)
            self._running[request] = row
            self._frontend.submit(request)
            return
        if row.error and -row.line not in done:
            self._write_error(row)
        self._row_done()

    def _write_error(self, row: Row) -> None:
        self._output.write([error_row(row)])
        self.counts["errors"] += 1
        kind = re.sub(r"\d+|'.*'", "", str(row.error))
        if kind not in self._causes and len(self._causes) < _CAUSES_SHOWN:
            self._causes.add(kind)
            logger.warning("failed: %s", row.error)

    def _prepare(self, row: Row, done: set[int]) -> Request | None:
        self._warn_of_typos(row)
        seed = None if self._defaults.seed is None else hash64(self._defaults.seed, row.key)
        defaults: dict[str, Any] = {"seed": seed}
        if row.call and row.call.chat:
            defaults["max_tokens"] = self._chat_max_tokens
        params = replace(self._defaults, **defaults | row.sampling)
        if row.call:  # all its samples are in one output row
            row.call.sampling = {"logprobs": params.logprobs}
            missing = [] if 0 in done else list(range(params.n))
        else:
            missing = [index for index in range(params.n) if index not in done]
        self.counts["earlier rows"] += not missing
        if missing and row.refusal:
            raise ValueError(row.refusal)
        return self._frontend.intake.prepare(row.prompt, params, indices=missing, caller=self) if missing else None

    def _warn_of_typos(self, row: Row) -> None:
        where = f"{row.unit} {row.line}"
        if len(self._field_names) < 1000:
            for name in row.metadata.keys() - self._field_names:
                self._field_names.add(name)
                if name in (*MAYBE_SETTINGS, *SAMPLING_FIELDS, *PROMPT_FIELDS) or is_foreign_setting(name):
                    logger.warning("warning: %s: %r is kept as metadata, and has no effect", where, name)
                    continue
                for close in difflib.get_close_matches(
                    name[:40].lower(), (*SAMPLING_FIELDS, *PROMPT_FIELDS), 1, cutoff=0.8
                ):
                    logger.warning("warning: %s: %r is kept as metadata; did you mean %r?", where, name, close)

    def _finish(self, row: Row, request: Request) -> None:
        result = request.output()
        if cause := failure_of(result):
            self._write_error(row.fail(cause))
            self.counts["failed midway"] += 1
        else:
            self._output.write(result_rows(row, request, result, self._frontend.config.name))
            self.counts["cut off"] += any(output.finish_reason == "length" for output in result.outputs)
        self._row_done()
