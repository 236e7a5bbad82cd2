"""Records' labels as numbers: a class's index, or a score."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from typing import TYPE_CHECKING

from oarlock_hub import _serving
from oarlock_hub._reading.headings import plain

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock_hub._reading.records import Record
    from oarlock_hub._serving import Serving

_BY_POSITION = (_serving.TOKEN_CLASSIFICATION, _serving.QUESTION_ANSWERING, _serving.TEXT_GENERATION)
_NAMES_SHOWN = 6


def label_numbers(records: Sequence[Record], serving: Serving) -> list[float]:
    if serving.task in _BY_POSITION:
        raise ValueError(
            f"a model for {serving.task} has a label for each token, which a table cannot give; use a metric "
            "without labels, or an .npz file"
        )
    classes = serving.labels if len(serving.labels) > 1 else []
    whole, synonyms = defaultdict(set), defaultdict(set)
    for index, name in enumerate(classes):
        whole[_spelling(name)].add(index)
        for part in name.split(","):  # as ImageNet's classes have
            synonyms[_spelling(part)].add(index)
    indices = synonyms | whole
    if all(_spelling(one.label) in indices for one in records) or not all(map(_is_number, records)):
        return [_index(one, indices, classes) if classes else _number(one) for one in records]
    numbers = list(map(_number, records))
    for record, number in zip(records, numbers, strict=True):
        if classes and number not in range(len(classes)):
            raise ValueError(
                f"{record.place} has the label {record.label}, but the classes are 0 to {len(classes) - 1}"
            )
    return numbers


def _spelling(name: object) -> str:
    return plain(str(name).replace("_", " "))


def _index(record: Record, indices: dict[str, set[int]], classes: list[str]) -> int:
    if len(found := indices.get(_spelling(record.label), set())) != 1:
        fault = f"which fits the classes {sorted(found)}" if found else "which is not one of the model's"
        raise ValueError(
            f"{record.place} has the label {record.label!r}, {fault}; give every label as a name, such as "
            f"{classes[:_NAMES_SHOWN]}, or every one as an index from 0"
        )
    return min(found)


def _is_number(record: Record) -> bool:
    with contextlib.suppress(TypeError, ValueError):
        return math.isfinite(float(record.label))
    return False


def _number(record: Record) -> float:
    if not _is_number(record):
        raise ValueError(f"{record.place} has the label {record.label!r}; write a number, such as 3.5")
    return float(record.label)
