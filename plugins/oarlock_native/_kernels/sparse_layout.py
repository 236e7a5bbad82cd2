"""How both sparse kernels hold an n:m weight, and the kernel that packs one.

The outputs are cut into strips of one vector, and the inputs into chunks. A strip's chunk is one vector of
32-bit words, with the positions of each output's kept weights, and then a vector of weights for each "slot".
At 2:4, a chunk is 32 inputs in 17 vectors.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import attrs

from oarlock_native._builder import KernelBuilder, kernel
from oarlock_native._expressions import BOOL, I32
from oarlock_native._kernels.panels import Matrix
from oarlock_native._memory import round_up

if TYPE_CHECKING:
    from oarlock_native._expressions import Expr

_CHUNK_DEPTH = 32


@attrs.frozen
class Layout:
    keep: int
    m: int

    @property
    def bits(self) -> int:
        """The bits of one position."""
        return (self.m - 1).bit_length()

    @property
    def groups(self) -> int:
        """The groups in a chunk; zero if even one does not fit."""
        return min(32 // (self.bits * self.keep), _CHUNK_DEPTH // self.m)

    @property
    def depth(self) -> int:
        return self.groups * self.m

    @property
    def slots(self) -> int:
        return self.groups * self.keep

    @property
    def vectors(self) -> int:
        return 1 + self.slots


@kernel
def pack_sparse(k: KernelBuilder, layout: Layout, *, flipped: bool) -> None:
    """Declines a weight with too many non-zeros in a group."""
    matrix = Matrix.from_arguments(k, flipped=flipped)
    packed, chunks = k.buffer("packed"), k.size("chunks")
    broken = k.variable(k.vector(0, BOOL))
    first, end = k.share((matrix.columns + (k.lanes - 1)) // k.lanes)
    with k.loop(0, chunks) as chunk, k.loop(first, end) as strip:
        with k.loop(0, round_up(layout.depth, k.lanes), k.lanes) as level:
            for n, vector in enumerate(matrix.square(k, chunk * layout.depth + level, strip * k.lanes)):
                (k.scratch + (level + n) * k.lanes).store(vector)

        target = packed + (strip * chunks + chunk) * (layout.vectors * k.lanes)
        word = k.variable(k.vector(0, I32))
        with k.loop(0, layout.groups) as group:
            members = [(k.scratch + (group * layout.m + n) * k.lanes).load(k.lanes) for n in range(layout.m)]
            weights, positions, found = _compact(k, members, layout.keep)
            broken.set(broken.get() | (found > layout.keep))
            for n, (weight, position) in enumerate(zip(weights, positions, strict=True)):
                slot = group * layout.keep + n
                (target + (slot + 1) * k.lanes).store(weight)
                word.set(word.get() | position << (slot * layout.bits).convert(I32))
        target.of(I32).store(word.get())
    k.decline_if(broken.get().any())


def _compact(k: KernelBuilder, members: list[Expr], keep: int) -> tuple[list[Expr], list[Expr], Expr]:
    """In each lane: the first `keep` non-zeros, their positions, and how many non-zeros there were."""
    weights, positions = [k.vector(0)] * keep, [k.vector(0, I32)] * keep
    found = k.vector(0, I32)
    for position, member in enumerate(members):
        present = member.compare("!=", 0)
        for slot in range(min(keep, position + 1)):
            taken = present & found.compare("==", slot)
            weights[slot], positions[slot] = (
                taken.choose(member, weights[slot]),
                taken.choose(position, positions[slot]),
            )
        found += present.convert(I32)
    return weights, positions, found
