"""`--ordered`. Rows are written as they finish, so that a kill loses none, and are put in order at the end."""

import json
from collections.abc import Iterator
from typing import BinaryIO

from runtime.api.jobs.ledger import Ledger
from runtime.api.jobs.results import identify


def in_input_order(journal: BinaryIO, ledger: Ledger) -> Iterator[bytes]:
    """The journal's lines, sorted by their input line and then by sample."""

    def places() -> Iterator[tuple[int, int, int]]:
        offset = journal.seek(0)
        for text in journal:
            if text.strip():
                key, sample = identify(json.loads(text))
                line = ledger.take_error_line(key) if sample is None else ledger.first_line_of(key, 0)
                yield line, sample or 0, offset
            offset += len(text)

    for _, _, offset in ledger.sort(places()):
        journal.seek(offset)
        yield journal.readline()
