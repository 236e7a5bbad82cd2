"""How long values are needed, and how they can share memory."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from oarlock._kernel.static.fusion import Group
    from oarlock._kernel.static.program import Value


def lifetimes(groups: Sequence[Group], aliases: Mapping[Value, Value] | None = None) -> dict[Value, range]:
    """The groups during which each of their outputs must exist. A use of an alias is a use of its owner."""
    spans: dict[Value, range] = {}
    for index, group in enumerate(groups):
        for value in group.inputs + group.outputs:
            owner = aliases.get(value, value) if aliases else value
            if owner in spans:
                spans[owner] = range(spans[owner].start, index + 1)
            elif owner in group.outputs:
                spans[owner] = range(index, index + 1)
    return spans


def share_memory(spans: Mapping[Value, range], sizes: Mapping[Value, int]) -> tuple[dict[Value, int], int]:
    """An offset in one block for each value of `sizes`, and the block's size.

    Values overlap only if their lifetimes do not. Offsets are sums of sizes, so pass aligned sizes.
    """
    offsets: dict[Value, int] = {}
    alive: list[Value] = []
    total = 0
    for value in sorted(sizes, key=lambda value: spans[value].start):
        alive = sorted(
            (other for other in alive if spans[other].stop > spans[value].start), key=offsets.__getitem__
        )
        offset = 0
        for other in alive:
            if offsets[other] - offset >= sizes[value]:
                break
            offset = max(offset, offsets[other] + sizes[other])
        offsets[value] = offset
        alive.append(value)
        total = max(total, offset + sizes[value])
    return offsets, total
