"""A server: it answers workers' requests, one at a time, until all have left."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock.extension import plugin_state_restorers
from oarlock_mpi._ps.holding import Array, Gradients, Holding
from oarlock_mpi._ps.initial_values import InitialValues
from oarlock_mpi._sharing import Packed, packed, unpack_into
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
            name: initial.whole(declared[name]) for name, home in layout.homes.items() if home == server
        }
        for table in (declared[name] for name in layout.tables):  # filled by blocks, never to be held twice
            shape = len(range(server, len(table), servers)), int(table.shape[1])
            values[table.name] = np.broadcast_to(np.zeros((), table.dtype), shape)
        self._holding = Holding(phase, values, layout.tables)
        for name in layout.tables:
            start = 0
            for block in initial.blocks(declared[name], server, servers):
                self._holding.set_rows(name, np.arange(start, start := start + len(block)), block)
        self._steps = dict.fromkeys(range(workers), 0)  # by worker that has not finished this pass
        self._waiting: dict[int, tuple[int, Gradients]] = {}
        self._kept: Sequence[Any] = ()

    # Values

    def rows(self, names: Sequence[str], numbers: Array) -> list[Array]:
        return [self._holding.rows(name, numbers) for name in names]

    def values(self, with_state: bool) -> dict[str, Packed]:
        """All that is not divided by rows; the optimizer's state only on request."""
        holding = self._holding
        return {
            n: packed(holding.variables[n]) for n in holding.whole_names() if with_state or n in holding.model
        }

    def assign(self, values: Mapping[str, Packed]) -> None:
        for name, own in values.items():
            unpack_into(self._holding.variables[name], own)

    def load(self, saved: SavedPhase) -> None:
        holding, whole = self._holding, self._holding.whole_names()
        for name in (name for name in saved.variables if name in holding.variables):
            if name in whole:
                holding.variables[name].set_value(saved.read(name))
            else:
                for places, rows in saved.blocks(name, **self._own_rows):
                    holding.set_rows(name, places, rows)
        for name in (name for name in saved.plugins if name in holding.model):
            for restore in plugin_state_restorers(holding.model[name], saved.plugin_entries(name)):
                restore()

    def write(self, folder: Path) -> SavedPhase:
        holding, saved, whole = self._holding, SavedPhase(folder), self._holding.whole_names()
        saved.add(
            {name: holding.variables[name] for name in whole if not (self._server and name in holding.copies)}
        )
        saved.add(
            {name: one for name, one in holding.variables.items() if name not in whole}, **self._own_rows
        )
        return saved

    # Training

    def push(self, worker: int, rows: int, gradients: Gradients, kept: Sequence[Any]) -> dict[int, Any]:
        self._kept = kept
        self._steps[worker] += 1
        self._waiting[worker] = rows, gradients
        if self._mode != "sync":
            self._holding.apply(gradients, kept)
        return self._released()

    def finish(self, worker: int) -> dict[int, Any]:
        del self._steps[worker]
        answers = self._released()
        self._steps = self._steps or dict.fromkeys(range(self._workers), 0)
        return {**answers, worker: None}

    def _released(self) -> dict[int, Any]:
        """The workers that may take their next step, each with the dense parameters to take it from."""
        ready, holding = sorted(self._waiting), self._holding
        if self._mode == "half_async":
            ready = [one for one in ready if self._steps[one] - min(self._steps.values()) < MOST_STEPS_AHEAD]
        if not ready or (self._mode == "sync" and len(ready) < len(self._steps)):
            return {}
        pushed = [self._waiting.pop(worker) for worker in ready]
        if self._mode == "sync":
            holding.apply(_mean(pushed), self._kept)
        dense = {name: holding.model[name].numpy() for name in holding.trained if name not in holding.by_row}
        return dict.fromkeys(ready, dense)

    def merge(
        self, whole: Mapping[str, Array], by_row: Mapping[str, tuple[Array, Array]]
    ) -> dict[str, Packed]:
        """A geo exchange. Parameters come as changes, which are added. The optimizer's state is replaced."""
        holding = self._holding
        for name, values in whole.items():
            tensor = holding.variables[name]
            tensor.set_value(np.asarray(tensor.numpy() + values) if name in holding.model else values)
        for name, (numbers, values) in by_row.items():
            holding.set_rows(
                name, numbers, holding.rows(name, numbers) + values if name in holding.model else values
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
