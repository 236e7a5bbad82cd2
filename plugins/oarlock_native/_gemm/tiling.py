"""Where a mask's kept positions lie in split tiles, and the launches that move values in and out of those."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from oarlock.extension.sparsity import NMPattern, PackedWeight
from oarlock_native._gemm.sparse import SplitB
from oarlock_native._kernels.tiles import expand_tiles, gather_tiles, transpose_tiles
from oarlock_native._lowering.commands import run_once
from oarlock_native._runtime.memory import aligned_bytes, aligned_copy, ceil_div

if TYPE_CHECKING:
    from collections.abc import Hashable

    from numpy.typing import NDArray

    from oarlock_native._codegen.builder import Launch
    from oarlock_native._codegen.targets import Target
    from oarlock_native._kernels.sparse_layout import SparseLayout
    from oarlock_native._lowering.steps import Lowering

_FLOAT32 = np.dtype("float32")


def _empty(shape: tuple[int, ...]) -> NDArray[np.float32]:
    return aligned_bytes(_FLOAT32.itemsize * math.prod(shape)).view(_FLOAT32).reshape(shape)


@attrs.frozen(eq=False, repr=False)
class Tiling:
    """A group that keeps fewer than it could has slots for some pruned positions too. They hold zeros.

    Attributes:
        shape: The mask's.
        order: With its axes in this order, it is the matrix `[K, N]`. The last two are inputs and outputs.
        words: The positions.
        kept: For each slot, whether the mask keeps it.
    """

    target: Target
    layout: SparseLayout
    shape: tuple[int, ...]
    order: tuple[int, ...]
    words: NDArray[np.uint32]
    kept: NDArray[np.bool_]

    @classmethod
    def of(
        cls, mask: NDArray[np.bool_], order: tuple[int, ...], layout: SparseLayout, target: Target
    ) -> Tiling | None:
        """`None` unless the mask has the layout's pattern along its inputs."""
        *window, inputs, N = (arranged := mask.transpose(order)).shape
        pattern, matrix, lanes = NMPattern(layout.keep, layout.m), arranged.reshape(-1, N), target.lanes
        if (
            layout.depth % lanes
            or (math.prod(window) > 1 and inputs % layout.m)
            or pattern.violations(matrix)
        ):
            return None
        matrix = np.pad(matrix, [(0, -len(matrix) % layout.depth), (0, -N % lanes)])
        packed, strips = PackedWeight.pack(matrix, pattern), ceil_div(N, lanes)
        positions = packed.positions().reshape(-1, layout.slots, strips, lanes)
        words = np.zeros((len(positions), strips, lanes), np.uint32)
        for slot in range(layout.slots):
            words |= positions[:, slot].astype(np.uint32) << np.uint32(slot * layout.bits)
        kept = packed.values.reshape(-1, strips, lanes)
        return cls(
            target, layout, mask.shape, order, *(aligned_copy(one.swapaxes(0, 1)) for one in (words, kept))
        )

    def __repr__(self) -> str:
        return f"{self.layout.keep}:{self.layout.m}"

    @property
    def arranged(self) -> tuple[int, ...]:
        """`shape`, in `order`."""
        return tuple(self.shape[axis] for axis in self.order)

    @property
    def K(self) -> int:
        return math.prod(self.arranged[:-1])

    @property
    def N(self) -> int:
        return self.arranged[-1]

    @property
    def strips(self) -> int:
        return len(self.words)

    @property
    def chunks(self) -> int:
        return len(self.words[0])

    def transposed(self, mask: NDArray[np.bool_]) -> Tiling | None:
        """That of the same mask with its inputs and outputs swapped, if `transposing` can fill it."""
        *window, inputs, outputs = self.arranged
        if math.prod(window) > 1 and (inputs % self.layout.depth or outputs % self.layout.depth):
            return None
        return Tiling.of(mask, (*self.order[:-2], *self.order[:-3:-1]), self.layout, self.target)

    def _arguments(self, tiles: object, matrix: object) -> dict[str, object]:
        sizes = {"K": self.K, "N": self.N, "chunks": self.chunks}
        return {"b_tiles": tiles, "b_words": self.words, "dense": matrix, **sizes}

    def tasks(self, lowering: Lowering) -> int:
        """For any pass over the tiles."""
        tasks: int = lowering.tasks(self.K * self.N / 4, self.chunks)
        return tasks

    def expanding(self, tasks: int, tiles: object, matrix: object) -> Launch:
        return expand_tiles(self.target, self.layout).launch(tasks, **self._arguments(tiles, matrix))

    def gathering(self, tasks: int, matrix: object, tiles: object, *, is_one_line: bool = False) -> Launch:
        """`is_one_line` says that `matrix` is one line, which stands for all."""
        kernel, pitch = gather_tiles(self.target, self.layout), 0 if is_one_line else self.N
        return kernel.launch(tasks, pitch=pitch, **self._arguments(tiles, matrix))

    def transposing(self, lowering: Lowering, tiles: Hashable, other: Tiling) -> tuple[SplitB, Launch]:
        """The same weight in the tiles of `other`, which last for one step."""
        result, taps = lowering.temporary(_FLOAT32.itemsize * other.kept.size), math.prod(self.arranged[:-2])
        launch = transpose_tiles(self.target, self.layout).launch(
            self.tasks(lowering),
            b_tiles=tiles,
            b_words=self.words,
            result_tiles=result,
            result_words=other.words,
            taps=taps,
            chunks=self.chunks // taps,
            strips=self.strips,
            result_chunks=other.chunks // taps,
            result_strips=other.strips,
        )
        return SplitB(result, other.words), launch

    def gathered(self, dense: NDArray[np.float32]) -> NDArray[np.float32]:
        """The tiles of an array, with zeros in the slots that are not kept."""
        run_once(self.gathering(1, dense.transpose(self.order), tiles := _empty(self.kept.shape)))
        if not self.kept.all():
            tiles[~self.kept] = 0
        return tiles

    def expanded(self, tiles: NDArray[np.float32], result: NDArray[Any] | None = None) -> NDArray[np.float32]:
        """The array that `tiles` stand for, in `result` if that is given."""
        result = _empty(self.shape) if result is None else result
        arranged = result.transpose(self.order)
        matrix = arranged if arranged.flags.c_contiguous else _empty(self.arranged)
        run_once(self.expanding(1, tiles, matrix))
        if matrix is not arranged:
            arranged[...] = matrix
        return result
