"""The step for a matrix product: which kernel, which packing, and how the work is cut."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from oarlock.extension import find_pattern, product_weight
from oarlock_native._builder import THREAD_SCRATCH_BYTES
from oarlock_native._commands import run_once
from oarlock_native._kernels.dense import PANEL_VECTORS, dense_product
from oarlock_native._kernels.panels import DEPTH_IN_A_SHARE, pack_panels
from oarlock_native._kernels.sparse_few_rows import pad_rows, sparse_few_rows
from oarlock_native._kernels.sparse_layout import Layout, pack_sparse
from oarlock_native._kernels.sparse_many_rows import sparse_many_rows
from oarlock_native._memory import aligned_bytes, ceil_div, round_up

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from numpy.typing import NDArray

    from oarlock.extension import Group, Node, Storage, Value
    from oarlock_native._builder import Launch
    from oarlock_native._lowering import Lowering

_FEW_ROWS = 12  # up to here, picking inputs within vectors beats transposing them
_PANEL_ROWS = 64
_DENSE_TASK_COLUMNS = 128  # their packed weights stay in the second-level cache while the rows go by
_SPARSE_TASK_COLUMNS = 256  # and so do the sums of these


class _Sizes(NamedTuple):
    rows: int
    depth: int
    columns: int


class ProductStep:
    """`matmul` or `linear` with a matrix on the right. If that is a pruned weight, the kernel is sparse."""

    @staticmethod
    def supports(node: Node) -> bool:
        if node.op.name not in ("matmul", "linear"):
            return False
        left, right = (value.spec for value in node.inputs[:2])
        stacked_and_flipped = len(left.shape) > 2 and node.attributes.get("transpose_x")
        return left.dtype == "float32" and len(right.shape) == 2 and not stacked_and_flipped

    def __init__(self, group: Group) -> None:
        self.group = group
        (self._node,) = group.nodes
        self._left, self._right, *self._bias = self._node.inputs
        self._flip_left = bool(self._node.attributes.get("transpose_x"))
        self._flip_right = bool(self._node.attributes.get("transpose_y"))

    def label(self, state: Mapping[Value, Storage]) -> str:
        layout = self._layout(state)
        return "dense product" if layout is None else f"sparse {layout.keep}:{layout.m} product"

    def _layout(self, state: Mapping[Value, Storage]) -> Layout | None:
        weight = product_weight(self._node)
        if weight is None or self._flip_left or self._right not in state:
            return None
        pattern = find_pattern(state[self._right], weight[1])
        if pattern is None or 2 * pattern.keep > pattern.m:  # with more than half kept, dense is as fast
            return None
        layout = Layout(pattern.keep, pattern.m)
        return layout if layout.groups else None

    def launches(self, lowering: Lowering) -> list[Launch]:
        *leading, columns = lowering.shape(self._node.outputs[0].spec.shape)
        sizes = _Sizes(math.prod(leading), lowering.shape(self._right.spec.shape)[self._flip_right], columns)
        if not sizes.rows or not columns:
            return []
        arguments: dict[str, Any] = {
            "rows": sizes.rows,
            "depth": sizes.depth,
            "columns": columns,
            "result": self._node.outputs[0],
            # Without a bias, no element of this one is read.
            "bias": self._bias[0] if self._bias else self._node.outputs[0],
            "bias_count": columns if self._bias else 0,
        }
        layout = self._layout(lowering.state)
        if layout is None:
            return self._dense(lowering, sizes, arguments)
        arguments["chunks"] = ceil_div(sizes.depth, layout.depth)
        arguments["padded_depth"] = round_up(arguments["chunks"] * layout.depth, lowering.target.lanes)
        packing = self._pack_sparse(lowering, layout, sizes, arguments)
        few_rows = sizes.rows <= _FEW_ROWS and layout.m == 4
        return packing + (self._few_rows if few_rows else self._many_rows)(lowering, layout, sizes, arguments)

    def _packed(
        self,
        lowering: Lowering,
        arguments: dict[str, Any],
        key: object,
        size: int,
        pack: Callable[..., Launch],
    ) -> list[Launch]:
        """Put the packed right operand in `arguments`. A constant weight is packed once."""
        if self._right.kind != "state" or self._right in lowering.mutable:
            arguments["packed"] = lowering.temporary(size)
            return [pack(source=self._right, packed=arguments["packed"])]
        storage = lowering.state[self._right]

        def build() -> NDArray[Any]:
            packed = aligned_bytes(size)
            run_once(pack(source=storage.array, packed=packed))
            return packed

        arguments["packed"] = storage.derived((lowering.target, key, self._flip_right), build)
        return []

    def _dense(self, lowering: Lowering, sizes: _Sizes, arguments: dict[str, Any]) -> list[Launch]:
        (rows, depth, columns), target = sizes, lowering.target
        width = PANEL_VECTORS * target.lanes
        panels = ceil_div(columns, width)
        arguments["padded_depth"] = padded_depth = round_up(depth, target.lanes)

        def pack(**buffers: object) -> Launch:
            kernel = pack_panels(target, flipped=self._flip_right, finite_only=False)
            tasks = lowering.tasks(depth * columns, panels * ceil_div(padded_depth, DEPTH_IN_A_SHARE))
            return kernel.launch(
                tasks, depth=depth, columns=columns, width=width, padded_depth=padded_depth, **buffers
            )

        packing = self._packed(lowering, arguments, "dense", 4 * panels * width * padded_depth, pack)

        # A few rows get a wide tile, which still has enough sums in flight.
        full_tile = (6 if target.registers < 32 else 8, 1)
        tile_rows, tile_panels = full_tile if self._flip_left or rows > 3 else (1, 4) if rows == 1 else (3, 2)
        row_tiles, column_tiles = ceil_div(rows, tile_rows), ceil_div(panels, tile_panels)
        tasks = lowering.tasks(max(rows, 4) * depth * columns / width, row_tiles * column_tiles)
        column_tasks = min(
            column_tiles, max(tasks, ceil_div(columns, _DENSE_TASK_COLUMNS) if row_tiles > 1 else 1)
        )
        task_panels = ceil_div(column_tiles, column_tasks) * tile_panels
        column_tasks = ceil_div(panels, task_panels)
        task_rows = ceil_div(row_tiles, ceil_div(tasks, column_tasks)) * tile_rows
        launch = dense_product(target, tile_rows, tile_panels, flipped=self._flip_left).launch(
            column_tasks * ceil_div(rows, task_rows),
            left=self._left,
            task_rows=task_rows,
            task_panels=task_panels,
            **arguments,
        )
        return [*packing, launch]

    def _pack_sparse(
        self, lowering: Lowering, layout: Layout, sizes: _Sizes, arguments: dict[str, Any]
    ) -> list[Launch]:
        (_, depth, columns), target, chunks = sizes, lowering.target, arguments["chunks"]
        strips = ceil_div(columns, target.lanes)

        def pack(**buffers: object) -> Launch:
            kernel = pack_sparse(target, layout, flipped=self._flip_right)
            tasks = lowering.tasks(depth * columns, strips)
            return kernel.launch(tasks, depth=depth, columns=columns, chunks=chunks, **buffers)

        return self._packed(
            lowering, arguments, layout, 4 * strips * chunks * layout.vectors * target.lanes, pack
        )

    def _few_rows(
        self, lowering: Lowering, layout: Layout, sizes: _Sizes, arguments: dict[str, Any]
    ) -> list[Launch]:
        (rows, depth, columns), target, padded_depth = sizes, lowering.target, arguments["padded_depth"]
        left = lowering.temporary(4 * rows * padded_depth)
        padding = pad_rows(target).launch(
            1, source=self._left, packed=left, rows=rows, depth=depth, padded_depth=padded_depth
        )
        tile_rows = ceil_div(rows, ceil_div(rows, 4))
        tile_strips = 4 if tile_rows < 3 else 2
        tasks = lowering.tasks(
            max(rows, 4) * depth * columns / 16, ceil_div(columns, tile_strips * target.lanes)
        )
        return [
            padding,
            sparse_few_rows(target, layout, tile_rows, tile_strips).launch(tasks, left=left, **arguments),
        ]

    def _many_rows(
        self, lowering: Lowering, layout: Layout, sizes: _Sizes, arguments: dict[str, Any]
    ) -> list[Launch]:
        (rows, depth, columns), target, padded_depth = sizes, lowering.target, arguments["padded_depth"]
        # A wide panel loads fewer weights for each multiply-add, and a narrow one has less padding.
        choices = [vectors for vectors in (8, 4, 2, 1) if vectors * target.lanes <= _PANEL_ROWS]
        vectors = min(choices, key=lambda count: ceil_div(rows, count * target.lanes) * (count + 1))
        width = vectors * target.lanes
        panels = ceil_div(rows, width)

        left = lowering.temporary(4 * panels * width * padded_depth)
        transposing = pack_panels(target, flipped=True, finite_only=True).launch(
            lowering.tasks(rows * depth, panels * ceil_div(padded_depth, DEPTH_IN_A_SHARE)),
            source=self._left,
            depth=depth,
            columns=rows,
            packed=left,
            width=width,
            padded_depth=padded_depth,
        )
        strips = ceil_div(columns, target.lanes)
        most_columns = min(_SPARSE_TASK_COLUMNS, THREAD_SCRATCH_BYTES // (4 * width))
        tasks = lowering.tasks(rows * depth * columns / 24, panels * strips)
        task_strips = min(ceil_div(strips, ceil_div(tasks, panels)), most_columns // target.lanes)
        product = sparse_many_rows(target, layout, vectors).launch(
            panels * ceil_div(strips, task_strips), left=left, task_strips=task_strips, **arguments
        )
        return [transposing, product]
