"""A folder for exported files."""

from __future__ import annotations

import shutil
import tempfile
import weakref
from pathlib import Path


def scratch_folder(owner: object) -> Path:
    """It is deleted with `owner`, or at exit."""
    folder = tempfile.mkdtemp(prefix="oarlock-")
    weakref.finalize(owner, shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
