"""One sample of a file, and which columns make it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import attrs

if TYPE_CHECKING:
    from collections.abc import Iterable
    from pathlib import Path


def _names(given: str | int | Iterable[str | int]) -> tuple[str, ...]:
    return (str(given),) if isinstance(given, str | int) else tuple(map(str, given))


def _name(given: str | int | None) -> str | None:
    return None if given is None else str(given)


@attrs.frozen
class Columns:
    """Each is a name in the header, or a number from 1 for a table that has none."""

    inputs: tuple[str, ...] = attrs.field(default=(), converter=_names)
    label: str | None = attrs.field(default=None, converter=_name)

    @inputs.validator
    def _at_most_a_pair(self, field: object, names: tuple[str, ...]) -> None:
        if len(names) > 2:
            raise ValueError(f"a sample is one text or a pair, but there are the text columns {list(names)}")


@attrs.frozen
class Wanted:
    """
    Attributes:
        counts: How many inputs a sample may have.
        usual: The headings that are taken for them if no column is named, the likeliest first.
    """

    columns: Columns
    counts: tuple[int, ...]
    usual: tuple[tuple[str, ...], ...]
    needs_labels: bool = False


@attrs.frozen
class Record:
    """`inputs` is a text, a pair of them, or an image. In a text file, it starts on `line`."""

    inputs: tuple[Any, ...]
    label: Any = None
    path: Path | None = None
    line: int | None = None

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.line}" if self.line else str(self.path)
