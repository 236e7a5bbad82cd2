"""Finding the wanted columns among a table's headings, or an object's keys."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Sequence
    from pathlib import Path

    from oarlock_hub._reading.records import Wanted

TEXTS = tuple((name,) for name in ("text", "sentence"))
PAIRS = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("query", "document"),
    ("query", "passage"),
)
QUERIES = (("query", "text"),)  # for other tasks, such a query only says where the text was found
QUESTIONS = (("question", "context"),)
IMAGES = tuple((name,) for name in ("file_name", "filename", "file", "path", "image"))
LABELS = ("label", "labels", "score", "class")
KNOWN = {*LABELS, *(name for names in (*TEXTS, *PAIRS, *QUESTIONS, *IMAGES) for name in names)}


def plain(heading: str) -> str:
    return " ".join(heading.split()).casefold()


def columns_in(headings: Sequence[str], wanted: Wanted, path: Path) -> tuple[list[int], int | None] | None:
    """The positions of the inputs and of any label, if these headings have them."""

    def position(name: str) -> int | None:
        found = [at for at, one in enumerate(headings) if one == name]
        found = found or [at for at, one in enumerate(headings) if plain(one) == plain(name)]
        if len(found) > 1:
            raise ValueError(f"{path} has {len(found)} columns called {name!r}; rename all but one")
        return found[0] if found else None

    asked = wanted.columns
    for names in [asked.inputs] if asked.inputs else wanted.usual:
        if len(inputs := [at for at in map(position, names) if at is not None]) == len(names):
            labels = (asked.label,) if asked.label else LABELS * wanted.needs_labels
            label = next((at for at in map(position, labels) if at is not None), None)
            return None if labels and label is None else (inputs, label)
    return None


def no_columns(path: Path, first: Sequence[str], wanted: Wanted) -> ValueError:
    asked = wanted.columns
    parts = [list(asked.inputs) or f"one with a usual name, such as {min(wanted.usual, key=len)[0]!r}"]
    if asked.label or wanted.needs_labels:
        parts.append(f"for the labels {asked.label or LABELS[0]!r}")
    option = "--image-column" if wanted.usual == IMAGES else "--text-column"
    return ValueError(
        f"{path} lacks a column that is needed ({', and '.join(map(str, parts))}): it starts with "
        f"{[one[:30] for one in first[:12]]}. Name them with {option}"
        f"{' (twice for pairs)' * (2 in wanted.counts)} and any --label-column, or give their numbers from 1 "
        "if there is no header"
    )
