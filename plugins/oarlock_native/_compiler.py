"""The plan compiler. A segment is lowered when it first runs, and that serves every shape."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

from oarlock.extension.devices import InterpretedSegment, PlanLine
from oarlock_native._attention import is_fusable
from oarlock_native._codegen.executable import ExecutableMemoryError, warn_once, why_forbidden
from oarlock_native._costs import is_worth_planning
from oarlock_native._drawing import next_keys, with_keys_fed
from oarlock_native._folding import with_folded_weights
from oarlock_native._frame import Frame
from oarlock_native._grouping import step_kind
from oarlock_native._lowered import Lowered
from oarlock_native._masked.segment import with_masked_variables
from oarlock_native._runtime.workspaces import Workspace, idle_workspaces
from oarlock_native._schedule import Schedule
from oarlock_native._steps.int8 import has_edited_weight
from oarlock_native._widening import in_float32

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    from numpy.typing import NDArray

    from oarlock.extension.devices import Segment, Storage
    from oarlock.extension.programs import Node, Value
    from oarlock_hookspecs import CompiledSegment


class NativeCompiler:
    is_worth_planning = staticmethod(is_worth_planning)

    def supports(self, node: Node) -> bool:
        return step_kind(in_float32(node)) is not None or is_fusable(node)

    def compile(self, segment: Segment) -> CompiledSegment:
        if any(has_edited_weight(node, segment.mutable) for node in segment.nodes):
            return InterpretedSegment(segment)
        return with_masked_variables(segment, lambda tiled: with_folded_weights(tiled, NativeSegment))


class NativeSegment:
    """Ops that run in one call to machine code."""

    def __init__(self, segment: Segment) -> None:
        self.segment, (keyed, self.draws) = segment, with_keys_fed(segment)
        self.schedule = Schedule(keyed)
        self.lowered: Lowered | None = None
        self._runners: list[weakref.ref[Runner]] = []

    def describe(self, state: Mapping[Value, Storage]) -> list[PlanLine]:
        if reason := why_forbidden():
            warn_once(reason)
            return InterpretedSegment(self.segment).describe(state)
        return [PlanLine(step.group.nodes, f"native {step.label(state)}") for step in self.schedule.steps]

    def bind(self, sizes: Mapping[str, int], constants: Mapping[Value, Any]) -> Runner:
        runner = Runner(self, sizes, constants)
        self._runners.append(weakref.ref(runner, self._runners.remove))
        return runner

    def lower(self, state: Mapping[Value, Storage], typical: Mapping[str, int]) -> Lowered:
        for reference in list(self._runners):  # their frames would keep the old weights alive
            if runner := reference():
                runner.frames.clear()
        self.lowered = None
        self.lowered = lowered = Lowered(self.schedule, state, typical)
        return lowered


class Runner:
    """A segment at one set of sizes, with a frame for each workspace that it has run in."""

    def __init__(
        self, compiled: NativeSegment, sizes: Mapping[str, int], constants: Mapping[Value, Any]
    ) -> None:
        self.frames: dict[Workspace, Frame] = {}
        self._compiled, self._sizes, self._constants = compiled, sizes, constants
        self._interpreted: Callable[..., Any] | None = None  # once its kernels have been refused memory

    def __call__(
        self,
        inputs: Sequence[Any],
        state: Mapping[Value, Storage],
        after_step: Callable[[], None] | None = None,
    ) -> list[NDArray[Any]]:
        if self._interpreted is not None:
            return list(self._interpreted(inputs, state, after_step))
        compiled = self._compiled
        try:
            workspace = idle_workspaces.pop()
        except IndexError:
            workspace = Workspace()
        try:
            try:
                lowered = compiled.lowered
                if lowered is None or not lowered.refresh(state):
                    lowered = compiled.lower(state, self._sizes)
                frame = self.frames.get(workspace)
                if frame is None or frame.lowered is not lowered:
                    frame = self.frames[workspace] = Frame(lowered, self._sizes, self._constants)
            except ExecutableMemoryError as error:
                warn_once(str(error))
                plain = InterpretedSegment(compiled.segment)
                self._interpreted = plain.bind(self._sizes, self._constants)
                return self(inputs, state, after_step)
            memory, address, size = workspace.block
            if size < frame.bytes:
                memory, address, size = workspace.grow(frame.bytes, compiled)
            if compiled.draws:
                inputs = [*inputs, next_keys(compiled.draws)]
            return frame.run(inputs, memory, address, after_step)
        finally:
            idle_workspaces.append(workspace)

    in_steps = __call__
