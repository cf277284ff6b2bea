"""The loop of a batch job: keeps the engine fed from the input, and writes each row as it finishes."""

import difflib
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from runtime.api.flags import printable
from runtime.api.frontend import Frontend
from runtime.api.jobs import settings
from runtime.api.jobs.output.writers import Output
from runtime.api.jobs.results import add_parsed, error_row, is_cut_off, result_rows
from runtime.api.jobs.resuming.description import RowDefaults
from runtime.api.jobs.rows import Row
from runtime.api.outputs import failure_of
from runtime.api.request import Request, hash64
from runtime.api.text.literal import LiteralEncoder
from runtime.checks import shown
from runtime.model.sampling.params import PROMPT_KINDS

logger = logging.getLogger(__name__)
_CAUSES_SHOWN = 5
_MOST_NAMES_CHECKED = 1000
MAX_RUNNING_BYTES = 2**27  # The limit on the input rows that run at once, whose metadata is held until they finish.


class Job:
    def __init__(
        self,
        frontend: Frontend,
        defaults: RowDefaults,
        output: Output,
        rules: settings.Rules,
        row_done: Callable[[], object],
    ) -> None:
        self._frontend = frontend
        self._defaults = defaults
        self._output = output
        self._writes_parsed = rules.writes_parsed
        self._progress = output.progress
        self._row_done = row_done
        self.counts: Counter[str] = Counter()  # The keys are those that the command's summary reads.
        self._running: dict[Request, Row] = {}
        self._running_bytes = 0
        self._checked_names = {*rules.data, *PROMPT_KINDS}  # These fields need no warning, or have had one.
        self._logged_causes: set[str] = set()

    def run(self, rows: Iterator[Row]) -> None:
        frontend = self._frontend
        while True:
            while self._has_room() and (row := next(rows, None)):
                self._start(row)
            if not frontend.busy:
                return
            for request in frontend.step():
                if not request.unfinished:
                    self._finish(self._running.pop(request), request)

    def _has_room(self) -> bool:
        """Whether another row may start. As many samples wait as run, so that the engine's batch stays full."""
        frontend = self._frontend
        return frontend.live_samples < 2 * frontend.concurrency and self._running_bytes < MAX_RUNNING_BYTES

    def _start(self, row: Row) -> None:
        if self._progress.has_error(row.key):
            self._progress.add_error_line(row)
            self.counts["earlier errors"] += 1
            self._row_done()
            return
        try:
            request = None if row.error else self._prepare(row)
        except ValueError as error:
            request = None
            row.fail(error)
        if request:
            self._output.record(row)
            self._running[request] = row
            self._running_bytes += row.size
            self._frontend.submit(request)
            return
        if row.error:
            self._write_error(row)
        self._row_done()

    def _write_error(self, row: Row) -> None:
        self._output.record(row)
        self._output.write([error_row(row, row.error)])
        self._progress.add_error_line(row)
        self.counts["errors"] += 1
        # Causes that differ only in numbers and quoted values are of one kind. A leading field's name counts.
        kind = re.sub(r"\d+|(?<=[^:] )'.*'", "", str(row.error))
        if kind not in self._logged_causes and len(self._logged_causes) < _CAUSES_SHOWN:
            self._logged_causes.add(kind)
            logger.warning("failed: %s", printable(str(row.error)))

    def _prepare(self, row: Row) -> Request | None:
        """The request for the samples that the output lacks, if there are any."""
        self._note_new_fields(row)
        done = self._progress.finished_samples(row.key)
        seed = None if self._defaults.params.seed is None else hash64(self._defaults.params.seed, row.key)
        defaults: dict[str, Any] = {"seed": seed}
        if row.call and row.call.chat:
            defaults["max_tokens"] = self._defaults.chat_max_tokens
        params = self._defaults.params.overridden(**defaults | row.sampling)
        if row.call:  # All the samples of a row in OpenAI's format are in one output row.
            row.call.sampling = {"logprobs": params.logprobs}
            missing = [] if 0 in done else list(range(params.n))
        else:
            missing = [index for index in range(params.n) if index not in done]
        if not missing:
            self.counts["earlier rows"] += 1
            return None
        if row.start_error:
            raise ValueError(row.start_error)
        return self._frontend.intake.prepare(self._prompt_of(row), params, indices=missing, caller=self)

    @cached_property
    def _literal_encoder(self) -> LiteralEncoder:
        return LiteralEncoder(self._frontend.intake.need_tokenizer("text prompts"))

    def _prompt_of(self, row: Row) -> dict[str, Any]:
        """The row's prompt. A filled template is encoded here, so that its cells cannot spell special tokens."""
        if not (row.cell_spans and row.prompt.get("prompt")):
            return row.prompt
        tokens = self._literal_encoder.encode_prompt(row.prompt["prompt"], row.cell_spans)
        return row.prompt | {"prompt": None, "prompt_token_ids": tokens}

    def _note_new_fields(self, row: Row) -> None:
        """Logs once for each field that is kept as metadata although its name looks like a setting's."""
        if len(self._checked_names) >= _MOST_NAMES_CHECKED:
            return
        for name in sorted(row.metadata.keys() - self._checked_names):
            self._checked_names.add(name)
            note = f"{row.place}: {shown(name)} is kept as metadata"
            if name in settings.SYSTEM_FIELDS and "messages" not in row.prompt:
                logger.info("%s; only a chat has a system message", note)
            elif name in settings.EVERYDAY_NAMES and row.cell_spans:
                logger.info("%s; --setting-columns %s would make it a setting", note, name)
            elif name in settings.OPTIONAL_SETTINGS:
                logger.warning("warning: %s, and has no effect; --setting-columns %s makes it a constraint", note, name)
            elif name in (*settings.SETTINGS, *settings.UNCLEAR_NAMES):
                logger.warning("warning: %s, and has no effect", note)
            elif close := difflib.get_close_matches(name[:40].lower(), settings.REQUEST_FIELDS, n=1, cutoff=0.8):
                logger.warning("warning: %s; did you mean %r?", note, close[0])

    def _finish(self, row: Row, request: Request) -> None:
        self._running_bytes -= row.size
        result = request.output()
        if cause := failure_of(result):
            self._write_error(row.fail(cause))
            self.counts["failed midway"] += 1
        else:
            rows = result_rows(row, request, result, self._frontend.config.name)
            if self._writes_parsed and not row.call:
                add_parsed(rows, request.params, result)
            self._output.write(rows)
            self.counts["cut off"] += is_cut_off(result)
        self._row_done()
