"""The records of a CSV or TSV file."""

from __future__ import annotations

import contextlib
import csv
import itertools
import re
from collections import Counter
from typing import TYPE_CHECKING, Any

from oarlock_hub._reading.headings import KNOWN, columns_in, no_columns, plain
from oarlock_hub._reading.lines import lines_of
from oarlock_hub._reading.records import Record

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from pathlib import Path

    from oarlock_hub._reading.records import Wanted

    Row = tuple[int, list[str]]  # the line that it starts on, and its cells

_LOOKED_AT, _LONGEST_TITLE = 50, 10  # rows
_LONGEST_CELL = 1 << 26  # characters; the csv module's own limit is shorter than many a document
_DECLARATION = re.compile(r'"?sep=(.)"?\s*')  # which Excel reads on the first line


def table_records(path: Path, wanted: Wanted) -> Iterator[Record]:
    rows, asked = rows_of(path), wanted.columns
    if (first := next(rows, None)) is None:
        return
    rows = itertools.chain([first], rows)
    is_numbered = asked.inputs and all(one.isdecimal() for one in [*asked.inputs, asked.label or "1"])
    (start, header), (inputs, label) = (
        (first, _numbered(path, first, wanted)) if is_numbered else _header(path, rows, wanted)
    )
    last = max(*inputs, label or 0)
    for line, cells in rows:
        if not is_numbered and cells == header:  # as files that were joined have
            continue
        if len(cells) <= last or any(cells[len(header) :]):
            raise ValueError(
                f"{path}, line {line}, has {len(cells)} cells where line {start} has {len(header)}; put a "
                "text that holds the separator or a line break in double quotes"
            )
        yield Record(tuple(cells[at] for at in inputs), None if label is None else cells[label], path, line)


def _header(path: Path, rows: Iterator[Row], wanted: Wanted) -> tuple[Row, tuple[list[int], int | None]]:
    """It may follow a title. `rows` goes on after it."""
    passed = []
    for row in itertools.islice(rows, _LONGEST_TITLE):
        if found := columns_in(row[1], wanted, path):
            return row, found
        passed.append(row[1])
    raise no_columns(path, max(passed, key=lambda cells: sum(map(bool, cells))), wanted)


def _numbered(path: Path, first: Row, wanted: Wanted) -> tuple[list[int], int | None]:
    (line, cells), asked = first, wanted.columns
    positions = [int(one) - 1 for one in filter(None, [*asked.inputs, asked.label])]
    if not all(0 <= at < len(cells) for at in positions):
        raise ValueError(f"{path}, line {line}, has the columns 1 to {len(cells)}; choose among those")
    if all(plain(cells[at]) in KNOWN or cells[at] == str(at) for at in positions[: len(asked.inputs)]):
        raise ValueError(f"{path} starts with the header {cells}; give its columns by name, or remove it")
    if wanted.needs_labels and asked.label is None:
        raise ValueError(f"this metric needs labels; give the number of the --label-column in {path}")
    return positions[: len(asked.inputs)], None if asked.label is None else positions[-1]


def rows_of(path: Path) -> Iterator[Row]:
    """Those that are not empty."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    head = list(itertools.islice(lines_of(path), _LOOKED_AT))
    declared = _DECLARATION.fullmatch(head[0]) if head else None
    separator = declared[1] if declared else _separator(head, "," if path.suffix.lower() == ".csv" else "\t")

    def parsed(is_quoted: bool) -> Iterator[Row]:
        lines = itertools.chain(
            ["\n"] * bool(declared), itertools.islice(lines_of(path), bool(declared), None)
        )
        return _parsed(path, lines, separator, is_quoted)

    # Spreadsheets quote the cells of a TSV file, while in data sets a quotation mark is plain text. There, a
    # stray one either breaks the syntax, or seems to put whole rows in one cell.
    with contextlib.suppress(ValueError):
        cells = (cell for _, row in parsed(True) for cell in row)
        if separator != "\t" or not any("\t" in cell and "\n" in cell for cell in cells):
            return parsed(True)
    return parsed(False)


def _parsed(path: Path, lines: Iterable[str], separator: str, is_quoted: bool) -> Iterator[Row]:
    quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
    start = 1
    try:
        for cells in reader:
            if any(cells := [one.strip() for one in cells]):
                yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {start}, is not valid CSV ({error}); close its quotes, and double any in a text"
        ) from None


def _separator(head: list[str], usual: str) -> str:
    """The one that splits most lines alike. Texts hold commas and semicolons too, but not so regularly."""

    def regularity(separator: str) -> tuple[float, bool, int]:
        quoting: Any = csv.QUOTE_NONE if separator == "\t" else csv.QUOTE_MINIMAL
        rows = csv.reader(head, delimiter=separator, quoting=quoting, skipinitialspace=True)
        widths = [len(cells) for cells in rows if any(cells)]
        width, times = next(iter(Counter(one for one in widths if one > 1).most_common()), (1, 0))
        return times / (len(widths) or 1), separator == "\t", width

    first = next((line.strip().strip('"') for line in head if line.strip()), "")
    best = max(",;\t|", key=regularity)
    return usual if plain(first) in KNOWN or regularity(best)[0] <= 0.5 else best
