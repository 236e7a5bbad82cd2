"""A segment's commands with their sizes filled in, kept pointed at the right arrays."""

from __future__ import annotations

import bisect
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock.extension.programs import resolve
from oarlock_native._codegen.builder import THREAD_SCRATCH_BYTES
from oarlock_native._layout import in_own_layout
from oarlock_native._lowered import as_declared
from oarlock_native._lowering.formulas import value_of
from oarlock_native._runtime.memory import address_of
from oarlock_native._runtime.pool import get_pool
from oarlock_native._widening import for_the_backend

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    from numpy.typing import NDArray

    from oarlock.extension.programs import Value
    from oarlock_native._lowered import Lowered, Variables

_WORK_IN_A_CALL = 2e8  # cycles on each thread


class Frame:
    """All that a new shape costs: it only evaluates the formulas. One thread uses it at a time."""

    def __init__(self, lowered: Lowered, sizes: Mapping[str, int], constants: Mapping[Value, Any]) -> None:
        schedule, commands, self._pool = lowered.schedule, lowered.commands, get_pool()
        self.lowered, self._sizes = lowered, sizes
        self._values = values = lowered.evaluate(sizes)
        self.bytes: int = value_of(lowered.arena_bytes, values)
        self._numbers = commands.numbers.evaluate(values)
        self._words = np.empty_like(self._numbers)
        self._words_view, self._words_address = self._words.data, address_of(self._words)
        self._is_parallel = value_of(commands.most_tasks, values) > 1
        self._stops = commands.step_ends[-1:]
        if value_of(lowered.total_work, values) > (limit := _WORK_IN_A_CALL * self._pool.threads):
            calls = lowered.work.evaluate(values).cumsum() // limit
            self._stops[:0] = [commands.step_ends[index] for index in np.diff(calls, prepend=0).nonzero()[0]]

        self._constants = constants
        self._constant_arrays, self._constant_addresses = lowered.point_to_constants(constants)
        self._start = 0  # of the memory that the commands point into
        self._variables: Variables | None = None

        # The arrays that are new on every run are kept in a list: the inputs, and then the fresh results.
        offsets, distinct = self._numbers.data, resolve(schedule.shapes, sizes)
        passing = [
            (distinct[kind], value.spec.dtype, [(place, offsets[place]) for place in places], value)
            for value, kind, places in zip(
                schedule.passing, schedule.passing_shapes, lowered.passing, strict=True
            )
        ]
        self._inputs, self._fresh = (
            passing[: len(schedule.segment.inputs)],
            passing[len(schedule.segment.inputs) :],
        )

    def _arena_addresses(self, start: int) -> NDArray[np.int64]:
        return self.lowered.arena_offsets.evaluate(self._values) + (start + THREAD_SCRATCH_BYTES)

    def _point(self, start: int, variables: Variables) -> None:
        addresses, commands = variables.addresses + self._constant_addresses, self.lowered.commands
        addresses[self.lowered.arena_indices] = self._arena_addresses(start)
        np.add(self._numbers, addresses.take(commands.buffer_indices), out=self._words)
        self._start, self._variables = start, variables

    def run(
        self, inputs: Sequence[Any], memory: NDArray[Any], start: int, after_step: Callable[[], None] | None
    ) -> list[NDArray[Any]]:
        """`memory` is at the address `start`, and has at least `self.bytes`."""
        lowered, words = self.lowered, self._words_view
        if start != self._start or lowered.variables is not self._variables:
            self._point(start, lowered.variables)
        arrays: list[NDArray[Any]] = []
        for shape, dtype, places, value in self._inputs:
            array = np.asarray(inputs[len(arrays)], None, "C")
            if array.shape != shape or array.dtype is not dtype:
                as_declared(array, value, shape)
            arrays.append(array)
            address = address_of(array)
            for place, offset in places:
                words[place] = address + offset
        for shape, dtype, places, _ in self._fresh:
            arrays.append(array := np.empty(shape, dtype))
            address = address_of(array)
            for place, offset in places:
                words[place] = address + offset
        try:
            position = 0
            for stop in self._stops if after_step is None else lowered.commands.step_ends:
                while position < stop:
                    position = self._pool.run(self._words_address, position, stop, start, self._is_parallel)
                    if position < stop:
                        position = self._run_on_backend(position, arrays, memory)
                if after_step is not None:
                    after_step()
        finally:
            for storage in lowered.written:
                storage.version += 1
        results = []
        for value, at in lowered.schedule.outputs:
            results.append(self._array(value, arrays, memory) if at is None else arrays[at])
        return results

    def _run_on_backend(self, position: int, arrays: Sequence[NDArray[Any]], memory: NDArray[Any]) -> int:
        """Give a step whose kernel declined to the backend, and return where the next step starts."""
        schedule, ends = self.lowered.schedule, self.lowered.commands.step_ends
        index = bisect.bisect_right(ends, position)
        step = schedule.steps[index]
        if not schedule.segment.mutable.isdisjoint(step.weights()):  # it may have lost its pattern
            self.lowered.is_stale = True
        known = {value: self._array(value, arrays, memory) for value in step.group.inputs}
        for node in step.group.nodes:
            wide, operands = for_the_backend(node, [known[value] for value in node.inputs])
            kernel = schedule.segment.backend_kernel(wide, self._sizes)
            results = kernel(*operands) if node.outputs[1:] else [in_own_layout(node, kernel, operands)]
            known.update(zip(node.outputs, results, strict=True))
        for value in step.group.outputs:
            self._array(value, arrays, memory)[...] = known[value]
        return ends[index]

    def _array(self, value: Value, arrays: Sequence[NDArray[Any]], memory: NDArray[Any]) -> NDArray[Any]:
        lowered, shape = self.lowered, resolve(value.spec.shape, self._sizes)
        owner, passing = lowered.schedule.owners.get(value, value), lowered.schedule.passing
        if owner in lowered.offsets:
            offset = THREAD_SCRATCH_BYTES + value_of(lowered.offsets[owner], self._values)
            return np.ndarray(shape, value.spec.dtype, memory, offset)
        if owner in passing:
            return arrays[passing[owner]].reshape(shape)
        whole = lowered.state[owner].array if owner.kind == "state" else self._constants[owner]
        return np.reshape(whole, shape)
