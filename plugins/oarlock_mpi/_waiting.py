"""Waiting for other ranks. MPI's blocking calls spin, and would take the core from the rank waited for."""

from __future__ import annotations

import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

Found = TypeVar("Found")

_SPIN_SECONDS = 0.001
_LONGEST_SLEEP = 0.005
_NAP_SECONDS = 0.0005  # in which a gigabit link fills a small part of a socket's buffer
_POLLS_PER_NAP = 8

_yield_core: Callable[[], None] = getattr(os, "sched_yield", lambda: time.sleep(0))


def poll_until(poll: Callable[[], Found | None]) -> Found:
    """Poll with backoff, for a wait of any length. It returns at most 5% late."""
    started = time.perf_counter()
    while not (found := poll()):
        if (waited := time.perf_counter() - started) < _SPIN_SECONDS:
            _yield_core()
        else:
            time.sleep(min(waited / 20, _LONGEST_SLEEP))
    return found


def wait(request: Any) -> Any:
    """Complete a request that both ends have begun; MPI progresses only while polled. Returns its message."""
    while not (state := request.test())[0]:
        _yield_core()
    return state[1]


class Background:
    """A thread that communicates while the main one computes. MPI moves data only while it is polled."""

    def __init__(self) -> None:
        self._jobs: queue.Queue[Callable[[], object]] = queue.Queue()
        self._thread: threading.Thread | None = None
        self._is_awaited = True
        self._error: BaseException | None = None

    def start(self, job: Callable[[], object]) -> None:
        """Run `job` after those that were started before it."""
        if self._thread is None:  # a daemon, since a rank that fails must not wait for the others
            self._thread = threading.Thread(target=self._work, name="oarlock all-reduce", daemon=True)
            self._thread.start()
        self._is_awaited = False
        self._jobs.put(job)

    def finish(self) -> None:
        self._is_awaited = True
        self._jobs.join()
        if self._error is not None:
            raise RuntimeError(
                "the all-reduce of the gradients has failed; the job must end"
            ) from self._error

    def wait(self, request: Any, for_long: bool = False) -> None:
        """Complete a request, in either thread. While the main one computes, leave it the core."""
        while not self._is_awaited and not any(request.Test() for _ in range(_POLLS_PER_NAP)):
            time.sleep(_NAP_SECONDS)
        if for_long:
            poll_until(request.Test)
        else:
            wait(request)

    def _work(self) -> None:
        while True:
            try:
                job = self._jobs.get()
                if self._error is None:
                    job()
            except BaseException as error:
                self._error = error
            finally:
                del job  # with its gradients
                self._jobs.task_done()
