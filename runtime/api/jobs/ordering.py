"""`--ordered`. Rows are written as they finish, so that a kill loses none, and are put in order at the end."""

import json
from collections.abc import Iterator
from typing import BinaryIO

from runtime.api.jobs.ledger import Ledger
from runtime.api.jobs.results import identify


def in_input_order(file: BinaryIO, ledger: Ledger) -> Iterator[bytes]:
    """An output's lines."""

    def places() -> Iterator[tuple[int, int, int]]:
        offset = file.seek(0)
        for text in file:
            if text.strip():
                key, sample = identify(json.loads(text))
                yield -sample if sample < 0 else ledger.first_line_of(key, 0), sample, offset
            offset += len(text)

    for _, _, offset in ledger.sort(places()):
        file.seek(offset)
        yield file.readline()
