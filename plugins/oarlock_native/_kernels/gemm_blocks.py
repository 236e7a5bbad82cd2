"""What the dense GEMMs share: the walk over blocks of B, and a tile's way from C and back."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from oarlock_native._codegen.expressions import F32, I16, first_lanes
from oarlock_native._kernels.endings import Ending, ender
from oarlock_native._kernels.narrow import NARROW, to_bits
from oarlock_native._kernels.panels import PANEL_VECTORS

if TYPE_CHECKING:
    from collections.abc import Iterator

    from oarlock_native._codegen.builder import KernelBuilder
    from oarlock_native._codegen.expressions import Expr, Pointer


class Block(NamedTuple):
    """`k_count` words of K from `k0`, for rows `top` to `bottom` and columns `first` to `end` of one item."""

    item: Expr
    a: Pointer
    top: Expr
    bottom: Expr
    first: Expr
    end: Expr
    k0: Expr
    k_count: Expr
    is_last: Expr
    b: Pointer  # its first panel
    panels: Expr
    panel_step: Expr
    coming: Pointer  # the block to fetch meanwhile


def blocks(f: KernelBuilder, *, in_pairs: bool) -> Iterator[Block]:
    """Writes a loop's body for each block of this task.

    A unit of work is a rectangle of `task_rows` by `task_panels`, summed over `kc` words of K at a time. B is
    in `b_panels` already, or else `pack_b` packs each block of it into the scratch memory.
    """
    M, N, task_rows, task_panels, kc, padded_K = f.sizes("M N task_rows task_panels kc padded_K")
    K = (f.size("K") + 1) >> 1 if in_pairs else f.size("K")
    width, packs = PANEL_VECTORS * f.lanes, f.size("pack_b") > 0
    panels, row_tasks = (N + (width - 1)) // width, (M + task_rows - 1) // task_rows
    rectangles = row_tasks * ((panels + task_panels - 1) // task_panels)
    panel_step = packs.select(kc, padded_K) * width

    with f.loop(*f.task_range(f.size("batch") * rectangles)) as unit:
        item, top = unit // rectangles, unit % row_tasks * task_rows
        first_panel = unit % rectangles // row_tasks * task_panels
        bottom, own_panels = (top + task_rows).min(M), (panels - first_panel).min(task_panels)
        first, end = first_panel * width, ((first_panel + own_panels) * width).min(N)
        a = f.buffer("a", I16 if in_pairs else F32) + item * f.size("a_stride")

        with f.loop(0, K.max(1), kc) as k0:
            k_count, is_last = (K - k0).min(kc), k0 + kc >= K
            f.delegate("pack_b", item, k0, k_count, first, end)
            b = (f.buffer("b_panels") + (first_panel * panel_step + k0 * width)).unless(packs, f.scratch)
            # After the last block it is this one, since asking for unmapped memory is very slow.
            onward = (first_panel + own_panels * 2 <= panels).select(own_panels * panel_step - k0 * width, 0)
            coming = b + packs.select(0, is_last.select(onward, kc * width))
            yield Block(
                item, a, top, bottom, first, end, k0, k_count, is_last, b, own_panels, panel_step, coming
            )


def hand_on(f: KernelBuilder, block: Block, top: Expr, bottom: Expr) -> None:
    """These rows go to `epilogue`, if their sums are complete."""
    with f.when(block.is_last):
        above = block.item * f.size("M")
        f.delegate("epilogue", above + top, above + bottom, block.first, block.end)


class Sums:
    """A vector at each of `starts` in each of `rows`, from the bias or the earlier blocks' sum on."""

    def __init__(
        self, f: KernelBuilder, block: Block, rows: list[Expr], starts: list[Expr], ending: Ending
    ) -> None:
        self._f, self._is_last, self._starts, N = f, block.is_last, starts, f.size("N")
        self._dtype = next((name for name in ending if name in NARROW), None)
        self._ending = tuple(name for name in ending if name != self._dtype)
        self._offsets = [(block.item * f.size("M") + row) * N for row in rows]
        self._c_rows = [f.buffer("c") + offset for offset in self._offsets]
        self.final_rows = (
            [f.buffer("narrowed", I16) + one for one in self._offsets] if self._dtype else self._c_rows
        )

        is_later = block.k0 > 0
        self._is_apart = is_later & (f.size("sums_blocks_apart") > 0)  # summed from zero, and then added
        known = is_later.select(self._is_apart.select(0, N), f.size("bias_count"))
        masks = [first_lanes(known - start, f.lanes) for start in starts]
        self.tile = [
            [f.variable((source + start).load_where(mask)) for start, mask in zip(starts, masks, strict=True)]
            for source in (f.buffer("bias").unless(is_later, c) for c in self._c_rows)
        ]

    def store(self) -> None:
        f, tile, starts, dtype, N = self._f, self.tile, self._starts, self._dtype, self._f.size("N")
        masks = [first_lanes(N - start, f.lanes) for start in starts]
        with f.when(self._is_apart):
            for sums, c in zip(tile, self._c_rows, strict=True):
                for total, start, mask in zip(sums, starts, masks, strict=True):
                    total.set(total.get() + (c + start).load_where(mask))
        if self._ending:
            with f.when(self._is_last):
                ended = ender(f, self._ending)
                for sums, offset in zip(tile, self._offsets, strict=True):
                    for total, start, mask in zip(sums, starts, masks, strict=True):
                        total.set(ended(total.get(), offset + start, mask))
        for narrows in f.either(self._is_last) if dtype else [False]:
            rows = self.final_rows if narrows else self._c_rows
            # A masked store is slow, but for AVX-512's.
            for whole in [False] if f.target.has("avx512bw") else f.either(starts[-1] + f.lanes <= N):
                for sums, row in zip(tile[::-1], rows[::-1], strict=True):  # a row goes after its repeats
                    for total, start, mask in zip(sums, starts, masks, strict=True):
                        values = to_bits(total.get(), dtype) if narrows and dtype else total.get()
                        (row + start).store_where(values, None if whole else mask)
