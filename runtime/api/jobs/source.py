"""A job's input, as the rows of one shard."""

import argparse
from collections.abc import Iterator

from runtime.api.jobs.columns import Columns
from runtime.api.jobs.formats import InputFile
from runtime.api.jobs.ledger import Ledger
from runtime.api.jobs.reading import Record, record_of
from runtime.api.jobs.rows import Row, parse_record
from runtime.api.jobs.rules import Rules

_MOST_COLUMNS_NOTED = 100


class Source:
    def __init__(self, arguments: argparse.Namespace, columns: Columns, rules: Rules) -> None:
        self._arguments, self._columns, self._rules = arguments, columns, rules
        self._file = None if arguments.input is None else InputFile(arguments.input, rereadable=arguments.resume)
        self.is_rereadable = self._file is None or self._file.is_rereadable

    def _records(self) -> Iterator[Record]:
        if self._file is None:
            return iter([record_of(0, 1, self._arguments.prompt, plain_text=True)])
        return self._file.records(self._columns, self._rules)

    def _in_shard(self, record: Record) -> bool:
        index, count = self._arguments.shard
        return record.number % count == index

    def survey(self) -> int | None:
        """Counts the shard's rows, and refuses a damaged file, or one in which no row has the prompt's columns."""
        if not self.is_rereadable:
            return None
        rows = 0
        has_columns = False
        found: dict[str, None] = {}
        for record in self._records():
            rows += self._in_shard(record)
            has_columns = has_columns or self._columns.are_among(record.fields)
            if not has_columns and len(found) < _MOST_COLUMNS_NOTED:
                found |= dict.fromkeys(record.fields)
        if found and not (has_columns or self._columns.are_among(found)):
            raise self._columns.missing_from(found)
        return rows

    def rows(self, ledger: Ledger) -> Iterator[Row]:
        return self._rows(self._records(), ledger)  # not a generator itself: a file of the wrong kind is refused now

    def _rows(self, records: Iterator[Record], ledger: Ledger) -> Iterator[Row]:
        arguments = self._arguments
        for record in records:  # other shards' ids count too, so that the shards together equal the whole job
            row = parse_record(record, arguments.chat, arguments.chat_template_kwargs, self._rules, self._columns)
            if not row.error and (first := ledger.first_line_of(row.key, row.line)) != row.line:
                row.fail(f"duplicate id {row.key!r}, first used on {row.unit} {first}")
            if self._in_shard(record):
                yield row

    def close(self) -> None:
        if self._file:
            self._file.close()
