"""Plans for large eager ops and updates: a pure function of tensors is recorded once, and then compiled."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

from oarlock._kernel.base.lru import LRU
from oarlock._kernel.base.state import current_device, overriding, process, run_deferred_ops, thread
from oarlock._kernel.base.storage import Storage
from oarlock._kernel.executor import passes
from oarlock._kernel.executor.executor import Executor
from oarlock._kernel.ir.inputs import data
from oarlock._kernel.ir.modes import in_dynamic_mode, tracing
from oarlock._kernel.ir.program import Program
from oarlock._kernel.ir.scope import global_scope
from oarlock._kernel.ir.tensor import Tensor
from oarlock._kernel.plugins.backends import open_device

if TYPE_CHECKING:
    from collections.abc import Callable, Container, Hashable, Iterable, Sequence

    from oarlock._kernel.base.shapes import Spec
    from oarlock._kernel.executor.plan import Plan
    from oarlock._kernel.ir.program import Node

    Function = Callable[[Sequence[Tensor]], Sequence[Tensor]]

_PLANNED_AT_ONCE = 4  # after this many plans, a key must recur before it is worth another
_RECURRENCES = 16


def _compile(function: Function, specs: Sequence[Spec], place: str) -> Plan | None:
    """`function` as a plan, or `None` unless the device's compiler takes all of it."""
    device, program = open_device(place), Program()
    if device.compiler is None:
        return None
    names = [f"input_{index}" for index in range(len(specs))]
    with tracing(program), overriding(thread, trace=None):
        results = function([data(name, *spec) for name, spec in zip(names, specs, strict=True)])
    program._forget_tensors()
    if any(storage.device != place for storage in program._captured):
        return None
    if device.added and _uses_any(device.added, program._nodes, program.clone()):
        return None
    prepared = Executor(place).prepare(program, names, results)
    if any(step.kernel == device.backend.name for step in prepared.steps()):
        return None
    return prepared._current()  # it stays so, since it has no hooks, and other plugins make another key


def _uses_any(op_names: Container[str], nodes: Iterable[Node], scratch: Program) -> bool:
    """Whether one of these ops is among `nodes` or their parts."""
    return any(
        node.op.name in op_names
        or (
            node.op.decomposition is not None
            and not passes.is_constant(node)
            and (
                "unrolled" in node.op.traits or _uses_any(op_names, passes._parts_of(node, scratch), scratch)
            )
        )
        for node in nodes
    )


class EagerPlans:
    """Plans for eager work that recurs, such as an optimizer's update. A copy or a pickle starts empty."""

    def __init__(self, maxsize: int = 8) -> None:
        self._plans: LRU[Hashable, Plan | None] = LRU(maxsize)
        self._arrivals: LRU[Hashable, int] = LRU(maxsize)  # how often each key without a plan has come
        self._made = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._plans.maxsize,)

    def run(self, key: Hashable, function: Function, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
        """`function(inputs)` as one compiled call, without gradients; or `None`, with nothing done.

        The function is recorded once for each `key`. That must stand for the specs of `inputs`, and for all
        else that the function depends on but the values of tensors, which it may read and edit in place.
        """
        if not inputs or thread.condition is not None or not in_dynamic_mode():
            return None
        place = current_device()
        key, batch = (key, place, process.plugin_stamp), thread.batch
        plan = self._plans.peek(key)
        if plan is None or (batch is not None and batch.is_active):
            if not all(one._storage.device == place for one in inputs):
                return None
            if (plan := plan or self._new_plan(key, function, inputs, place)) is None:
                return None
            if batch is not None and (joined := batch.run_with(function, plan, inputs)) is not None:
                return joined
            run_deferred_ops()
        arrays, shapes = [], []
        for tensor in inputs:
            storage = tensor._storage
            if storage.device != place or storage.value is not None:
                return None
            arrays.append(storage.share())
            shapes.append(storage.spec.shape)
        results, specs = plan.run_arrays(arrays, tuple(shapes), global_scope())
        return results and list(map(Tensor._wrap, map(Storage, specs, results, itertools.repeat(place))))

    def _new_plan(
        self, key: Hashable, function: Function, inputs: Sequence[Tensor], place: str
    ) -> Plan | None:
        if key not in self._plans and self._made >= _PLANNED_AT_ONCE:
            self._arrivals[key] = arrivals = self._arrivals.pop(key, 0) + 1
            if arrivals % _RECURRENCES:
                return None
        return self.plan(key, function, [tensor.spec for tensor in inputs], place)

    def plan(self, key: Hashable, function: Function, specs: Sequence[Spec], place: str) -> Plan | None:
        """The plan for `key`, compiled now if it is new; `None` if the device's compiler does not take it."""
        plan: Plan | None = self._plans.get(key)
        if plan is None and key not in self._plans:
            plan = self._plans[key] = _compile(function, specs, place)
            self._made += 1
        return plan
