"""The time that a job has, and saying what it is doing: a bar on a terminal, and plain lines in a log."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

Reporter = Callable[[str, int, int], None]
"""`reporter(activity, done, total)`."""


class Clock:
    """
    Attributes:
        total: In seconds.
        reserved: Those that are set aside for writing the model and the report.
    """

    def __init__(self, minutes: float | None) -> None:
        self._start = time.perf_counter()
        self.total, self.reserved = math.inf if minutes is None else 60 * minutes, 0.0

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._start

    @property
    def left(self) -> float:
        return self.total - self.elapsed

    @property
    def free(self) -> float:
        return self.left - self.reserved


class _TimeLeft:
    """Of the job, if that has a limit, and else of the activity, by its pace so far."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._activity, self._since = clock, "", 0.0

    def __call__(self, activity: str, done: int, total: int) -> str:
        if activity != self._activity:
            self._activity, self._since = activity, self._clock.elapsed
        if math.isfinite(self._clock.total):
            return "at most {}:{:02} left".format(*divmod(max(round(self._clock.left), 0), 60))
        seconds = (self._clock.elapsed - self._since) * (total - done) / (done or 1)
        return "about {}:{:02} left".format(*divmod(round(seconds), 60)) if 0 < done < total else ""


@contextlib.contextmanager
def progress_on_stderr(clock: Clock) -> Iterator[Reporter]:
    console, left = Console(stderr=True, highlight=False, markup=False), _TimeLeft(clock)
    if not console.is_terminal:
        yield lambda activity, done, total: console.print(
            ", ".join(
                filter(
                    None,
                    [f"{activity} {done}/{total}" if total > 1 else activity, left(activity, done, total)],
                )
            )
        )
        return
    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[left]}"),
    )
    # It only redraws when told to, since latency is measured meanwhile.
    with Progress(*columns, console=console, transient=True, auto_refresh=False) as progress:
        task = progress.add_task("", total=1, left="")
        yield lambda activity, done, total: progress.update(
            task,
            description=activity,
            completed=done,
            total=total,
            left=left(activity, done, total),
            refresh=True,
        )
