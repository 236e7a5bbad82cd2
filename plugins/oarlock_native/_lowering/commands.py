"""Launches as the words that the scheduler reads."""

from __future__ import annotations

import functools
import itertools
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from oarlock_native._codegen.builder import (
    HEADER_WORDS,
    JUMP,
    LENGTH_WORD,
    THREAD_SCRATCH_BYTES,
    Kernel,
    Launch,
    Repeat,
    kernel_address,
)
from oarlock_native._lowering.formulas import Formula, FormulaArray, Int, largest, later
from oarlock_native._runtime.memory import address_of, aligned_bytes
from oarlock_native._runtime.pool import get_pool

if TYPE_CHECKING:
    from collections.abc import Hashable, Iterable, Mapping, Sequence

    from numpy.typing import NDArray


class Inside(NamedTuple):
    """An address some bytes into a buffer."""

    buffer: Hashable
    offset: Int


class _Variants:
    """A kernel's addresses, by the options that depend on sizes. It is compiled only if it is used."""

    def __init__(self, kernel: Kernel, arguments: tuple[str, ...]) -> None:
        self._kernel, self._arguments = kernel, arguments
        self._addresses: dict[tuple[Any, ...], int] = {}

    def address(self, is_used: bool, *varying: Any) -> int:
        if is_used and varying not in self._addresses:
            (write, target, options), given = self._kernel, iter(varying)
            options = tuple(next(given) if type(one) is Formula else one for one in options)
            self._addresses[varying] = kernel_address(write, target, self._arguments, *options)
        return self._addresses.get(varying, 0)


class Commands:
    """The launches of some steps, for any sizes. A word is a number, plus the address of a buffer or of none.

    Attributes:
        numbers: Each word's number.
        buffers: An index for each buffer, from 1.
        buffer_indices: Each word's buffer.
        most_tasks: The most that any launch has.
        step_ends: The word at which each step's launches end.
    """

    def __init__(self, steps: Iterable[Sequence[Launch | Repeat]], owners: Mapping[Any, Hashable]) -> None:
        """`owners` has, for a view, the buffer whose memory it is."""
        self.step_ends: list[int] = []
        self._owners = owners
        self._numbers: list[Int] = []
        self._places: dict[Hashable, list[int]] = {}
        self._arrays: list[NDArray[Any]] = []  # kept alive for as long as their addresses are in use
        self._variants = functools.cache(_Variants)
        self._tasks: list[Int] = [0]
        for launches in steps:
            self._extend(launches)
            self.step_ends.append(len(self._numbers))
        self.most_tasks, self.numbers = largest(*self._tasks), FormulaArray(self._numbers)
        self.buffers: dict[Any, int] = {buffer: index for index, buffer in enumerate([None, *self._places])}
        self.buffer_indices = np.zeros(len(self._numbers), np.intp)
        counts = list(map(len, self._places.values()))
        places = list(itertools.chain.from_iterable(self._places.values()))
        self.buffer_indices[places] = np.repeat(np.arange(1, len(self.buffers)), counts)

    def places(self, buffer: Hashable) -> list[int]:
        """The words that point into `buffer`."""
        return self._places.get(buffer, [])

    def _extend(self, launches: Sequence[Launch | Repeat]) -> None:
        for launch in launches:
            if isinstance(launch, Repeat):
                start = len(self._numbers)
                self._extend(launch.launches)
                end = len(self._numbers)
                self._places.setdefault(launch.counter, []).append(end + HEADER_WORDS)
                self._numbers += [0, JUMP, HEADER_WORDS + 3, 0, launch.times, end - start]
            elif launch.tasks != 0:
                self._tasks.append(launch.tasks)
                self._append(launch, launch.tasks > 0)

    def _append(self, launch: Launch, is_used: Int) -> None:
        """A launch that another delegates to lies within that one's words."""
        numbers, start = self._numbers, len(self._numbers)
        variants = self._variants(launch.kernel, tuple(launch.arguments))
        varying = [option for option in launch.kernel.options if type(option) is Formula]
        numbers += [later(_Variants.address, variants, is_used, *varying), launch.tasks, 0]
        delegated = {}
        for argument in launch.arguments.values():
            number: Int = 0
            if isinstance(argument, int | Formula):
                number = argument
            elif isinstance(argument, np.ndarray | np.generic):
                self._arrays.append(np.asarray(argument, order="C"))
                number = address_of(self._arrays[-1])
            elif isinstance(argument, Launch):
                delegated[len(numbers)] = argument
            elif argument is not None:
                buffer, number = argument if isinstance(argument, Inside) else (argument, 0)
                self._places.setdefault(self._owners.get(buffer, buffer), []).append(len(numbers))
            numbers.append(number)
        for place, inner in delegated.items():
            numbers[place] = len(numbers) - start
            self._append(inner, is_used)
        numbers[start + LENGTH_WORD] = len(numbers) - start


def run_once(launch: Launch) -> bool:
    """Run a launch whose sizes are all known and whose buffers are all arrays. False if it declines."""
    scratch, commands = aligned_bytes(THREAD_SCRATCH_BYTES), Commands([[launch]], {})
    words = commands.numbers.evaluate(())
    return get_pool().run(address_of(words), 0, len(words), address_of(scratch), launch.tasks > 1) == len(
        words
    )
