"""Telling the author of a script in which one import of real Paddle was left unchanged.

Paddle is never imported. Until something else has done that, each check here is one look at `sys.modules`.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import re
import sys
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from types import TracebackType

_THEIRS, _OURS = "paddle", "oarlock"
_MIXED = "this script mixes real Paddle with oarlock"
_REMEDY = (
    "`import oarlock as paddle` does not change the other imports: write `import oarlock.nn as nn` for "
    "`import paddle.nn as nn`, `from oarlock.io import ...` for `from paddle.io import ...`, and so on. To "
    "pass values between the two on purpose, use .numpy() and to_tensor"
)
_PLAIN_DATA = ("Dataset", "Sampler")  # these give arrays and numbers, which suit either library
_ITEMS_SEEN = 8  # of a container
# Paddle's functions in C++ leave no frame, and tell only the name of the class that they were given.
_REFUSED_IN_CPP = re.compile(
    r"(got|received) (type )?'?(Tensor|Parameter|CPUPlace)\b(?s:.*)paddle/fluid/pybind"
)


def _is_loaded() -> bool:
    return _THEIRS in sys.modules


def _library(module: object) -> str:
    """A plugin counts as oarlock."""
    package = str(module).partition(".")[0]
    return _OURS if package.startswith(f"{_OURS}_") else package


def _classes(item: object, library: str) -> list[str]:
    """The names of its classes that are from `library`, the nearest first."""
    return [kind.__name__ for kind in type(item).__mro__ if _library(kind.__module__) == library]


def _within(items: Iterable[object], depth: int = 2) -> Iterator[object]:
    for item in items:
        yield item
        if depth and isinstance(item, list | tuple | dict):
            members = item.values() if isinstance(item, dict) else item
            yield from _within(itertools.islice(members, _ITEMS_SEEN), depth - 1)


def _first_from(library: str, items: Iterable[object]) -> str | None:
    for names in (_classes(item, library) for item in _within(items)):
        if names and (names[-1] not in _PLAIN_DATA or "IterableDataset" in names):
            return names[0]
    return None


def _message(name: str, owner: str) -> str:
    giver, taker = ("real Paddle's", _OURS) if owner == _THEIRS else ("oarlock's", "real Paddle")
    return f"{_MIXED}: {giver} {name} was given to {taker}. {_REMEDY}"


def refuse_real_paddle(*items: object, kinds: Iterable[str] | None = None) -> None:
    """Raise a `TypeError` if one of `items` is real Paddle's, or holds something that is.

    With `kinds`, only for an item that is itself of a class with one of these names.
    """
    if not _is_loaded():
        return
    if kinds is not None:
        items = tuple(item for item in items if set(kinds).intersection(_classes(item, _THEIRS)))
    if name := _first_from(_THEIRS, items):
        raise TypeError(_message(name, _THEIRS))


def refuse_real_paddle_owner() -> None:
    """For a new parameter. A real Paddle layer would keep it, or its layer, without ever training it."""
    frame = inspect.currentframe() if _is_loaded() else None
    while frame is not None:
        code = frame.f_code
        owner = (
            frame.f_locals.get(code.co_varnames[0])
            if code.co_name == "__init__" and code.co_argcount
            else None
        )
        if "Layer" in _classes(owner, _THEIRS):
            raise TypeError(
                f"{_MIXED}: {type(owner).__name__} is a real Paddle Layer, and would not train the oarlock "
                f"parameters that it makes. {_REMEDY}"
            )
        frame = frame.f_back


def given_to_real_paddle(name: str) -> TypeError:
    """The error for a call that only real Paddle makes."""
    return TypeError(_message(name, _OURS))


def _diagnosis(error: BaseException) -> str | None:
    """Whether the code of one library failed while it held an object of the other."""
    if not _is_loaded() or not isinstance(error, Exception) or _MIXED in str(error):
        return None
    frames, stack = [], error.__traceback__
    while stack is not None:
        frames.append(stack.tb_frame)
        stack = stack.tb_next
    libraries = [_library(frame.f_globals.get("__name__")) for frame in frames]
    for frame, library in zip(frames[::-1], libraries[::-1], strict=True):
        other = {_OURS: _THEIRS, _THEIRS: _OURS}.get(library)
        if other and (name := _first_from(other, frame.f_locals.values())):
            return _message(name, other)
    if (_THEIRS, _OURS) in itertools.pairwise(libraries):  # it has called a method of ours
        return _message(_first_from(_OURS, frames[-1].f_locals.values()) or "object", _OURS)
    refused = _REFUSED_IN_CPP.search(str(error))
    return refused and _message(refused[3], _OURS)


def explain_real_paddle(error: Exception) -> None:
    """While handling `error`: raise a clearer one, if a mix of the two libraries is behind it."""
    if message := _diagnosis(error):
        raise TypeError(message) from error


def _add_note(error: BaseException | None) -> None:
    if error is not None and (message := _diagnosis(error)):
        error.add_note(message)


@functools.cache
def _wrap_exception_hooks() -> None:
    """Where a script hands our objects to real Paddle, no code of ours runs until the error is printed."""
    of_main, of_threads = sys.excepthook, threading.excepthook

    def in_main(kind: type[BaseException], error: BaseException, stack: TracebackType | None) -> None:
        _add_note(error)
        of_main(kind, error, stack)

    def in_thread(arguments: threading.ExceptHookArgs) -> None:  # such as that of Paddle's DataLoader
        _add_note(arguments.exc_value)
        of_threads(arguments)

    sys.excepthook, threading.excepthook = in_main, in_thread


class _ImportWatcher:
    """Finds nothing. A process without Paddle keeps its exception hooks as they are."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == _THEIRS:
            _wrap_exception_hooks()


if _is_loaded():
    _wrap_exception_hooks()
else:
    sys.meta_path.insert(0, _ImportWatcher())
