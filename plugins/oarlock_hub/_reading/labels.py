"""Records' labels as numbers: a class's index, or a score."""

from __future__ import annotations

import contextlib
import math
import re
from collections import defaultdict
from typing import TYPE_CHECKING, Any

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
    is_named = all(_spelling(one.label) in indices for one in records)
    if is_named or not all(map(_is_number, records)):
        # Among indices, it is the label that is none which the error must name.
        odd_first = sorted(records, key=_is_number)
        found = {id(one): _index(one, indices, classes) if classes else _number(one) for one in odd_first}
        return [found[id(one)] for one in records]
    numbers = list(map(_number, records))
    for record, number in zip(records, numbers, strict=True):
        if classes and number not in range(len(classes)):
            raise ValueError(
                f"{record.place} has the label {record.label}, but the classes are 0 to {len(classes) - 1}; "
                "correct it, or remove that sample"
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


def _value(label: Any) -> float:
    """NaN if it is no number. A comma before one or two digits cannot be one between thousands."""
    with contextlib.suppress(TypeError, ValueError):
        return float(re.sub(r",(?=\d{1,2}$)", ".", label) if isinstance(label, str) else label)
    return math.nan


def _is_number(record: Record) -> bool:
    return math.isfinite(_value(record.label))


def _number(record: Record) -> float:
    if not _is_number(record):
        raise ValueError(f"{record.place} has the label {record.label!r}; write a number, such as 3.5")
    return _value(record.label)
