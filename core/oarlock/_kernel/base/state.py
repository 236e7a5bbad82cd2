"""All of oarlock's ambient state: what belongs to the process, and what belongs to each thread."""

from __future__ import annotations

import itertools
import os
import threading
from collections import Counter
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

    from oarlock._kernel.autograd.events import Backward
    from oarlock._kernel.base.hook_lists import HookList
    from oarlock._kernel.base.shapes import Requirement
    from oarlock._kernel.base.storage import Storage
    from oarlock._kernel.ir.op import Op
    from oarlock._kernel.ir.program import Program
    from oarlock._kernel.ir.scope import Scope
    from oarlock._kernel.ir.tensor import Tensor
    from oarlock._kernel.ir.traces import Trace
    from oarlock._kernel.plugins.manager import PluginManager
    from oarlock._model.jit.batch import Batch
    from oarlock._model.profiler import Timeline

Role = Literal["initialize", "forward", "training", "backward", "optimize"]

stamps = itertools.count(1)
"""Numbers that are never reused, for ids and for telling that something has changed."""


class Process:
    """State that all threads share. What is `None` here is made on first use."""

    def __init__(self) -> None:
        self.plugins: PluginManager | None = None
        self.tables: dict[Any, Any] = {}  # what the plugins offer; replaced when they change
        self.plugin_stamp = next(stamps)  # changes when a plugin comes or goes
        self.hook_stamp = next(stamps)  # changes when a hook on a program's tensor does
        self.save_pre_hooks: HookList | None = None
        self.timeline: Timeline | None = None  # set while a profiler is running
        self.static_mode = False
        self.programs: tuple[Program, Program] | None = None
        self.scope: Scope | None = None
        self.device = "cpu"
        self.has_other_devices = False  # until one is opened, nothing need ask where a tensor is
        self.default_dtype = "float32"
        self.initializers: tuple[Any, Any] = (None, None)  # for weights and biases
        self.seed = int.from_bytes(os.urandom(8))
        self.seeded = False
        self.draws = 0
        self.name_counts: Counter[str] = Counter()
        self.name_prefix = ""


class Thread(threading.local):
    """State that each thread has to itself."""

    grad_enabled: bool = True
    records: bool | None = None  # None follows `Process.static_mode`
    programs: tuple[Program, Program | None] | None = None  # main and startup; a trace has no startup
    role: Role = "forward"
    origin: str | None = None  # where recorded ops come from, when that is not the user's current line
    requirements: list[Requirement] | None = None  # what the op being recorded needs of free sizes
    free_sizes_broadcast: bool = True  # if not, those that meet in an op must be equal
    trace: Trace | None = None  # set while `jit` records a function
    batch: Batch | None = None  # set while `to_static` defers eager ops
    converter: Callable[[Op, Sequence[Tensor]], Sequence[Tensor]] | None = None  # see `converting_inputs`
    condition: Tensor | None = None  # see `only_if`
    device: str | None = None  # see `device_guard`; None follows `Process.device`
    scope: Scope | None = None
    backward: Backward | None = None  # the innermost one in progress
    final_hooks: HookList | None = None
    # While a plan runs, its hooks find real values behind the program's symbolic tensors here.
    live_gradients: dict[int, Tensor | None] | None = None
    unreached: frozenset[int] = frozenset()  # and these parameters have none, so it cannot update them
    live_feeds: dict[str, Storage] | None = None


process = Process()
thread = Thread()
lock = threading.RLock()
"""Guards the rare changes to `process`: first uses, generated names, draws and hook lists."""


def current_device() -> str:
    """Where new tensors are made."""
    return thread.device or process.device


def run_deferred_ops() -> None:
    """Before an in-place edit, which they must not see."""
    if thread.batch is not None:
        thread.batch.run()


class overriding:
    """Set attributes for a block. A class, since a generator would cost as much as a small op."""

    __slots__ = ("_before", "_owner", "_values")

    def __init__(self, owner: object, **values: Any) -> None:
        self._owner, self._values = owner, values

    def __enter__(self) -> None:
        self._before = []
        for name, value in self._values.items():
            self._before.append((name, getattr(self._owner, name)))
            setattr(self._owner, name, value)

    def __exit__(self, *exception: object) -> None:
        for name, value in self._before:
            setattr(self._owner, name, value)


@contextmanager
def isolated() -> Iterator[None]:
    """Run a block as if oarlock had just been imported, and put everything back afterwards.

    This covers plugins, hooks, static mode, default programs, scope, device, names and random state.
    """
    thread_defaults = {name: getattr(Thread, name) for name in Thread.__annotations__}
    try:
        with overriding(process, **vars(Process())), overriding(thread, **thread_defaults):
            yield
    finally:
        process.hook_stamp = next(stamps)  # the block may have left hooks on an older program
