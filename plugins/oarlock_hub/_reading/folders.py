"""The images in a folder, labelled by its subfolders or by a table."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from oarlock_hub._images import suffixes
from oarlock_hub._reading.records import Record

if TYPE_CHECKING:
    from collections.abc import Collection, Iterator

_CLUTTER = ("__MACOSX", "Thumbs.db", "desktop.ini")
_NAMES_SHOWN = 3


def folder_records(folder: Path, tables: Collection[str]) -> list[Record]:
    """In the order of their paths. Files with the suffixes in `tables` are passed over."""
    known, files = suffixes(), sorted(_files(folder))
    if others := [
        one for one in files if one.suffix.lower() not in known and one.suffix.lower() not in tables
    ]:
        names = [str(one.relative_to(folder)) for one in others[:_NAMES_SHOWN]]
        warnings.warn(
            f"{len(others)} files in {folder} are of no known kind of image, and are left out: {names}",
            stacklevel=2,
        )
    return [
        Record((one,), None if one.parent == folder else one.relative_to(folder).parts[0], one)
        for one in files
        if one.suffix.lower() in known
    ]


def _files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # a link back up
        return
    for entry in os.scandir(folder):
        if not entry.name.startswith(".") and entry.name not in _CLUTTER:
            yield from _files(Path(entry), (*above, real)) if entry.is_dir() else [Path(entry)]
