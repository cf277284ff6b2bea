"""Inputs in CSV and TSV."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TextIO

from runtime.api.jobs.columns import Columns
from runtime.api.jobs.input import records
from runtime.api.jobs.input.records import NOT_TEXT, Record, is_writable
from runtime.api.jobs.settings import OWN_SETTINGS, SETTINGS, Rules
from runtime.checks import shown

_DELIMITERS = ",;\t"
_MOST_HEADER_CHARACTERS = 2**17
_MOST_TITLE_LINES = 20
MAX_DELIMITERS = 2**21  # A row's line ends count too. Each cell costs some sixty bytes beyond its text.
_QUOTATION = re.compile('"[^"\t\n]+"')  # In a quoted cell, its two quotes were doubled in the file.
_NEEDS_QUOTES = re.compile('["\t\n]')  # A spreadsheet quotes a TSV's cell that holds one of these characters.


class _Header(NamedTuple):
    line: int
    delimiter: str
    has_spaces: bool  # Whether a space follows every delimiter, as in `id, prompt`.


class _TableRow(NamedTuple):
    line: int  # The line on which the row starts.
    lines: list[str]  # The row's text as it stands in the file.
    cells: list[str]


class _StrayQuote(ValueError):
    """A quote that breaks the rules of quoting. Past it, the end of a row cannot be found."""


def _lines_of(file: TextIO) -> Iterator[str]:
    """The file's lines. One that is over the limit comes in pieces, the first of which is over the limit too."""
    return iter(lambda: file.readline(records.MAX_LINE_CHARACTERS + 2), "")


def _within_limits(lines: Iterable[str], taken: list[str], line: int, delimiter: str) -> Iterator[str]:
    """Passes on the lines of the row that starts at `line`, adds them to `taken`, and refuses a row that is too big."""
    characters = delimiters = 0
    for text in lines:
        characters += len(text)
        delimiters += text.count(delimiter) + 1
        if characters > records.MAX_LINE_CHARACTERS + 1:
            raise ValueError(f"the row at line {line} is over the limit of {records.MAX_LINE_CHARACTERS:,} characters")
        if delimiters > MAX_DELIMITERS:
            raise ValueError(f"the row at line {line} is over the limit of {MAX_DELIMITERS:,} delimiters and line ends")
        taken.append(text)
        yield text


def _has_space_before_a_quote(text: str, delimiter: str) -> bool:
    """Whether a row reads like `2, "hello, you"`, which a person types and a program would have quoted."""
    cell = f'(?:"[^"]*+(?:""[^"]*+)*+"|[^"{delimiter}]*+)'
    return re.match(f'(?:{cell}{delimiter})++ +"', text) is not None


def _rows(file: TextIO, header: _Header, quotes: bool, skips_spaces: bool = False) -> Iterator[_TableRow]:
    """Each row that is not empty, from the header on."""
    csv.field_size_limit(max(csv.field_size_limit(), records.MAX_LINE_CHARACTERS))
    line = header.line
    lines = itertools.islice(_lines_of(file), header.line - 1, None)
    for first in lines:
        taken: list[str] = []
        reader = csv.reader(
            _within_limits(itertools.chain([first], lines), taken, line, header.delimiter),
            delimiter=header.delimiter,
            quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
            skipinitialspace=skips_spaces and (header.has_spaces or _has_space_before_a_quote(first, header.delimiter)),
            strict=True,
        )
        try:
            cells = next(reader)
        except csv.Error as error:
            advice = 'a cell that begins with a quote must end with one, and have any others doubled: "say ""hi"""'
            raise _StrayQuote(f"the row at line {line} cannot be read: {error}; {advice}") from None
        if not is_writable(taken):
            raise ValueError(f"the row at line {line} is not UTF-8; a spreadsheet calls that format CSV UTF-8")
        if any(cell.strip() for cell in cells):
            yield _TableRow(line, taken, cells)
        line += len(taken)


def _could_be_several_rows(row: _TableRow, width: int) -> bool:
    """Whether a TSV's cell of several lines may as well be rows, of which two happen to hold a quote."""
    ends_are_rows = all(text.count("\t") + 1 == width for text in (row.lines[0], row.lines[-1]))
    return len(row.lines) > 1 and ends_are_rows


def _tsv_has_quotes(file: TextIO, header: _Header) -> bool:
    """Whether a TSV quotes its cells, as a spreadsheet does, or has quotes as plain text, as `cut` and databases do.

    Many files read the same either way. A file that would give other rows, and has no sign of which are meant, is
    refused.
    """
    has_quoted_cell = has_plain_quote = False
    doubtful_line = width = 0
    try:
        for row in _rows(file, header, quotes=True):
            width = width or len(row.cells)
            text = "".join(row.lines)
            if _could_be_several_rows(row, width):
                doubtful_line = doubtful_line or row.line
                has_quoted_cell |= any(_QUOTATION.search(cell) for cell in row.cells if "\n" in cell)
            elif len(row.cells) == width:
                has_quoted_cell |= row.line == header.line and text.startswith('"')
                for cell in filter(_NEEDS_QUOTES.search, row.cells):
                    is_quoted = '"' + cell.replace('"', '""') + '"' in text
                    has_quoted_cell |= is_quoted
                    has_plain_quote |= not is_quoted
            elif len(row.lines) > 1:  # Quotes have joined lines into something that is not a row.
                has_plain_quote = True
    except _StrayQuote:
        has_plain_quote = True
    if has_quoted_cell != has_plain_quote:
        return has_quoted_cell
    if doubtful_line:
        raise ValueError(
            f"the quote on line {doubtful_line} may open a cell of several lines, or be plain text; "
            "pass --tsv-quotes if a spreadsheet wrote the file, and --no-tsv-quotes if each line is a row"
        )
    return True


