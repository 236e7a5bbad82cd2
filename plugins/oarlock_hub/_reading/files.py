"""The records that a task takes from a file or a folder."""

from __future__ import annotations

from typing import TYPE_CHECKING

import attrs

from oarlock_hub import _serving
from oarlock_hub._images import suffixes
from oarlock_hub._reading import headings
from oarlock_hub._reading.folders import folder_records
from oarlock_hub._reading.lines import json_records, text_records
from oarlock_hub._reading.records import Columns, Record, Wanted
from oarlock_hub._reading.tables import rows_of, table_records

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from pathlib import Path

    from oarlock_hub._serving import Serving

_JSON, _TABLES, _TEXT = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv", ".tab"), (".txt", ".text", "")
SUFFIXES = (*_JSON, *_TABLES, *_TEXT)

_USUAL = {
    _serving.EMBEDDINGS: headings.PAIRS + headings.TEXTS,
    _serving.TEXT_CLASSIFICATION: headings.PAIRS + headings.TEXTS,
    _serving.RERANKING: headings.PAIRS + headings.QUERIES + headings.TEXTS,
    _serving.QUESTION_ANSWERING: headings.QUESTIONS,
    _serving.IMAGE_CLASSIFICATION: headings.IMAGES,
    _serving.IMAGE_EMBEDDINGS: headings.IMAGES,
}


def input_counts(task: str) -> tuple[int, ...]:
    return tuple(sorted(set(map(len, _USUAL.get(task, headings.TEXTS)))))


def read_records(
    path: Path, serving: Serving, columns: Columns, needs_labels: bool = False
) -> Iterable[Record]:
    """A text file is read as the records are taken."""
    wanted = Wanted(
        columns, input_counts(serving.task), _USUAL.get(serving.task, headings.TEXTS), needs_labels
    )
    if columns.inputs and len(columns.inputs) not in wanted.counts:
        raise ValueError(
            f"a model for {serving.task} takes {wanted.counts[0]} columns, not {list(columns.inputs)}"
        )
    if serving.image is not None:
        return _image_records(path, wanted)
    if path.is_dir():
        raise ValueError(f"{path} is a folder, but a model for {serving.task} takes texts; give a file")
    return _file_records(path, wanted)


def _file_records(path: Path, wanted: Wanted) -> Iterator[Record]:
    if (suffix := path.suffix.lower()) not in SUFFIXES:
        raise ValueError(f"{path} is of no kind that is known; save it as .txt, .csv, .tsv or .jsonl")
    if suffix in _JSON:
        return json_records(path, wanted)
    if suffix in _TABLES or wanted.columns != Columns() or wanted.needs_labels or 1 not in wanted.counts:
        if not path.is_file():
            raise ValueError(f"a table is read more than once, which {path} cannot be; save it as a file")
        return table_records(path, wanted)
    return text_records(path)


def _image_records(path: Path, wanted: Wanted) -> Iterable[Record]:
    if not path.is_dir():
        return [Record((path,), None, path)] if path.suffix.lower() in suffixes() else _listed(path, wanted)
    records = folder_records(path, SUFFIXES)
    lacks_labels = wanted.needs_labels and any(one.label is None for one in records)
    tables = sorted(one for one in path.iterdir() if one.suffix.lower() in (*_TABLES, ".jsonl"))
    tables = [one for one in tables if not one.name.startswith(".")]
    if not (wanted.columns != Columns() or lacks_labels or (wanted.needs_labels and len(tables) == 1)):
        return records
    if len(tables) != 1:
        raise ValueError(
            f"the labels of the images in {path} are unknown, as it has {len(tables)} tables; put each class "
            "in a subfolder, or give a table of file names and labels in place of the folder"
        )
    return _listed(tables[0], wanted)


def _listed(table: Path, wanted: Wanted) -> Iterator[Record]:
    """Images by their paths from the table's folder. A first row that names an image is no header."""
    if table.suffix.lower() in _TABLES and not wanted.columns.inputs:
        _, cells = next(rows_of(table), (0, []))
        names = [at for at, one in enumerate(cells, 1) if one.lower().endswith(tuple(suffixes()))]
        if len(names) == 1:
            other = 3 - names[0] if len(cells) == 2 and wanted.needs_labels else None
            wanted = attrs.evolve(wanted, columns=Columns(names, wanted.columns.label or other))
    for record in _file_records(table, wanted):
        yield attrs.evolve(record, inputs=(table.parent / record.inputs[0].replace("\\", "/"),))
