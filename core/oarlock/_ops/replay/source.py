"""Turning generated source into a function."""

from __future__ import annotations

import functools
import textwrap
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping


def generated(source: str, bound: Mapping[str, object]) -> Callable[..., Any]:
    """The function `run` that `source` defines. It finds the objects in `bound` by their names."""
    return _factory(source, tuple(bound))(*bound.values())


@functools.lru_cache(1024)
def _factory(source: str, names: tuple[str, ...]) -> Callable[..., Callable[..., Any]]:
    """A source holds no shapes or numbers, so new ones compile nothing."""
    namespace: dict[str, Any] = {"__name__": __name__}
    whole = f"def bind({', '.join(names)}):\n{textwrap.indent(source, '    ')}\n    return run"
    exec(compile(whole, "<oarlock replay>", "exec"), namespace)
    factory: Callable[..., Callable[..., Any]] = namespace["bind"]
    return factory
