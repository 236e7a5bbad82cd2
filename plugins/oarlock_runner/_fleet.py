"""The processes that train together. This base is one process alone."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import oarlock
from oarlock import Tensor
from oarlock.extension.files import plugin_state_restorers
from oarlock.extension.programs import eager_mode
from oarlock.static import scope_guard
from oarlock_runner._saved_phase import SavedPhase

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from oarlock_runner._context import Context
    from oarlock_runner._phase import Phase

Result = TypeVar("Result")
Feed = TypeVar("Feed", bound=Mapping[str, Any])


class Fleet:
    """A plugin offers a subclass for a `fleet_mode` with the hook `oarlock_fleets`.

    Strategies and the runner reach variables only through these methods, so any strategy suits any fleet.
    Every worker calls each of them, in the same order, but for `write`, which only the first does.

    Attributes:
        rank: This worker's number, from 0.
        workers: How many there are.
        servers: How many other processes hold variables for them.
        is_server: Whether this process is one of those. If so, all its work is done in `prepare`.
    """

    rank, workers, servers, is_server = 0, 1, 0, False

    def __init__(self, context: Context) -> None:
        self.context = context

    @classmethod
    def launch(cls, work: Callable[[], Result], workers: int, servers: int) -> Result:
        """Call `work`, which can be pickled, in new processes on this machine. Returns the first's result."""
        return work()

    @classmethod
    @contextlib.contextmanager
    def job(cls) -> Iterator[int]:
        """Around the work of a process from a site's launcher; gives its number. An error ends all."""
        yield 0

    def require_same_run(self, describe: Callable[[], Mapping[str, object]], folders: Sequence[Path]) -> None:
        """Raise unless all processes give the same description, and see the first one's `folders`.

        Servers call it too, before `prepare`. It matters where the processes are on several hosts.
        """

    def prepare(self) -> None:
        """Called once, when the context's phases have their programs."""

    def initialise(self, phase: Phase) -> None:
        """Run the initialisers."""
        self.context.exe.run(phase.startup_program, scope=phase.scope)

    def load(self, phase: Phase, saved: SavedPhase) -> None:
        """Take all that `saved` has, which `Context.warm_start` has checked."""
        declared = phase.main_program.state_dict()
        with scope_guard(phase.scope), eager_mode():
            arrays = {name: saved.read(name) for name in saved.variables if name in declared}
            present = phase.variables()
            for name in list(arrays):
                if name in present:
                    present[name].set_value(arrays.pop(name))
                else:
                    phase.scope.set_var(name, oarlock.to_tensor(arrays.pop(name)))
            for name in saved.plugins:
                for restore in plugin_state_restorers(declared[name], saved.plugin_entries(name)):
                    restore()

    def share(self, phase: Phase) -> None:
        """Give everyone the values, and masks, that the first worker has in its scope."""

    def steps(
        self, phase: Phase, batches: Iterable[Feed], fetch_list: Sequence[Tensor]
    ) -> Iterator[tuple[Feed, list[Any]]]:
        """Run a step on each of this worker's batches, and yield it with what was fetched.

        Workers may have different numbers of them. When the last has finished, all have the same values.
        """
        fetches = list(fetch_list)
        for feed in batches:
            yield feed, self.context.exe.run(phase.main_program, feed, fetches, scope=phase.scope)

    def total(self, values: NDArray[Any]) -> NDArray[Any]:
        """The sum over all workers."""
        return values

    def write(self, phase: Phase, folder: Path) -> SavedPhase:
        """Write the phase's variables as parts in `folder`."""
        saved = SavedPhase(folder)
        with scope_guard(phase.scope), eager_mode():
            saved.add(phase.variables())
        return saved

    def close(self) -> None:
        """The work is done."""
