"""Noting which attributes of which layers a traced function reads and sets."""

from __future__ import annotations

from collections import Counter
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from oarlock._kernel.layer import Layer
from oarlock._kernel.state import lock, thread

if TYPE_CHECKING:
    from collections.abc import Iterator

MISSING = object()

_watchers: list[object] = []  # one for each trace in progress, in any thread


class WatchedLayer:
    """One layer's attributes as the function found them, and what it has done with them."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.attributes: dict[str, Any] = object.__getattribute__(layer, "__dict__")
        self.before = dict(self.attributes)  # empty if the function itself makes the layer
        self.reads: Counter[str] = Counter()
        self.read_first: set[str] = set()  # before any write
        self.written: set[str] = set()


def watched(layer: Layer) -> WatchedLayer | None:
    trace = thread.trace
    if trace is None:
        return None
    if id(layer) not in trace.layers:
        trace.layers[id(layer)] = WatchedLayer(layer)
    return trace.layers[id(layer)]


def _get_attribute(layer: Layer, name: str) -> Any:
    if (watch := watched(layer)) is not None:
        watch.reads[name] += 1
        if name not in watch.written:
            watch.read_first.add(name)
    return object.__getattribute__(layer, name)


@contextmanager
def watching_layers() -> Iterator[None]:
    """Layers get a `__getattribute__` only for the time of a trace, since it would slow eager mode."""
    with lock:
        _watchers.append(None)
        Layer.__getattribute__ = _get_attribute  # type: ignore[assignment,method-assign]
    try:
        yield
    finally:
        with lock:
            _watchers.pop()
            if not _watchers:
                del Layer.__getattribute__
