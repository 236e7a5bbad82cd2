"""A compiled segment's commands, kept pointed at the right arrays."""

from __future__ import annotations

import bisect
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from oarlock.extension import resolve
from oarlock_native import _machine
from oarlock_native._builder import THREAD_SCRATCH_BYTES
from oarlock_native._commands import Commands
from oarlock_native._layout import in_own_layout
from oarlock_native._lowering import Lowering, Step, Temporary
from oarlock_native._memory import address_of, aligned_copy
from oarlock_native._pool import get_pool

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    from numpy.typing import NDArray

    from oarlock.extension import Segment, Storage, Value

    _Declared = tuple[Value, tuple[int, ...], np.dtype[Any]]

_WORK_IN_A_CALL = 2e8  # cycles on each thread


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
    if array.shape != shape or (array.dtype is not dtype and array.dtype != dtype):
        raise TypeError(
            f"a kernel made {value.name} ({value.origin}) {array.dtype}{list(array.shape)}, but its op's "
            f"shape rule says {dtype}{list(shape)}; correct one of the two"
        )
    return array


class Frame:
    """The commands of a segment, for one set of sizes and one scope. One thread uses it at a time."""

    def __init__(self, blueprint: Blueprint, state: Mapping[Value, Storage]) -> None:
        segment = blueprint.segment
        self._blueprint = blueprint
        self._state: Mapping[Value, Storage] | None = state
        variables = dict.fromkeys(v for node in segment.nodes for v in node.inputs if v.kind == "state")
        self._written = [state[value] for value in {node.assigned for node in segment.nodes} if value]
        self._packed = [(state[value], state[value].version) for value in blueprint.weights - segment.mutable]
        for value in segment.mutable & variables.keys():
            _take_ownership(state[value])

        self._lower(state)
        commands = self._commands
        for view, owner in blueprint.owners.items():
            commands.places[owner] += commands.places.pop(view, [])
        self._address = 0  # of the memory that the commands point into
        self._lasting: dict[Value, NDArray[Any]] = {}
        self._seen = [(state[v], state[v].array, v in segment.mutable, v) for v in variables]
        for value, array in [*blueprint.constants.items(), *((v, state[v].array) for v in variables)]:
            self._point(value, array)
        # The arrays that are new on every run are kept in a list: the inputs, and then the fresh results.
        self._passing = {value: index for index, value in enumerate([*segment.inputs, *blueprint.fresh])}
        self._passing_places = [(index, commands.places[value]) for value, index in self._passing.items()]
        self._input_specs = [blueprint.declared(value) for value in segment.inputs]
        self._fresh = [(blueprint.shape(value), value.spec.dtype) for value in blueprint.fresh]
        self._outputs = [(value, self._passing.get(value)) for value in segment.outputs]

    def _lower(self, state: Mapping[Value, Storage]) -> None:
        blueprint = self._blueprint
        lowering = Lowering(_machine.host(), get_pool().threads, blueprint.sizes, state)
        launches, pauses, temporary_bytes, has_written = [], [], 0, False
        for index, step in enumerate(blueprint.steps):
            lowering.temporary_bytes = 0
            launches.append(step.launches(lowering))
            temporary_bytes = max(temporary_bytes, lowering.temporary_bytes)
            # Python sees Ctrl-C between calls. Once an update has begun, it is finished first.
            has_written = has_written or any(node.assigned for node in step.group.nodes)
            if lowering.work > _WORK_IN_A_CALL * lowering.threads and not has_written:
                lowering.work = 0
                pauses.append(index)
        self._commands = Commands(launches)
        self._stops = [self._commands.step_ends[index] for index in (*pauses, -1)]
        self.bytes = THREAD_SCRATCH_BYTES + blueprint.internal_bytes + temporary_bytes

    def _point(self, value: Value, array: Any) -> None:
        self._lasting[value] = contiguous = _as_declared(array, self._blueprint.declared(value))
        self._commands.point(value, address_of(contiguous))

    def _move_to(self, address: int) -> None:
        commands, blueprint, start = self._commands, self._blueprint, address + THREAD_SCRATCH_BYTES
        for argument in commands.places:
            if isinstance(argument, Temporary):
                commands.point(argument, start + blueprint.internal_bytes + argument.offset)
            elif argument in blueprint.offsets:
                commands.point(argument, start + blueprint.offsets[argument])
        self._address = address

    def refresh(self, state: Mapping[Value, Storage]) -> bool:
        """Follow the variables that have new arrays. False if the kernels must be chosen again."""
        if state is not self._state:
            return False
        for storage, version in self._packed:
            if storage.version != version:
                return False
        for storage, array, is_mutable, _ in self._seen:
            if storage.array is not array or (is_mutable and not storage.exclusive):
                return self._follow()
        return True

    def _follow(self) -> bool:
        for index, (storage, array, is_mutable, value) in enumerate(self._seen):
            if value in self._blueprint.weights and storage.array is not array:
                return False
            if is_mutable:
                _take_ownership(storage)
            if storage.array is not array:
                self._point(value, storage.array)
                self._seen[index] = storage, storage.array, is_mutable, value
        return True

    def run(
        self, inputs: Sequence[Any], memory: NDArray[Any], start: int, after_step: Callable[[], None] | None
    ) -> list[NDArray[Any]]:
        """`memory` is at the address `start`, and has at least `self.bytes`."""
        if start != self._address:
            self._move_to(start)
        commands = self._commands
        words = commands.words
        arrays = [*map(_as_declared, inputs, self._input_specs)]
        for shape, dtype in self._fresh:
            arrays.append(np.empty(shape, dtype))
        for index, places in self._passing_places:
            address = address_of(arrays[index])
            for place, offset in places:
                words[place] = address + offset
        try:
            position = 0
            for stop in self._stops if after_step is None else commands.step_ends:
                while position < stop and (position := commands.run(position, stop, start)) < stop:
                    position = self._run_on_backend(position, arrays, memory)
                if after_step is not None:
                    after_step()
        finally:
            for storage in self._written:
                storage.version += 1
        results = []
        for value, at in self._outputs:
            results.append(self._array(value, arrays, memory) if at is None else arrays[at])
        return results

    def _run_on_backend(self, position: int, arrays: Sequence[NDArray[Any]], memory: NDArray[Any]) -> int:
        """Give a step whose kernel declined to the backend, and return where the next step starts."""
        self._state = None  # a weight may have lost its pattern, so choose again next time
        blueprint, ends = self._blueprint, self._commands.step_ends
        index = bisect.bisect_right(ends, position)
        group = blueprint.steps[index].group
        known = {value: self._array(value, arrays, memory) for value in group.inputs}
        for node in group.nodes:
            kernel = blueprint.segment.backend_kernel(node, blueprint.sizes)
            known[node.outputs[0]] = in_own_layout(node, kernel, [known[value] for value in node.inputs])
        for value in group.outputs:
            self._array(value, arrays, memory)[...] = known[value]
        return ends[index]

    def _array(self, value: Value, arrays: Sequence[NDArray[Any]], memory: NDArray[Any]) -> NDArray[Any]:
        blueprint = self._blueprint
        owner, shape = blueprint.owners.get(value, value), blueprint.shape(value)
        if owner in blueprint.offsets:
            return np.ndarray(
                shape, value.spec.dtype, memory, THREAD_SCRATCH_BYTES + blueprint.offsets[owner]
            )
        whole = arrays[self._passing[owner]] if owner in self._passing else self._lasting[owner]
        return whole.reshape(shape)


def _take_ownership(storage: Storage) -> None:
    """Updates happen in place, so a variable that the plan changes needs an array that is its alone."""
    if not storage.exclusive:
        storage.array = aligned_copy(np.asarray(storage.array))
        storage.exclusive = True
