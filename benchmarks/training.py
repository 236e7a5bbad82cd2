"""The training section: one step of four models, from a NumPy batch to the loss as a number."""

from __future__ import annotations

import importlib
from functools import partial
from pathlib import Path

from harness import Contest, Entrant, Work
from machine import Peaks
from results import Race, Table, among
from training_cases import CASES, Case
from training_paddle_api import eager, planned

CHECKED_STEPS = 4
PLANNED, TRACED, EAGER = "oarlock `Executor.run`", "oarlock `to_static`", "oarlock eager"


def peer_step(library: str, case: Case, **options: bool) -> Work:
    """The peer is imported here, so that only its own process pays for it."""
    return importlib.import_module(f"training_{library}").training_step(case, **options)


OWN = {
    PLANNED: Entrant(partial(planned, "oarlock")),
    TRACED: Entrant(partial(eager, "oarlock", traced=True)),
    EAGER: Entrant(partial(eager, "oarlock")),
}
EAGER_PEERS = {
    "Paddle eager": Entrant(partial(eager, "paddle"), needs="paddle"),
    "torch eager": Entrant(partial(peer_step, "torch"), needs="torch"),
}
PEERS = {
    **EAGER_PEERS,
    "Paddle static": Entrant(partial(planned, "paddle"), needs="paddle"),
    "`torch.compile`": Entrant(partial(peer_step, "torch", compiled=True), needs="torch"),
    "`jax.jit`": Entrant(partial(peer_step, "jax"), needs="jax"),
}
WARMING_UP = {
    TRACED: Entrant(partial(eager, "oarlock", traced=True, warms_up=True)),
    EAGER: Entrant(partial(eager, "oarlock", warms_up=True)),
}

_PLANNED_NOTE = (
    f"One step, from a NumPy batch to the loss as a number. The first {CHECKED_STEPS} losses of all runners "
    "agree. Speed is that of `Executor.run` against the fastest peer. Flops are three times those of the "
    "forward products, less the gradient of the batch; bytes are the weights, Adam's two moments and the "
    "batch. The transformer has width 256, 4 heads, feed-forward 1024 and 64 tokens."
)
_EAGER_NOTE = "The same steps, one op at a time, against the fastest eager peer."
_WARM_UP_NOTE = (
    "The loss is multiplied by a Python number that changes on every step, so `to_static` reruns the step's "
    "Python on each call. Speed is against the same step in eager mode."
)


def _planned_race(case: Case, seconds: dict[str, float], floor: float) -> Race:
    floors = dict.fromkeys((PLANNED, TRACED), floor)
    return Race(case.title, PLANNED, among(seconds, [*floors, *PEERS]), [*PEERS], floors)


def _eager_race(case: Case, seconds: dict[str, float], floor: float) -> Race:
    shown = among(seconds, [EAGER, *EAGER_PEERS])
    return Race(case.title, EAGER, shown, [*EAGER_PEERS], {EAGER: floor}, also_against="Paddle eager")


def _warm_up_races(peaks: Peaks, rounds: int) -> list[Race]:
    with Contest(WARMING_UP, CHECKED_STEPS) as contest:
        runs = [(case, contest.measure(case, rounds=rounds)) for case in CASES]
    return [
        Race(case.title, TRACED, seconds, [EAGER], dict.fromkeys(seconds, peaks.floor(case.step_cost())))
        for case, seconds in runs
    ]


def measure(peaks: Peaks, rounds: int, work: Path) -> list[Table]:
    with Contest(OWN | PEERS, CHECKED_STEPS) as contest:
        runs = [(case, contest.measure(case, rounds=rounds), peaks.floor(case.step_cost())) for case in CASES]
    return [
        Table("Training, planned", _PLANNED_NOTE, [_planned_race(*run) for run in runs]),
        Table("Training, eager, against eager peers", _EAGER_NOTE, [_eager_race(*run) for run in runs]),
        Table("Training with a Python warm-up factor", _WARM_UP_NOTE, _warm_up_races(peaks, rounds)),
    ]
