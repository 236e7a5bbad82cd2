"""Classes from the Python files that a config names."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
import traceback
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def noting_the_line(path: Path) -> Iterator[None]:
    """The command shows bad input without a traceback, so an error must say where in `path` it arose."""
    try:
        yield
    except Exception as error:
        frames = [
            one for one in traceback.extract_tb(error.__traceback__) if Path(one.filename) == path.resolve()
        ]
        if frames:
            error.add_note(f"raised at {path}, line {frames[-1].lineno}")
        raise


class UserFiles:
    """Each file runs once, under a name of its own, so that two `model.py` do not collide."""

    def __init__(self) -> None:
        self._modules: dict[Path, Any] = {}

    def load_class(self, path: Path, name: str) -> Any:
        if path.resolve() not in self._modules:
            self._modules[path.resolve()] = _imported(path)
        module = self._modules[path.resolve()]
        if not isinstance(found := getattr(module, name, None), type):
            own = [
                k for k, v in vars(module).items() if isinstance(v, type) and v.__module__ == module.__name__
            ]
            raise ValueError(f"{path} must define a class {name}; it defines {own or 'none'}")
        return found


def _imported(path: Path) -> Any:
    name = f"{path.stem}_{zlib.crc32(bytes(path.resolve())):08x}"
    spec = importlib.util.spec_from_file_location(name, path.resolve())
    if spec is None or not path.is_file():
        raise ValueError(f"there is no Python file {path}; paths start at the working directory")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, folder := str(path.resolve().parent))  # for the files beside it
    try:
        with noting_the_line(path):
            # From the source, since cached bytecode misses an edit of the same length within a second.
            exec(compile(path.read_bytes(), path.resolve(), "exec", dont_inherit=True), vars(module))
    finally:
        sys.path.remove(folder)
    return module
