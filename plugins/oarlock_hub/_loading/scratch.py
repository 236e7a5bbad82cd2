"""A folder for exported files."""

from __future__ import annotations

import shutil
import tempfile
import weakref
from pathlib import Path


class Scratch:
    """`path` is deleted with this object, or at exit."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="oarlock-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)
