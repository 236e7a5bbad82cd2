"""Running a compiled segment: its memory, and keeping its commands pointed at the right arrays."""

from __future__ import annotations

import bisect
import math
import weakref
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from oarlock.extension import resolve
from oarlock_native import _machine
from oarlock_native._builder import THREAD_SCRATCH_BYTES
from oarlock_native._commands import Commands
from oarlock_native._lowering import Lowering, Step, Temporary
from oarlock_native._memory import address_of, aligned_bytes, aligned_copy
from oarlock_native._pool import get_pool

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from numpy.typing import NDArray

    from oarlock.extension import Segment, Storage, Value

    _Declared = tuple[Value, tuple[int, ...], np.dtype[Any]]


@attrs.frozen(eq=False)
class Blueprint:
    """A segment with its sizes known."""

    segment: Segment
    steps: Sequence[Step]
    sizes: Mapping[str, int]
    constants: Mapping[Value, Any]
    owners: Mapping[Value, Value]  # for each view, the value whose memory it is
    fresh: Sequence[Value]  # results that get new memory on every run
    offsets: Mapping[Value, int]  # where the other results are, in `internal_bytes`
    internal_bytes: int
    weights: set[Value]  # variables whose values decide the kernel or are packed

    def shape(self, value: Value) -> tuple[int, ...]:
        shape: tuple[int, ...] = resolve(value.spec.shape, self.sizes)
        return shape

    def declared(self, value: Value) -> _Declared:
        return value, self.shape(value), value.spec.dtype


def _as_declared(given: Any, declared: _Declared) -> NDArray[Any]:
    """Generated code trusts the shape rules, so another plugin's kernel must not hand it anything else."""
    value, shape, dtype = declared
    array = np.asarray(given, order="C")
    if array.shape != shape or array.dtype != dtype:
        raise TypeError(
            f"a kernel made {value.name} ({value.origin}) {array.dtype}{list(array.shape)}, but its op's "
            f"shape rule says {dtype}{list(shape)}; correct one of the two"
        )
    return array


class Workspace:
    """The memory of one call in progress, and the frames that point into it."""

    def __init__(self) -> None:
        self.memory = aligned_bytes(0)
        self.frames: weakref.WeakKeyDictionary[Runner, Frame] = weakref.WeakKeyDictionary()

    def reserve(self, size: int) -> NDArray[np.uint8]:
        if size > len(self.memory):
            self.frames.clear()
            self.memory = aligned_bytes(size)
        return self.memory


@attrs.frozen(eq=False)
class Runner:
    """Threads that call at the same time each take a workspace of their own."""

    blueprint: Blueprint
    idle: list[Workspace]

    def __call__(self, inputs: Sequence[Any], state: Mapping[Value, Storage]) -> list[NDArray[Any]]:
        try:
            workspace = self.idle.pop()
        except IndexError:
            workspace = Workspace()
        try:
            frame = workspace.frames.get(self)
            if frame is None or not frame.refresh(state):
                frame = workspace.frames[self] = Frame(self.blueprint, state, workspace)
            return frame.run(inputs)
        finally:
            self.idle.append(workspace)


