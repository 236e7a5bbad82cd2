"""How both sparse kernels hold an n:m weight, and the kernels that lay one out so.

The outputs are cut into strips of one vector, and the inputs into chunks. A strip's chunk is one vector of
32-bit words, with the positions of each output's kept weights, and then a vector of weights for each "slot".
At 2:4, a chunk is 32 inputs in 17 vectors.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import attrs

from oarlock_native._codegen.builder import KernelBuilder, kernel
from oarlock_native._codegen.expressions import BOOL, I8, I32, I64
from oarlock_native._kernels.panels import Matrix, Packing
from oarlock_native._runtime.memory import round_up

if TYPE_CHECKING:
    from oarlock_native._codegen.expressions import Expr

_CHUNK_DEPTH = 32


@attrs.frozen
class SparseLayout:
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
def pack_sparse(f: KernelBuilder, layout: SparseLayout, is_transposed: bool, packing: Packing) -> None:
    """From a dense weight. Declines one with too many non-zeros in a group."""
    matrix = Matrix.from_arguments(f, is_transposed=is_transposed, packing=packing)
    packed, chunks = f.buffer("packed"), f.size("chunks")
    broken = f.variable(f.vector(0, BOOL))
    first, end = f.task_range((matrix.N + (f.lanes - 1)) // f.lanes)
    with f.loop(0, chunks) as chunk, f.loop(first, end) as strip:
        with f.loop(0, round_up(layout.depth, f.lanes), f.lanes) as k:
            for n, vector in enumerate(matrix.square(f, chunk * layout.depth + k, strip * f.lanes)):
                (f.scratch + (k + n) * f.lanes).store(vector)

        target = packed + (strip * chunks + chunk) * (layout.vectors * f.lanes)
        word = f.variable(f.vector(0, I32))
        with f.loop(0, layout.groups) as group:
            members = [(f.scratch + (group * layout.m + n) * f.lanes).load(f.lanes) for n in range(layout.m)]
            weights, positions, found = compact(f, members, layout.keep)
            broken.set(broken.get() | (found > layout.keep))
            for n, (weight, position) in enumerate(zip(weights, positions, strict=True)):
                slot = group * layout.keep + n
                (target + (slot + 1) * f.lanes).store(weight)
                word.set(word.get() | position << (slot * layout.bits).convert(I32))
        target.of(I32).store(word.get())
    f.decline_if(broken.get().any())


@kernel
def tile_packed(f: KernelBuilder, layout: SparseLayout, paired: bool) -> None:
    """From the operands of a packed op, `[groups, keep, N, taps]`. K is the taps, and within each the groups.

    Each output gets its own copy of `paired` positions. A position outside its group is declined.
    """
    values, indices, packed = f.buffer("values"), f.buffer("indices", I8), f.buffer("packed")
    N, taps, slots_per_tap, chunks = f.sizes("N taps slots_per_tap chunks")
    masks = (N + 1) >> 1 if paired else N
    last_byte, largest = (slots_per_tap * masks * taps * layout.bits - 1) >> 3, f.variable(f.number(0))
    first, end = f.task_range((N + (f.lanes - 1)) // f.lanes)
    with f.loop(0, chunks) as chunk, f.loop(first, end) as strip:
        target = packed + (strip * chunks + chunk) * (layout.vectors * f.lanes)
        for vector in range(layout.vectors):
            (target + vector * f.lanes).store(f.vector(0))
        with f.loop(0, (slots_per_tap * taps - chunk * layout.slots).min(layout.slots)) as slot:
            row = chunk * layout.slots + slot
            start = (row % slots_per_tap * N + strip * f.lanes) * taps + row // slots_per_tap
            first_position = row % slots_per_tap * masks * taps + row // slots_per_tap
            with f.loop(0, (N - strip * f.lanes).min(f.lanes)) as lane:
                element = start + lane * taps
                (target + ((slot + 1) * f.lanes + lane)).store((values + element).load())
                stored = first_position + ((strip * f.lanes + lane) >> 1) * taps if paired else element
                bit = stored * layout.bits
                bits = (indices + (bit >> 3)).load().unsigned(I64)
                if 8 % layout.bits:
                    bits |= (indices + ((bit >> 3) + 1).min(last_byte)).load().unsigned(I64) << 8
                position, word = bits >> (bit & 7) & (1 << layout.bits) - 1, target.of(I32) + lane
                largest.set(largest.get().max(position))
                word.store(word.load() | (position << slot * layout.bits).convert(I32))
    f.decline_if(largest.get() >= layout.m)


def compact(f: KernelBuilder, members: list[Expr], keep: int) -> tuple[list[Expr], list[Expr], Expr]:
    """In each lane: the first `keep` non-zeros, their positions, and how many non-zeros there were."""
    weights, positions = [f.vector(0)] * keep, [f.vector(0, I32)] * keep
    found = f.vector(0, I32)
    for position, member in enumerate(members):
        present = member.compare("!=", 0)
        for slot in range(min(keep, position + 1)):
            taken = present & found.compare("==", slot)
            weights[slot], positions[slot] = (
                taken.select(member, weights[slot]),
                taken.select(position, positions[slot]),
            )
        found += present.convert(I32)
    return weights, positions, found
