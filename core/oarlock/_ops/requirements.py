"""What a function needs of free sizes, beyond what the shape rules of its ops do."""

from __future__ import annotations

from typing import TYPE_CHECKING

import attrs

from oarlock._kernel.base.dims import larger, smaller
from oarlock._kernel.base.shapes import Requirement
from oarlock._kernel.ir.modes import recording_program

if TYPE_CHECKING:
    from collections.abc import Iterable

    from oarlock._kernel.base.dims import Size


def state_requirements(requirements: Iterable[Requirement]) -> None:
    """Have each run check these before the op that has just been recorded."""
    stated = [one._replace(kind="stated") for one in requirements if one.first != one.second]
    if not stated:
        return
    if (program := recording_program()) is None:  # a loaded model, op by op
        raise ValueError(stated[0].problem)
    node = program._nodes[-1]
    program._nodes[-1] = attrs.evolve(node, requirements=(*stated, *node.requirements))


def require_between(size: Size, least: Size, most: Size, problem: str) -> None:
    """Raise `problem` now or, for free sizes, before each run of the op that has just been recorded."""
    allowed = smaller(larger(size, least), most)
    if isinstance(size - allowed, int) and size != allowed:
        raise ValueError(problem)
    state_requirements([Requirement(size, allowed, problem)])