class Frame:
    """The commands of a segment, for one set of sizes, one scope and one workspace."""

    def __init__(self, blueprint: Blueprint, state: Mapping[Value, Storage], workspace: Workspace) -> None:
        segment = blueprint.segment
        self._blueprint = blueprint
        self._state: Mapping[Value, Storage] | None = state
        variables = dict.fromkeys(v for node in segment.nodes for v in node.inputs if v.kind == "state")
        self._mutable = [state[value] for value in variables if value in segment.mutable]
        self._written = [state[value] for value in {node.assigned for node in segment.nodes} if value]
        self._packed = [(state[value], state[value].version) for value in blueprint.weights - segment.mutable]
        self._take_ownership()

        lowering = Lowering(_machine.host(), get_pool().threads, blueprint.sizes, state, segment.mutable)
        launches, temporary_bytes = [], 0
        for step in blueprint.steps:
            lowering.temporary_bytes = 0
            launches.append(step.launches(lowering))
            temporary_bytes = max(temporary_bytes, lowering.temporary_bytes)
        self._commands = commands = Commands(launches)
        for view, owner in blueprint.owners.items():
            commands.places[owner] += commands.places.pop(view, [])

        memory = workspace.reserve(THREAD_SCRATCH_BYTES + blueprint.internal_bytes + temporary_bytes)
        self._scratch, self._internal = address_of(memory), memory[THREAD_SCRATCH_BYTES:]
        for value, offset in blueprint.offsets.items():
            commands.point(value, self._scratch + THREAD_SCRATCH_BYTES + offset)
        for argument in commands.places:
            if isinstance(argument, Temporary):
                commands.point(
                    argument, address_of(self._internal) + blueprint.internal_bytes + argument.offset
                )

        self._lasting: dict[Value, NDArray[Any]] = {}
        self._seen: list[list[Any]] = [[value, state[value], state[value].array] for value in variables]
        for value, array in [*blueprint.constants.items(), *((v, state[v].array) for v in variables)]:
            self._point(value, array)
        # The arrays that are new on every run are kept in a list: the inputs, and then the fresh results.
        self._passing = {value: index for index, value in enumerate([*segment.inputs, *blueprint.fresh])}
        self._passing_places = [(index, commands.places[value]) for value, index in self._passing.items()]
        self._input_specs = [blueprint.declared(value) for value in segment.inputs]
        self._fresh = [(blueprint.shape(value), value.spec.dtype) for value in blueprint.fresh]
        self._outputs = [(value, self._passing.get(value)) for value in segment.outputs]

    def _take_ownership(self) -> None:
        """Updates happen in place, so a variable that the plan changes needs an array that is its alone."""
        for storage in self._mutable:
            if not storage.exclusive:
                storage.array = aligned_copy(np.asarray(storage.array))
                storage.exclusive = True

    def _point(self, value: Value, array: Any) -> None:
        self._lasting[value] = contiguous = _as_declared(array, self._blueprint.declared(value))
        self._commands.point(value, address_of(contiguous))

    def refresh(self, state: Mapping[Value, Storage]) -> bool:
        """Follow the variables that have new arrays. False if the kernels must be chosen again."""
        if state is not self._state:
            return False
        for storage, version in self._packed:
            if storage.version != version:
                return False
        if self._mutable:
            self._take_ownership()
        for seen in self._seen:
            value, storage, array = seen
            if storage.array is not array:
                if value in self._blueprint.weights:
                    return False
                seen[2] = storage.array
                self._point(value, storage.array)
        return True

    def run(self, inputs: Sequence[Any]) -> list[NDArray[Any]]:
        commands, words = self._commands, self._commands.words
        arrays = list(map(_as_declared, inputs, self._input_specs))
        for shape, dtype in self._fresh:
            arrays.append(np.empty(shape, dtype))
        for index, places in self._passing_places:
            address = address_of(arrays[index])
            for place, offset in places:
                words[place] = address + offset
        try:
            position = 0
            while (position := commands.run(position, self._scratch)) < len(words):
                position = self._run_on_backend(position, arrays)
        finally:
            for storage in self._written:
                storage.version += 1
        return [
            self._array(value, arrays) if index is None else arrays[index] for value, index in self._outputs
        ]

    def _run_on_backend(self, position: int, arrays: Sequence[NDArray[Any]]) -> int:
        """Give a step whose kernel declined to the backend, and return where the next step starts."""
        self._state = None  # a weight may have lost its pattern, so choose again next time
        blueprint, ends = self._blueprint, self._commands.step_ends
        index = bisect.bisect_right(ends, position)
        (node,) = blueprint.steps[index].group.nodes
        kernel = blueprint.segment.backend_kernel(node, blueprint.sizes)
        (result,) = kernel(*[self._array(value, arrays) for value in node.inputs])
        self._array(node.outputs[0], arrays)[...] = result
        return ends[index]

    def _array(self, value: Value, arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
        blueprint = self._blueprint
        owner, shape = blueprint.owners.get(value, value), blueprint.shape(value)
        if owner in blueprint.offsets:
            return np.frombuffer(
                self._internal.data, value.spec.dtype, math.prod(shape), blueprint.offsets[owner]
            ).reshape(shape)
        return (arrays[self._passing[owner]] if owner in self._passing else self._lasting[owner]).reshape(
            shape
        )
