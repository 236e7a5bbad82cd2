"""Telling whether a trace still stands for its function."""

from __future__ import annotations

import dis
import functools
from typing import TYPE_CHECKING, Any

from oarlock._kernel.autograd.hooks import HookList
from oarlock._kernel.jit.nests import PLAIN, Same
from oarlock._kernel.jit.watching import MISSING, WatchedLayer
from oarlock._kernel.layer import Layer
from oarlock._kernel.state import process
from oarlock._kernel.static.traces import depends_on
from oarlock._kernel.tensor import Parameter, Tensor

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Mapping, Sequence
    from types import CodeType

    from oarlock._kernel.static.traces import Trace


def _mark(item: object) -> object:
    if isinstance(item, HookList):
        return tuple(item.hooks) or Same(MISSING)
    return (type(item), item) if isinstance(item, PLAIN) else Same(item)


def _fingerprint(attributes: Mapping[str, Any], names: Sequence[str]) -> list[object]:
    marks = [_mark(attributes.get(name, True if name == "training" else MISSING)) for name in names]
    if "__dict__" in names:  # which is how a layer finds its members
        marks += [(name, Same(one)) for name, one in attributes.items() if isinstance(one, Layer | Parameter)]
    return marks


def is_tally(watch: WatchedLayer, name: str) -> bool:
    """Whether an attribute is a number that is only counted up, as by `self.calls += 1`."""
    old, new = watch.before.get(name), watch.attributes.get(name)
    return watch.reads[name] == 1 and type(old) is type(new) is int and new == watch.before[name] + 1


class Guards:
    """The layers' attributes that were read, which tensors are trained, and what `depends_on` was given."""

    def __init__(self, trace: Trace) -> None:
        self._reads = trace.guards
        self._layers = []
        for watch in trace.layers.values():
            if watch.before:
                names = [name for name in watch.read_first if not is_tally(watch, name)]
                self._layers.append((watch.attributes, names, _fingerprint(watch.before, names)))
        self._layers_checked = 0
        self._storages = [storage for storage in trace.program._captured if not storage.is_abandoned]
        self._tensors = list(trace.program._variables.values())
        self._frozen = [tensor.stop_gradient for tensor in self._tensors]

    def hold(self) -> bool:
        if self._layers_checked != (stamp := process.layer_stamp):
            if any(_fingerprint(attributes, names) != then for attributes, names, then in self._layers):
                return False
            if any(storage.is_abandoned for storage in self._storages):
                return False
            self._layers_checked = stamp
        for read, then in self._reads:
            if read() != then:
                return False
        return [tensor.stop_gradient for tensor in self._tensors] == self._frozen


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if hasattr(constant, "co_code"):
            yield from _instructions(constant)


def depend_on_outer_variables(function: Callable[..., Any]) -> None:
    """Guard the globals and closure variables that `function` itself reads, and never sets."""
    function = getattr(function, "__func__", function)
    if not hasattr(function, "__code__"):
        return
    code = function.__code__
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    read = {one.argval for one in dis.get_instructions(code) if one.opname in ("LOAD_GLOBAL", "LOAD_DEREF")}
    read -= {one.argval for one in _instructions(code) if one.opname in ("STORE_GLOBAL", "STORE_DEREF")}

    def current(name: str) -> object:
        try:
            return cells[name].cell_contents if name in cells else function.__globals__.get(name, MISSING)
        except ValueError:  # an empty cell
            return MISSING

    for name in read - set(code.co_cellvars):
        if isinstance(current(name), (*PLAIN, Tensor, Layer)):
            depends_on(functools.partial(lambda name: _mark(current(name)), name))
