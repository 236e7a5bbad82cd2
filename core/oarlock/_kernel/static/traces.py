"""What `jit` must remember about a function beyond its ops, so that a later call does what this one did."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from oarlock._kernel.autograd.hooks import HookList
from oarlock._kernel.state import thread
from oarlock._kernel.static.modes import eager_mode

if TYPE_CHECKING:
    from collections.abc import Callable

    from oarlock._kernel.autograd.leaves import TracedGradient
    from oarlock._kernel.layer import Layer
    from oarlock._kernel.static.program import Program
    from oarlock._kernel.storage import Storage


class Trace:
    """The thread's `trace` while a function is recorded."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.guards: list[tuple[Callable[[], Any], Any]] = []  # each must give the same again
        self.layers: dict[int, tuple[Layer, dict[str, Any]]] = {}  # those called, and their attributes then
        self.before: list[Callable[[], object]] = []
        self.after: list[Callable[[], object]] = []
        self.gradients: dict[int, TracedGradient] = {}  # of eager leaves, which keep their own meanwhile
        self.final_hooks = HookList()  # registered inside, and so on every call

    def read(self, storage: Storage, name: str) -> None:
        """Python has looked at an eager tensor's values, so the trace holds only while they stay."""
        value = self.program._captured.get(storage)
        if value is not None and any(node.assigned is value for node in self.program._nodes):
            raise TypeError(
                f"{name} has been edited in this traced function, so Python cannot read it or branch on it "
                "here; return it, or choose between values with oarlock.where"
            )
        if storage.literal_of != self.program._id:
            depends_on(lambda: storage.version)


def depends_on(read: Callable[[], object]) -> None:
    """Make `jit.to_static` trace again if `read()` gives something else. Outside a trace it does nothing."""
    if thread.trace is not None:
        thread.trace.guards.append((read, read()))


def on_every_call(effect: Callable[[], object]) -> None:
    """Call `effect()`; in a `jit.to_static` function, on every call and not just while it is traced.

    It then runs before the plan if no parameter has been updated yet, and otherwise after it.
    """
    trace = thread.trace
    if trace is None:
        with eager_mode():
            effect()
        return
    updated = any(node.role == "optimize" for node in trace.program._nodes)
    (trace.after if updated else trace.before).append(effect)


def is_tracing() -> bool:
    """Whether `jit` is recording a function, whose parameters are eager and follow eager rules."""
    return thread.trace is not None
