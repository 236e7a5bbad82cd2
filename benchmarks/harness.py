"""Timing runners side by side: each in its own process, taking turns, never two at once."""

from __future__ import annotations

import multiprocessing
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

Runner = Callable[..., Callable[[], Any]]
"""`runner(*case)` sets up, and returns the function to time. That returns something NumPy can read."""

_SETTLE_SECONDS = 0.2  # OpenBLAS's and OpenMP's workers spin for a while after their last call
_WARM_UP_SECONDS = 0.05
_TURN_SECONDS = 0.2


def describe_machine() -> str:
    cpu = platform.processor() or platform.machine()
    if (info := Path("/proc/cpuinfo")).exists():
        names = [
            line.partition(":")[2].strip() for line in info.read_text().splitlines() if "model name" in line
        ]
        cpu = names[0] if names else cpu
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{cpu}, {cores} cores, Python {platform.python_version()}, NumPy {np.__version__}"


def _times(function: Callable[[], Any], seconds: float) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or not times:
        function()
        times.append(time.perf_counter() - start)
    return times


def _serve(runner: Runner, pipe: Connection) -> None:
    while (case := pipe.recv()) is not None:
        function = runner(*case)
        pipe.send(np.asarray(function()))
        while pipe.recv():
            _times(function, _WARM_UP_SECONDS)
            pipe.send(statistics.median(_times(function, _TURN_SECONDS)))


class Contest:
    """The runners' processes. The first runner is the reference that the others must agree with."""

    def __init__(self, runners: Mapping[str, Runner]) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipes = {}
        for name, runner in runners.items():
            self._pipes[name], theirs = context.Pipe()
            context.Process(target=_serve, args=(runner, theirs), daemon=True).start()

    def measure(self, *case: object, rounds: int) -> dict[str, float]:
        """Each runner's seconds for one call: the median over the rounds of each turn's median."""
        first_results = list(self._ask(case).items())
        for name, result in first_results[1:]:
            np.testing.assert_allclose(result, first_results[0][1], rtol=1e-3, atol=1e-3, err_msg=name)
        turns = [self._ask(True) for _ in range(rounds)]
        for pipe in self._pipes.values():
            pipe.send(False)
        return {name: statistics.median(turn[name] for turn in turns) for name in self._pipes}

    def close(self) -> None:
        for pipe in self._pipes.values():
            pipe.send(None)

    def _ask(self, message: object) -> dict[str, Any]:
        answers = {}
        for name, pipe in self._pipes.items():
            time.sleep(_SETTLE_SECONDS)
            pipe.send(message)
            answers[name] = pipe.recv()
        return answers
