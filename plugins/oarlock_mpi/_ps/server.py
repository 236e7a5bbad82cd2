"""A server: it answers workers' requests, one at a time, until all have left."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock.extension.files import plugin_state_restorers
from oarlock_mpi._ps.initial_values import InitialValues
from oarlock_mpi._ps.store import Array, Gradients, ParameterStore
from oarlock_mpi._sharing import TensorState, restore_into, state_of
from oarlock_runner import Phase, SavedPhase

if TYPE_CHECKING:
    from oarlock_mpi._ps.layout import Layout
    from oarlock_mpi._ps.link import Link

MOST_STEPS_AHEAD = 4  # of the slowest worker, in half_async


def serve(link: Link, shards: Sequence[Shard], workers: int) -> None:
    while workers:
        worker, (phase, request, arguments) = link.receive()
        if request in ("push", "finish"):  # their answers may have to wait for other workers
            for waiting, answer in getattr(shards[phase], request)(worker, *arguments).items():
                link.answer(waiting, answer)
        else:
            workers -= request == "leave"
            link.answer(worker, None if request == "leave" else getattr(shards[phase], request)(*arguments))


class Shard:
    """One server's part of one phase. Each public method is a request."""

    def __init__(
        self, phase: Phase, layout: Layout, server: int, servers: int, workers: int, mode: str
    ) -> None:
        self._server, self._workers, self._mode = server, workers, mode
        self._own_rows = {"first_row": server, "row_step": servers}
        initial, declared = InitialValues(phase.startup_program), phase.main_program.state_dict()
        values = {
            name: initial.whole(declared[name]) for name, home in layout.server_of.items() if home == server
        }
        for table in (declared[name] for name in layout.tables):  # filled by blocks, never to be held twice
            shape = len(range(server, len(table), servers)), int(table.shape[1])
            values[table.name] = np.broadcast_to(np.zeros((), table.dtype), shape)
        self._store = ParameterStore(phase, values, layout.tables)
        for name in layout.tables:
            start = 0
            for block in initial.blocks(declared[name], server, servers):
                self._store.set_rows(name, np.arange(start, start := start + len(block)), block)
        self._steps = dict.fromkeys(range(workers), 0)  # by worker that has not finished this pass
        self._waiting: dict[int, tuple[int, Gradients]] = {}
        self._kept: Sequence[Any] = ()

    # Values

    def rows(self, names: Sequence[str], numbers: Array) -> list[Array]:
        return [self._store.rows(name, numbers) for name in names]

    def values(self, with_state: bool) -> dict[str, TensorState]:
        """All that is not partitioned by rows; the optimizer's state only on request."""
        store = self._store
        return {
            n: state_of(store.variables[n]) for n in store.whole_names() if with_state or n in store.model
        }

    def assign(self, values: Mapping[str, TensorState]) -> None:
        for name, own in values.items():
            restore_into(self._store.variables[name], own)

    def load(self, saved: SavedPhase) -> None:
        store, whole = self._store, self._store.whole_names()
        for name in (name for name in saved.variables if name in store.variables):
            if name in whole:
                store.variables[name].set_value(saved.read(name))
            else:
                for places, rows in saved.blocks(name, **self._own_rows):
                    store.set_rows(name, places, rows)
        for name in (name for name in saved.plugins if name in store.model):
            for restore in plugin_state_restorers(store.model[name], saved.plugin_entries(name)):
                restore()

    def write(self, folder: Path) -> SavedPhase:
        if not folder.is_dir():  # which the first worker has just made
            raise OSError(
                f"server {self._server} does not see the folder {folder.parent} that the first worker saves "
                "to; choose one on a file system that all hosts share, such as NFS"
            )
        store, saved, whole = self._store, SavedPhase(folder), self._store.whole_names()
        saved.add(
            {name: store.variables[name] for name in whole if not (self._server and name in store.copies)}
        )
        saved.add({name: one for name, one in store.variables.items() if name not in whole}, **self._own_rows)
        return saved

    # Training

    def push(self, worker: int, rows: int, gradients: Gradients, kept: Sequence[Any]) -> dict[int, Any]:
        self._kept = kept
        self._steps[worker] += 1
        self._waiting[worker] = rows, gradients
        if self._mode != "sync":
            self._store.apply(gradients, kept)
        return self._released()

    def finish(self, worker: int) -> dict[int, Any]:
        del self._steps[worker]
        answers = self._released()
        self._steps = self._steps or dict.fromkeys(range(self._workers), 0)
        return {**answers, worker: None}

    def _released(self) -> dict[int, Any]:
        """The workers that may take their next step, each with the dense parameters to take it from."""
        ready, store = sorted(self._waiting), self._store
        if self._mode == "half_async":
            ready = [one for one in ready if self._steps[one] - min(self._steps.values()) < MOST_STEPS_AHEAD]
        if not ready or (self._mode == "sync" and len(ready) < len(self._steps)):
            return {}
        pushed = [self._waiting.pop(worker) for worker in ready]
        if self._mode == "sync":
            store.apply(_mean(pushed), self._kept)
        dense = {name: store.model[name].numpy() for name in store.trained if name not in store.by_row}
        return dict.fromkeys(ready, dense)

    def merge(
        self, whole: Mapping[str, Array], by_row: Mapping[str, tuple[Array, Array]]
    ) -> dict[str, TensorState]:
        """A geo exchange. Parameters come as changes, which are added. The optimizer's state is replaced."""
        store = self._store
        for name, values in whole.items():
            tensor = store.variables[name]
            tensor.set_value(np.asarray(tensor.numpy() + values) if name in store.model else values)
        for name, (numbers, values) in by_row.items():
            store.set_rows(
                name, numbers, store.rows(name, numbers) + values if name in store.model else values
            )
        return self.values(with_state=True)


def _mean(pushed: Sequence[tuple[int, Gradients]]) -> Gradients:
    """Over all rows, since a worker's last batch may be short."""
    total = sum(rows for rows, _ in pushed)
    mean: Gradients = {}
    for name, first in pushed[0][1].items():
        parts: list[tuple[float, Any]] = [(rows / total, gradients[name]) for rows, gradients in pushed]
        if isinstance(first, tuple):
            numbers = np.concatenate([grad[0] for _, grad in parts])
            mean[name] = numbers, np.concatenate([grad[1] * share for share, grad in parts])
        else:
            mean[name] = np.asarray(sum(grad * share for share, grad in parts), first.dtype)
    return mean