def _names_of(cells: list[str], columns: Columns, rules: Rules) -> list[str]:
    """The column names that a header means: `Max Tokens` is `max_tokens`, and `ID` beside `Prompt` is `id`.

    Beside `prompt`, a single word such as `Temperature` stays as it is, since it may well be data.
    """
    names = [cell.strip() for cell in cells]
    needs_respelling = columns.template is None and not columns.are_among(names)  # The header says `Prompt`, perhaps.
    known = {"id", *filter(rules.is_setting, OWN_SETTINGS)}

    def meant(name: str) -> str:
        words = [name] if rules.keeps_artefacts else re.split("[-_ ]", name)
        plain_name = "_".join(words).lower()
        is_known = plain_name in known and name not in (*rules.data, columns.id_column)
        return plain_name if is_known and (needs_respelling or len(words) > 1) else name

    return list(map(meant, names))


def _is_empty_row(text: str) -> bool:
    """Whether a line has no cells. The `sep=;` that tells Excel the delimiter counts as empty."""
    return text.strip().strip(_DELIMITERS + '" ') in ("", "sep=")


def _filled_cells(text: str, delimiter: str) -> list[str]:
    (cells,) = csv.reader([text], delimiter=delimiter, skipinitialspace=delimiter != "\t")
    return [cell.strip() for cell in cells if cell.strip()]


def _is_title(above: list[str], names: list[str], delimiter: str, columns: Columns) -> bool:
    """Whether the lines `above` one whose cells are `names` are a title.

    They may instead be rows under another header, which a cell that happens to say `prompt` would hide.
    """
    are_narrower = all(len(_filled_cells(text, delimiter)) < len(names) for text in above)
    has_two_known_names = len({"id", *SETTINGS, *columns.in_template, columns.id_column}.intersection(names)) > 1
    is_one_line_above_one_column = len(above) == len(names) == 1 and not set(above[0]) & set(_DELIMITERS)
    return are_narrower or has_two_known_names or is_one_line_above_one_column


def _find_header(file: TextIO, usual_delimiter: str, columns: Columns, rules: Rules) -> _Header | None:
    """The first line that has the columns needed, with any of the delimiters that spreadsheets write."""
    above: list[str] = []  # The lines so far that are not empty, which may be a title.
    follows_empty_row = False
    for line, text in enumerate(_lines_of(file), 1):
        if not above and "\0" in text:
            raise ValueError(NOT_TEXT)
        if not above and len(text) > _MOST_HEADER_CHARACTERS:
            raise ValueError(f"the header, on line {line}, is over the limit of {_MOST_HEADER_CHARACTERS:,} characters")
        if len(text) > _MOST_HEADER_CHARACTERS or len(above) > _MOST_TITLE_LINES:
            break
        if _is_empty_row(text):
            follows_empty_row = True
            continue
        for delimiter in (usual_delimiter, *_DELIMITERS):
            names = _names_of(_filled_cells(text, delimiter), columns, rules)
            if columns.are_among(names) and (follows_empty_row or _is_title(above, names, delimiter, columns)):
                has_spaces = delimiter != "\t" and 0 < text.count(delimiter) == text.count(delimiter + " ")
                return _Header(line, delimiter, has_spaces)
        above.append(text)
        follows_empty_row = False
    if not above:
        return None
    # No line is a header. The error lists the columns of whichever line and delimiter give the most.
    readings = (_filled_cells(text, delimiter) for text in above[:2] for delimiter in (usual_delimiter, *_DELIMITERS))
    raise columns.missing_from(max(readings, key=len))


def read_delimited(
    from_the_start: Callable[[], TextIO], usual_delimiter: str, columns: Columns, rules: Rules
) -> Iterator[Record]:
    header = _find_header(from_the_start(), usual_delimiter, columns, rules)
    if header is None:
        return iter(())
    if header.delimiter == "\t":
        quotes = _tsv_has_quotes(from_the_start(), header) if rules.tsv_quotes is None else rules.tsv_quotes
        rows = _rows(from_the_start(), header, quotes)
    else:
        rows = _rows(from_the_start(), header, quotes=True, skips_spaces=not rules.keeps_artefacts)
    names = _names_of(next(rows).cells, columns, rules)
    if not columns.are_among(names):
        raise columns.missing_from(names)
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise ValueError(f"the input has {count} columns called {shown(name)}")
    return (_table_record(number, row.line, names, row.cells) for number, row in enumerate(rows))


def _table_record(number: int, line: int, names: list[str], cells: list[str]) -> Record:
    """A row's record. Too few or too many cells fail it, except for the empty columns that spreadsheets add."""
    last_named = max(place for place, name in enumerate(names, 1) if name)
    has_too_many = any(cell.strip() for cell in cells[len(names) :])
    if len(cells) < last_named or has_too_many:
        advice = "text with the delimiter or a line break in it needs quotes"
        return Record(number, line, problem=f"the row has {len(cells)} cell(s), and the header {len(names)}; {advice}")
    fields = {}
    for place, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
        if name or cell:
            fields[name or f"column {place}"] = cell
    return Record(number, line, fields, has_only_text=True)
