"""The profiler: time for each step of a plan, as a table and as a Chrome trace."""

from __future__ import annotations

import json
import os
import threading
import time
from collections import defaultdict
from contextlib import ContextDecorator
from typing import TYPE_CHECKING, NamedTuple, Self

from oarlock._kernel.base.choices import require_choice
from oarlock._kernel.base.state import lock, process
from oarlock._kernel.executor.segment import PlanLine
from oarlock._model.files import file_path, write_atomically

if TYPE_CHECKING:
    from collections.abc import Hashable, Mapping, Sequence

    from oarlock._kernel.base.storage import Storage
    from oarlock._kernel.ir.program import Value
    from oarlock_hookspecs import Array, CompiledSegment, SegmentRunner

_UNITS = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_NAMED_BLOCK = "named block"
_STEP_TRACK = 0  # in place of a thread, since batches need not nest with its blocks


class Span(NamedTuple):
    """A step of a plan, or a block that the user named. Times are `time.perf_counter`'s."""

    what: PlanLine | str
    start: float
    end: float
    thread: int


class Timeline:
    """While this is started, every thread's plans add their steps to `spans`."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self._lines: dict[int, tuple[SegmentRunner, list[int], Sequence[PlanLine]]] = {}

    def start(self) -> None:
        with lock:
            if process.timeline is not None:
                raise RuntimeError("a profiler is running already; stop() it first")
            process.timeline = self

    def stop(self) -> None:
        with lock:
            if process.timeline is self:
                process.timeline = None
        self._lines = {}

    def add(self, what: PlanLine | str, start: float, end: float) -> None:
        self.spans.append(Span(what, start, end, threading.get_native_id()))

    def run(
        self,
        compiled: CompiledSegment,
        runner: SegmentRunner,
        inputs: Sequence[Array],
        state: Mapping[Value, Storage],
    ) -> Sequence[Array]:
        clock, in_steps = time.perf_counter, getattr(runner, "in_steps", None)
        times = [clock()]
        results: Sequence[Array]
        if in_steps is None:
            results = runner(inputs, state)
            times.append(clock())
        else:
            results = in_steps(inputs, state, lambda: times.append(clock()))
        # Described only now, since a run chooses its kernels, and again whenever weights have been replaced.
        known, arrays = self._lines.get(id(runner)), [id(vars(one).get("array")) for one in state.values()]
        if known is None or known[1] != arrays:
            lines = compiled.describe(state)
            if in_steps is None and len(lines) > 1:
                kernels = ", ".join(dict.fromkeys(line.kernel for line in lines))
                lines = [PlanLine([node for line in lines for node in line.nodes], kernels)]
            known = self._lines[id(runner)] = runner, arrays, lines
        for line, start, end in zip(known[2], times, times[1:], strict=False):
            self.add(line, start, end)
        return results


class StepTime(NamedTuple):
    """One row of a profile. `seconds` is the total of all its `calls`."""

    kernel: str
    step: str
    calls: int
    seconds: float


def _names(span: Span) -> tuple[str, str]:
    return (_NAMED_BLOCK, span.what) if isinstance(span.what, str) else (span.what.kernel, str(span.what))


class Profiler:
    """Times the plans that any thread runs between `start()` and `stop()`, or in a `with` block.

    Those are `Executor.run`, loaded models and `to_static` functions. A first run also compiles, so make one
    beforehand.
    """

    def __init__(self) -> None:
        self._timeline = Timeline()
        self._mark = 0.0

    def start(self) -> None:
        self._timeline.start()
        self._mark = time.perf_counter()

    def stop(self) -> None:
        self._timeline.stop()

    def step(self) -> None:
        """Mark the end of a batch, for the trace."""
        if process.timeline is not self._timeline:
            raise RuntimeError("this profiler is not running; start() it first")
        start, self._mark = self._mark, time.perf_counter()
        self._timeline.spans.append(Span("ProfileStep", start, self._mark, _STEP_TRACK))

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def times(self, by: str = "step") -> list[StepTime]:
        """The longest first. With `by="kernel"`, the steps of one kernel are added up."""
        require_choice("by", by, "step", "kernel")
        spans: dict[Hashable, list[Span]] = defaultdict(list)
        for span in list(self._timeline.spans):
            line = span.what
            spans[
                line if isinstance(line, str) else (line.kernel, line.nodes[0] if by == "step" else None)
            ].append(span)
        rows = []
        for own in spans.values():
            kernel, step = _names(own[0])
            seconds = sum(span.end - span.start for span in own)
            rows.append(
                StepTime(kernel, step if by == "step" or kernel == _NAMED_BLOCK else "", len(own), seconds)
            )
        return sorted(rows, key=lambda row: -row.seconds)

    def table(self, by: str = "step", time_unit: str = "ms") -> str:
        """`times(by)` as text. Shares are of the time in plans."""
        require_choice("time_unit", time_unit, *_UNITS)
        if not (rows := self.times(by)):
            return "No plan ran. Eager ops are not timed one by one; wrap the code in jit.to_static."
        total = sum(row.seconds for row in rows if row.kernel != _NAMED_BLOCK)
        scale, width = _UNITS[time_unit], max(len("Kernel"), *(len(row.kernel) for row in rows))
        lines = [
            f"Share  {'Total ' + time_unit:>11}  {'Each ' + time_unit:>11}   Calls  {'Kernel':{width}}  Step"
        ]
        for kernel, step, calls, seconds in rows:
            share = "" if kernel == _NAMED_BLOCK else f"{seconds / (total or 1):.1%}"
            figures = f"{share:>6} {seconds * scale:11.3f}  {seconds * scale / calls:11.3f}  {calls:6}"
            lines.append(f"{figures}  {kernel:{width}}  {step}".rstrip())
        return "\n".join(lines)

    def summary(self, *, by: str = "step", time_unit: str = "ms") -> None:
        """Print the table."""
        print(self.table(by, time_unit))

    def export(self, path: str | os.PathLike[str], format: str = "json") -> None:
        """Write a trace that `chrome://tracing` and Perfetto open."""
        require_choice("format", format, "json")
        spans = sorted(self._timeline.spans, key=lambda span: (span.start, -span.end))
        events = []
        for span in spans:
            kernel, step = _names(span)
            times = {"ts": (span.start - spans[0].start) * 1e6, "dur": (span.end - span.start) * 1e6}
            events.append(
                {"name": step, "cat": kernel, "ph": "X", "pid": os.getpid(), "tid": span.thread, **times}
            )
        text = json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})
        write_atomically(file_path(path), text.encode())


class RecordEvent(ContextDecorator):
    """Names a block or a function in the running profile. Without a profiler it does nothing."""

    def __init__(self, name: str) -> None:
        self.name = str(name)
        self._starts: defaultdict[int, list[float]] = defaultdict(list)  # by thread

    def begin(self) -> None:
        self._starts[threading.get_ident()].append(time.perf_counter())

    def end(self) -> None:
        if not (starts := self._starts[threading.get_ident()]):
            raise RuntimeError(f"the event {self.name!r} has not begun on this thread; call begin() first")
        start = starts.pop()
        if (timeline := process.timeline) is not None:
            timeline.add(self.name, start, time.perf_counter())

    def __enter__(self) -> Self:
        self.begin()
        return self

    def __exit__(self, *exception: object) -> None:
        self.end()
