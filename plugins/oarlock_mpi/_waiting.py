"""Waiting for other ranks. MPI's blocking calls spin, and would take the core from the rank waited for."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

Found = TypeVar("Found")

_AWAKE_SECONDS = 0.001
_LONGEST_SLEEP = 0.005

_let_others_run: Callable[[], None] = getattr(os, "sched_yield", lambda: time.sleep(0))


def until(poll: Callable[[], Found | None]) -> Found:
    """For what may take any time. It sleeps more as it waits, and so is late by a twentieth at most."""
    started = time.perf_counter()
    while not (found := poll()):
        if (waited := time.perf_counter() - started) < _AWAKE_SECONDS:
            _let_others_run()
        else:
            time.sleep(min(waited / 20, _LONGEST_SLEEP))
    return found


def finish(request: Any) -> Any:
    """For a transfer that both ends have begun, which moves only while they ask. Returns what it received."""
    while not (state := request.test())[0]:
        _let_others_run()
    return state[1]
