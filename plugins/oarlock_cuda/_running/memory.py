"""Where in the card's arena a run keeps what. It is all settled before the run, which a graph needs.

A graph holds addresses, while feeds and results have new ones on every run. So those are staged: copied into
the arena before the graph, or out of it afterwards. What is too large for that to pay is used where it lies.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from oarlock.extension import share_memory

if TYPE_CHECKING:
    from collections.abc import Mapping

    from oarlock.extension import Value
    from oarlock_cuda._rendering.source import Buffer

_ALIGNMENT = 256  # as CUDA's own allocations have, and cuBLAS's fastest kernels like
_BYTES_FOR_A_LAUNCH = 4 << 20  # copying these costs the card less than a launch costs Python
_LAUNCHES_OF_A_REPLAY = 3  # staging in, the graph, staging out


class Layout(NamedTuple):
    offsets: dict[Buffer, int]
    staged: list[Value]
    size: int


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def is_worth_a_graph(launches: int) -> bool:
    return launches > _LAUNCHES_OF_A_REPLAY


def lay_out(
    spans: Mapping[Value, range],
    internal: Mapping[Value, int],
    moving: Mapping[Value, int],
    temporary: int,
    launches: int,
) -> Layout:
    """`internal` and `moving` are sizes in bytes: of what never leaves the run, and of what may be staged."""
    shared, size = share_memory(spans, {value: aligned(size) for value, size in internal.items()})
    offsets: dict[Buffer, int] = {value: _ALIGNMENT + offset for value, offset in shared.items()}
    offsets |= {"header": 0, "temporary": _ALIGNMENT + size}
    size += _ALIGNMENT + aligned(temporary)
    budget, staged = (launches - _LAUNCHES_OF_A_REPLAY) * _BYTES_FOR_A_LAUNCH, []
    for value in sorted(moving, key=moving.__getitem__) if is_worth_a_graph(launches) else ():
        if (budget := budget - moving[value]) >= 0:
            offsets[value] = size
            size += aligned(moving[value])
            staged.append(value)
    return Layout(offsets, staged, size)
