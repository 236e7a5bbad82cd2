"""Launches as the words that the scheduler reads."""

from __future__ import annotations

import array
from collections import defaultdict
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from oarlock_native._builder import LENGTH_WORD, THREAD_SCRATCH_BYTES, Launch
from oarlock_native._memory import address_of, aligned_bytes
from oarlock_native._pool import get_pool

if TYPE_CHECKING:
    from collections.abc import Hashable, Iterable, Sequence

    from numpy.typing import NDArray


class Inside(NamedTuple):
    """An address some bytes into a buffer."""

    buffer: Hashable
    offset: int


class Commands:
    """The launches of some steps. An argument that is no number or array gets its address from `point`."""

    def __init__(self, steps: Iterable[Sequence[Launch]]) -> None:
        self.words = array.array("q")
        self.step_ends: list[int] = []
        self.places: dict[Any, list[tuple[int, int]]] = defaultdict(list)  # a word, and its offset
        self._arrays: list[NDArray[Any]] = []  # kept alive for as long as their addresses are in use
        self._parallel = False
        for launches in steps:
            for launch in launches:
                self._append(launch)
            self.step_ends.append(len(self.words))
        self._address = self.words.buffer_info()[0]
        self._pool = get_pool()

    def _append(self, launch: Launch) -> None:
        """A launch that another delegates to lies within that one's words."""
        self._parallel |= launch.tasks > 1
        start, delegated = len(self.words), {}
        self.words.extend([launch.address, launch.tasks, 0])
        for argument in launch.arguments:
            word = 0
            if isinstance(argument, int):
                word = argument
            elif isinstance(argument, np.ndarray | np.generic):
                self._arrays.append(np.asarray(argument, order="C"))
                word = address_of(self._arrays[-1])
            elif isinstance(argument, Launch):
                delegated[len(self.words)] = argument
            elif argument is not None:
                buffer, offset = argument if isinstance(argument, Inside) else (argument, 0)
                self.places[buffer].append((len(self.words), offset))
            self.words.append(word)
        for place, inner in delegated.items():
            self.words[place] = len(self.words) - start
            self._append(inner)
        self.words[start + LENGTH_WORD] = len(self.words) - start

    def point(self, argument: Hashable, address: int) -> None:
        for place, offset in self.places.get(argument, ()):
            self.words[place] = address + offset

    def run(self, start: int, stop: int, scratch: int) -> int:
        """Run these words. Returns the position of a command that declined, or else `stop`."""
        return self._pool.run(self._address, start, stop, scratch, self._parallel)


def run_once(launch: Launch) -> None:
    """Run a launch whose buffers are all arrays."""
    scratch = aligned_bytes(THREAD_SCRATCH_BYTES)
    commands = Commands([[launch]])
    if commands.run(0, len(commands.words), address_of(scratch)) < len(commands.words):
        raise RuntimeError(
            "a weight changed while it was being packed; do not edit a model that another thread runs"
        )
