"""The lines of a UTF-8 file, and the records of one with a text or a JSON object on each."""

from __future__ import annotations

import itertools
import json
import re
from typing import TYPE_CHECKING, Any

from oarlock_hub._reading.headings import columns_in, no_columns
from oarlock_hub._reading.records import Record

if TYPE_CHECKING:
    from collections.abc import Iterator
    from pathlib import Path

    from oarlock_hub._reading.records import Wanted

_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_LOOKED_AT = 20


def lines_of(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            if _NOT_TEXT.search(line):
                raise ValueError(
                    f"{path}, line {number}, is not UTF-8 text, or has a NUL; save the file as UTF-8 (in a "
                    'spreadsheet, as "CSV UTF-8"), and unpack it if it is compressed'
                )
            yield line.removeprefix("\ufeff")  # as files that were joined have


def _filled(path: Path) -> Iterator[tuple[int, str]]:
    return ((number, line.strip()) for number, line in enumerate(lines_of(path), 1) if line.strip())


def text_records(path: Path) -> Iterator[Record]:
    lines = _filled(path)
    first = list(itertools.islice(lines, _LOOKED_AT))
    tabs = {line.count("\t") for _, line in first}
    if len(first) > 1 and len(tabs) == 1 and 0 not in tabs:
        raise ValueError(f"{path} looks like a table, with tabs on every line; choose its --text-column")
    if len(first) > 1 and all(line.startswith('{"') and line.endswith("}") for _, line in first):
        raise ValueError(f"{path} looks like JSON Lines; end its name in .jsonl")
    return (Record((line,), None, path, number) for number, line in itertools.chain(first, lines))


def json_records(path: Path, wanted: Wanted) -> Iterator[Record]:
    keys: tuple[list[str], str | None] | None = None
    for number, line in _filled(path):
        item = _parsed(line, f"{path}, line {number}")
        if not isinstance(item, dict):  # a bare text, or a list of cells
            item = {str(at): one for at, one in enumerate(item if isinstance(item, list) else [item], 1)}
            if not wanted.columns.inputs and len(item) in wanted.counts:
                keys = keys or (list(item), wanted.columns.label)
        if keys is None:
            if (found := columns_in(names := list(item), wanted, path)) is None:
                raise no_columns(path, names, wanted)
            keys = [names[at] for at in found[0]], None if found[1] is None else names[found[1]]
        for key in keys[0]:
            if not isinstance(item.get(key), str):
                raise ValueError(
                    f"{path}, line {number}, needs a string as {key!r}, not {item.get(key)!r:.40}"
                )
        yield Record(tuple(item[key] for key in keys[0]), item.get(keys[1]), path, number)


def _parsed(line: str, place: str) -> Any:
    try:
        item = json.loads(line)
        json.dumps(item, ensure_ascii=False).encode()  # half a surrogate pair is no text
    except (RecursionError, ValueError) as error:
        raise ValueError(f"{place}, is not valid JSON ({error}); put one whole object on each line") from None
    if isinstance(item, list) and any(isinstance(one, dict) for one in item):
        raise ValueError(f"{place}, is a list of objects; put each object on a line of its own")
    return item
