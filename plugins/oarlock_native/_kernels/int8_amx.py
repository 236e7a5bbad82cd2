"""The int8 GEMM's sums on AMX, whose tile registers multiply 16 rows by 64 inputs by 16 outputs at once.

A block of A is first copied into tiles. A dense panel of B is already in their order. AMX has no sparse
product, so a sparse panel is expanded in the L1 cache, and what it saves is the reading of memory.
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

from llvmlite import ir

from oarlock_native._codegen.expressions import I8, I32, I64, Expr, call
from oarlock_native._kernels import amx
from oarlock_native._kernels.int8_layout import shuffled

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

    from oarlock_native._codegen.builder import KernelBuilder
    from oarlock_native._codegen.expressions import Pointer
    from oarlock_native._kernels.int8_layout import Int8Layout

TILE_ROWS, TILE_DEPTH = 16, 64
TALLEST_BLOCK = 132  # in rows
_LINE, _TILE_BYTES = 64, 1024
_CACHED_STEPS = 12  # so many tiles deep, a panel stays in L1 while the rows pass
_A, _B = 4, 6  # the first of two tile registers for each; the first four have the sums


class Amx:
    """For panels of two vectors. `fetch` is called once for each step of 64 inputs in each pass."""

    def __init__(self, f: KernelBuilder, layout: Int8Layout) -> None:
        self.f, self.layout = f, layout
        self.steps = f.size("steps")
        self.a = f.buffer("blocks", I8) + f.thread() * f.size("block_bytes")
        self.expanded = f.scratch.of(I8) + 16 * TALLEST_BLOCK  # after the table of rows
        self.sums = self.expanded + _CACHED_STEPS * 2 * _TILE_BYTES
        amx.configure(f, self.sums)

    def release(self) -> None:
        amx.release(self.f)

    def _do(self, name: str, *operands: ir.Value | int) -> None:
        amx.do(self.f, name, *operands)

    def _vector(self, element: ir.Type, numbers: Sequence[int]) -> Expr:
        return Expr(self.f.code, ir.Constant(ir.VectorType(element, len(numbers)), list(numbers)))

    def pack(self, table: Pointer, rows: Expr) -> None:
        """Each row's runs go end to end. Zeros fill its last tile, and cancel what follows B's last chunk."""
        f, run_bytes = self.f, self.f.size("run_bytes")
        with f.loop(0, rows) as row:
            line = self.a + (row // TILE_ROWS * self.steps * _TILE_BYTES + row % TILE_ROWS * _LINE)
            (line + (self.steps - 1) * _TILE_BYTES).store(self._vector(I8, [0] * _LINE))
            start, k = self.a.at((table + row * 2).load()), f.variable(f.number(0))
            with f.loop(0, f.size("runs0")) as outer, f.loop(0, f.size("runs1")) as inner:
                run = start + (outer * f.size("run_stride0") + inner * f.size("run_stride1"))
                done = f.variable(f.number(0))
                with f.repeat(lambda: done.get() < run_bytes):
                    within = k.get() % TILE_DEPTH
                    count = (run_bytes - done.get()).min(-within + TILE_DEPTH)
                    place = line + (k.get() // TILE_DEPTH * _TILE_BYTES + within)
                    for is_whole in f.either(count >= TILE_DEPTH):
                        mask = None if is_whole else self._vector(I8, range(_LINE)) < count.convert(I8)
                        place.store_where((run + done.get()).load_where(mask, _LINE), mask)
                    done.set(done.get() + count)
                    k.set(k.get() + count)

    def multiply(
        self, chunks: Pointer, rows: Expr, fetch: Callable[[], None]
    ) -> Iterator[tuple[Expr, list[Expr]]]:
        """Writes a loop's body for each row and its vectors of sums."""
        f, step_bytes = self.f, self.layout.chunk_vectors * _LINE * TILE_DEPTH // self.layout.rows.depth
        with f.loop(0, self.steps, _CACHED_STEPS) as first:
            end, b = (first + _CACHED_STEPS).min(self.steps), chunks + first * step_bytes
            if self.layout.is_sparse:
                self._expand(b, end - first, fetch)
                b = self.expanded
            with f.loop(0, rows, 2 * TILE_ROWS) as top:
                sums = self.sums + (self.steps > _CACHED_STEPS).select(top, 0) * (2 * _LINE)
                for is_tall in f.either(rows - top > TILE_ROWS):
                    self._add(1 + is_tall, top, b, sums, (first, end), fetch)
                with f.when(end >= self.steps), f.loop(0, (rows - top).min(2 * TILE_ROWS)) as row:
                    yield top + row, [(sums + (row * 2 + n) * _LINE).of(I32).load(16) for n in range(2)]

    def _add(
        self,
        height: int,
        top: Expr,
        b: Pointer,
        sums: Pointer,
        steps: tuple[Expr, Expr],
        fetch: Callable[[], None],
    ) -> None:
        f, (first, end), pitch = self.f, steps, I64(2 * _LINE)
        homes = [(sums + (n // 2 * 2 * _TILE_BYTES + n % 2 * _LINE)).value for n in range(2 * height)]
        for is_first in f.either(first < 1):
            for n, home in enumerate(homes):
                self._do(*(("tilezero", n) if is_first else ("tileloadd64", n, home, pitch)))
        with f.loop(first, end) as step:
            for down in range(height):
                a = self.a + ((top // TILE_ROWS + down) * self.steps + step) * _TILE_BYTES
                self._do("tileloaddt164", _A + down, a.value, I64(_LINE))  # which leaves B in L1
                for across in range(2):
                    if not down:
                        own = b + ((step - first) * (2 * _TILE_BYTES) + across * _LINE)
                        self._do("tileloadd64", _B + across, own.value, pitch)
                    self._do("tdpbusd", 2 * down + across, _A + down, _B + across)
            fetch()
        for n, home in enumerate(homes):
            self._do("tilestored64", n, home, pitch)

    def _expand(self, chunks: Pointer, steps: Expr, fetch: Callable[[], None]) -> None:
        """A chunk's two steps of two groups become four dense chunks."""
        f, layout = self.f, self.layout
        with f.loop(0, steps) as step:
            fetch()
            with f.loop(step * 4, step * 4 + 4) as number:
                chunk, dense = (
                    chunks + number * (layout.chunk_vectors * _LINE),
                    self.expanded + number * (8 * _LINE),
                )
                vectors = [(chunk + n * _LINE).load(_LINE) for n in range(layout.chunk_vectors)]
                positions, weights = vectors[: layout.position_vectors], vectors[layout.position_vectors :]
                for half, group in itertools.product(range(2), repeat=2):
                    shuffles = [
                        self._scattering(one.reinterpret(I32) >> 4 * half, group) for one in positions
                    ]
                    for n in range(2):
                        values = shuffled(f.target, weights[2 * half + n], shuffles[n % len(shuffles)])
                        (dense + (4 * half + 2 * group + n) * _LINE).store(values)

    def _scattering(self, nibbles: Expr, group: int) -> Expr:
        """The byte shuffle that puts each lane's two weights of a group at their positions, among zeros."""
        picks = [0 if byte == n % 4 else 1 if byte == n // 4 else 128 for n in range(16) for byte in range(4)]
        table, positions = self._vector(I8, picks).reinterpret(I32).value, nibbles & 0x03030303
        index = (positions | positions >> 6) >> 16 * group
        found = call(self.f.code, "llvm.x86.avx512.permvar.si.512", table.type, table, index.value)
        return found.reinterpret(I8) | self._vector(I8, [n % 16 // 4 * 4 + 2 * group for n in range(_LINE)])
