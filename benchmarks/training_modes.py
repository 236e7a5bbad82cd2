"""Training steps under mixed precision, masks and dropout, beside the plain step and the peers."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from harness import Contest, Entrant, Work
from machine import Peaks
from results import Race, Table, among
from training import CHECKED_STEPS, PEERS, peer_step
from training_cases import CNN, LARGE_MLP, TRANSFORMER, Case
from training_paddle_api import Mode, eager, planned

_ROUNDING = 2e-3  # of a loss, which is a mean of many numbers that each have 8 bits
_TWO_D = "mask_2d_best"


def _planned(group: str = "", **mode: object) -> Entrant:
    tolerance = _ROUNDING if "dtype" in mode else 1e-4
    return Entrant(partial(planned, "oarlock", mode=Mode(**mode)), group=group, tolerance=tolerance)


def _eager(group: str = "", *, traced: bool = False, **mode: object) -> Entrant:
    """One in a group of its own is only what that group's losses are checked against."""
    setup = partial(eager, "oarlock", traced=traced, mode=Mode(**mode))
    return Entrant(setup, group=group, tolerance=_ROUNDING if "dtype" in mode else 1e-4, timed=not group)


def _with_isa(name: str, setup: Callable[[Case], Work], case: Case) -> Work:
    os.environ["OARLOCK_ISA"] = name
    return setup(case)


def _on_avx2(entrant: Entrant) -> Entrant:
    return Entrant(partial(_with_isa, "avx2", entrant.setup), tolerance=entrant.tolerance)


def _torch(*, compiled: bool) -> Entrant:
    setup = partial(peer_step, "torch", compiled=compiled, bfloat16=True)
    return Entrant(setup, needs="torch", tolerance=_ROUNDING)


OWN = {
    "float32": _planned(),
    "bfloat16": _planned(dtype="bfloat16"),
    "float16": _planned(dtype="float16"),
    "bfloat16, `to_static`": _eager(traced=True, dtype="bfloat16"),
    "float16, `to_static`": _eager(traced=True, dtype="float16"),
    "float32, eager": _eager(),
    "bfloat16, eager": _eager(dtype="bfloat16"),
    "1-D masks, eager": _eager("1-D", masks="mask_1d"),
    "1-D masks": _planned("1-D", masks="mask_1d"),
    "2-D masks, eager": _eager("2-D", masks=_TWO_D),
    "2-D masks": _planned("2-D", masks=_TWO_D),
    "bfloat16 and 2-D masks": _planned("2-D", dtype="bfloat16", masks=_TWO_D),
    "float16 and 2-D masks": _planned("2-D", dtype="float16", masks=_TWO_D),
}
_ON_AVX2 = {f"{name} on AVX2": _on_avx2(OWN[name]) for name in ("float32", "bfloat16", "float16")}
_PEERS = {
    "torch eager": PEERS["torch eager"],
    "`torch.compile`": PEERS["`torch.compile`"],
    "`jax.jit`": PEERS["`jax.jit`"],
    "torch eager, bfloat16": _torch(compiled=False),
    "`torch.compile`, bfloat16": _torch(compiled=True),
}
DROPOUT = {
    "no dropout": _planned(),
    "dropout, eager": _eager("dropout", dropout=0.1),
    "dropout 0.1": _planned("dropout", dropout=0.1),
}

# The title, the note, the subjects and their rivals.
_TABLES = [
    (
        "Mixed precision",
        "The larger steps of the training section, by `Executor.run` unless they say otherwise. float16 has "
        "loss scaling. The first losses agree with float32's, or with eager steps under the same masks.",
        ["bfloat16", "float16", "bfloat16, `to_static`", "float16, `to_static`"],
        ["float32"],
    ),
    (
        "Mixed precision without bfloat16 instructions",
        "The same processor with `OARLOCK_ISA=avx2`.",
        ["bfloat16 on AVX2", "float16 on AVX2"],
        ["float32 on AVX2"],
    ),
    (
        "Mixed precision, eager",
        "One op at a time, against the fastest eager step of the others.",
        ["bfloat16, eager"],
        ["float32, eager", "torch eager", "torch eager, bfloat16"],
    ),
    (
        "Masks",
        f"2:4 masks from `{_TWO_D}` and `mask_1d`, in float32, against the dense step.",
        ["2-D masks", "1-D masks"],
        ["float32"],
    ),
    (
        "Mixed precision and masks",
        "Against the fastest peer in any precision. The peers are dense, and torch's bfloat16 is `autocast`.",
        ["bfloat16 and 2-D masks", "float16 and 2-D masks"],
        [*_PEERS],
    ),
]


def _race(case: Case, seconds: dict[str, float], subjects: Sequence[str], rivals: list[str]) -> Race:
    return Race(
        case.title, subjects[0], among(seconds, [*subjects, *rivals]), rivals, {}, others=[*subjects[1:]]
    )


def measure(peaks: Peaks, rounds: int, work: Path) -> list[Table]:
    from oarlock_native._codegen.targets import host

    entrants = OWN | _PEERS | (_ON_AVX2 if "avx2" in host().instruction_sets else {})
    with Contest(entrants, CHECKED_STEPS) as contest:
        runs = {case: contest.measure(case, rounds=rounds) for case in (LARGE_MLP, CNN, TRANSFORMER)}
    with Contest(DROPOUT, CHECKED_STEPS) as contest:
        dropped = _race(
            TRANSFORMER, contest.measure(TRANSFORMER, rounds=rounds), ["dropout 0.1"], ["no dropout"]
        )
    tables = [
        Table(title, note, [_race(case, seconds, subjects, rivals) for case, seconds in runs.items()])
        for title, note, subjects, rivals in _TABLES
        if subjects[0] in entrants
    ]
    return [
        *tables,
        Table("Dropout", "In all four places of each layer, attention's weights included.", [dropped]),
    ]
