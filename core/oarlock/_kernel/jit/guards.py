"""Telling whether a trace still stands for its function."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from oarlock._kernel.autograd.hooks import HookList
from oarlock._kernel.jit.nests import PLAIN, Same
from oarlock._kernel.state import process

if TYPE_CHECKING:
    from collections.abc import Collection, Mapping

    from oarlock._kernel.layer import Layer
    from oarlock._kernel.static.traces import Trace


def _fingerprint(attributes: Mapping[str, Any], written: Collection[str]) -> dict[str, object]:
    """What the traced function itself sets counts only by its type, or no trace could be used twice."""

    def of(name: str, item: object) -> object:
        if name in written and name != "training":
            return type(item)
        if isinstance(item, HookList):
            return tuple(item.hooks) or None
        return (type(item), item) if isinstance(item, PLAIN) else Same(item)

    found = {name: of(name, item) for name, item in {"training": True, **attributes}.items()}
    return {name: one for name, one in found.items() if one is not None}


def written_attributes(layer: Layer, before: Mapping[str, Any]) -> list[str]:
    return [name for name, item in vars(layer).items() if name not in before or before[name] is not item]


class Guards:
    """The layers' modes, attributes and hooks, which tensors are trained, and what `depends_on` was given."""

    def __init__(self, trace: Trace) -> None:
        self._reads = trace.guards
        self._layers = []
        for layer, before in trace.layers.values():
            written = written_attributes(layer, before)
            self._layers.append((layer, written, _fingerprint(before, written)))
        self._layers_checked = 0
        self._tensors = list(trace.program._variables.values())
        self._frozen = [tensor.stop_gradient for tensor in self._tensors]

    def hold(self) -> bool:
        if self._layers_checked != (stamp := process.layer_stamp):
            if any(_fingerprint(vars(layer), written) != then for layer, written, then in self._layers):
                return False
            self._layers_checked = stamp
        for read, then in self._reads:
            if read() != then:
                return False
        return [tensor.stop_gradient for tensor in self._tensors] == self._frozen
