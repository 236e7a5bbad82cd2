"""The step for a loop along a sequence: the usual GEMMs and a cell's formulas, repeated within one call."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs
import numpy as np

from oarlock.extension.recurrent import buffer_shapes, scan_of
from oarlock.extension.sparsity import find_pattern
from oarlock_native._codegen import targets
from oarlock_native._codegen.builder import Repeat
from oarlock_native._gemm.choice import is_too_narrow, sparse_layout
from oarlock_native._gemm.config import GemmTypes, find_config
from oarlock_native._gemm.dense import dense_launch, packed_ahead
from oarlock_native._gemm.operands import Gemm, Weight
from oarlock_native._gemm.sparse import sparse_launches
from oarlock_native._kernels.elementwise import ELEMENTS_PER_UNIT
from oarlock_native._kernels.recurrence import share_update, start_state, update
from oarlock_native._lowering.commands import Inside
from oarlock_native._lowering.formulas import Int, later_fields, prod
from oarlock_native._lowering.steps import Step
from oarlock_native._runtime.memory import ceil_div, round_up
from oarlock_native._steps.cell_chains import chain_of

if TYPE_CHECKING:
    from collections.abc import Collection, Hashable, Mapping

    from oarlock.extension.devices import Group, Storage
    from oarlock.extension.programs import Node, Value
    from oarlock.extension.recurrent import Stage
    from oarlock_native._codegen.builder import Launch
    from oarlock_native._codegen.targets import Target
    from oarlock_native._gemm.config import GemmConfig
    from oarlock_native._kernels.dense_gemm import AForm
    from oarlock_native._kernels.sparse_layout import SparseLayout
    from oarlock_native._lowering.steps import Lowering

_FLOAT = np.dtype("float32")
_CYCLES = 6  # for one element of an update, roughly
_CACHED_WEIGHTS = 3 << 16  # so many stay in L2
_SHARED_WEIGHTS = 1 << 20  # and so many are quick for every thread to read
_WORK_IN_A_TASK = 1 << 11  # less than usual, since within a loop the workers are awake and their caches warm
_FEW_ROWS = 10


@functools.cache
def _config(target: Target) -> GemmConfig:
    """A batch has few rows and comes at every position, so it is worth a tile that divides it evenly."""
    usual = find_config(target, GemmTypes(_FLOAT, _FLOAT, _FLOAT))
    assert usual is not None

    def tile(form: AForm, M: int, panels: int) -> tuple[int, int]:
        given, even = usual.dense.tile(form, M, panels), ceil_div(M, ceil_div(M, 6))
        is_better = even > 3 and round_up(M, even) < round_up(M, given[0])
        return (even, target.registers // 16) if is_better else given

    return attrs.evolve(usual, dense=attrs.evolve(usual.dense, tile=tile))


class _Rows(NamedTuple):
    """How many go to each way of running a stage. One way gets them all."""

    whole: int  # each thread takes its rows through the stage, so that no product travels between cores
    dense: int
    sparse: int


def _choose(config: GemmConfig, threads: int, rows: int, weights: int, is_pruned: bool) -> _Rows:
    if weights <= _CACHED_WEIGHTS and rows >= max(2 * threads, 4 * is_pruned):
        return _Rows(rows, 0, 0)
    # Beyond what its GEMV is good for, the sparse kernel gains only on a whole panel of rows.
    is_sparse = is_pruned and not _FEW_ROWS < rows < config.sparse.mr
    if is_sparse:
        return _Rows(0, 0, rows)
    is_whole = threads > 1 and weights <= _SHARED_WEIGHTS and 4 * threads <= rows <= 16 * threads
    return _Rows(rows, 0, 0) if is_whole else _Rows(0, rows, 0)


class RecurrenceStep(Step):
    kind = "recurrence"

    @staticmethod
    def supports(node: Node) -> bool:
        return scan_of(node) is not None and node.inputs[0].spec.dtype == _FLOAT

    def __init__(self, group: Group, mutable: frozenset[Value]) -> None:
        super().__init__(group, mutable)
        scan = scan_of(self.node)
        assert scan is not None
        self._scan, self._config = scan, _config(targets.host())
        self._inputs = dict(zip(scan.inputs, self.node.inputs, strict=True))
        outputs = zip(scan.outputs, self.node.outputs, strict=True)
        self._outputs = {name: value for name, value in outputs if value in group.outputs}
        self._shapes = buffer_shapes(scan, [value.spec.shape for value in self.node.inputs])
        sequences = {name for name, shape in self._shapes.items() if len(shape) == 3}
        dropped = frozenset(sequences - self._outputs.keys())
        self._chains = {stage: chain_of(stage, scan.cell, dropped) for stage in scan.stages}

    def weights(self) -> Collection[Value]:
        matrices = (self._inputs[stage.weight] for stage in self._scan.stages)
        return [one for one in matrices if one.kind == "state" and one not in self.mutable]

    def _layout(self, stage: Stage, state: Mapping[Value, Storage]) -> SparseLayout | None:
        """That of a constant weight which can run on the sparse kernels."""
        weight, axis = self._inputs[stage.weight], int(stage.is_transposed)
        if weight not in self.weights() or weight not in state:
            return None
        is_narrow = is_too_narrow(self._config, int(weight.spec.shape[1 - axis]))
        return None if is_narrow else sparse_layout(find_pattern(state[weight], axis))

    def label(self, state: Mapping[Value, Storage]) -> str:
        layout = self._layout(self._scan.stages[0], state)
        return f"sparse {layout.keep}:{layout.m} {self.kind}" if layout else f"dense {self.kind}"

    def launches(self, lowering: Lowering) -> list[Any]:
        shapes = {name: lowering.shape(shape) for name, shape in self._shapes.items()}
        length, rows, _ = shapes["x"]
        written = [stage.result for stage in self._scan.stages]
        written += [name for chain in self._chains.values() for name, _ in chain.results]
        states = {
            name: self._outputs.get(name) or lowering.temporary(_FLOAT.itemsize * prod(shapes[name]))
            for name in dict.fromkeys(written)
            if len(shapes[name]) == 2
        }
        buffers: dict[str, Hashable] = {**self._inputs, **self._outputs, **states}
        buffers["counter"] = counter = lowering.temporary(8)
        start = start_state(lowering.target).launch
        before = [start(1, state=counter, count=2, source=counter, given=0, length=length)]
        for name, state in states.items():
            count, source = prod(shapes[name]), self._inputs.get(name)
            given = count if source else 0
            before.append(start(1, state=state, count=count, source=source or state, given=given, length=1))

        body: list[Launch] = []
        for stage in self._scan.stages:
            gemm = Gemm(
                config=self._config,
                a=buffers[stage.source],
                b=(weight := self._inputs[stage.weight]),
                c=buffers[stage.result],
                M=rows,
                N=shapes[stage.result][1],
                K=shapes[stage.source][1],
                transpose_b=stage.is_transposed,
            )
            if weight in self.weights():
                gemm = attrs.evolve(gemm, b=Weight(weight, (0, 1)))
            else:
                panels, pack = packed_ahead(lowering, gemm)
                gemm = attrs.evolve(gemm, b=panels)
                before.append(pack)
            body += self._stage(lowering, stage, gemm, self._update(lowering, stage, shapes, buffers))
        lowering.work *= length
        return [*before, Repeat(body, length, counter)]

    def _stage(self, lowering: Lowering, stage: Stage, gemm: Gemm, then: Launch) -> list[Launch]:
        layout, size = self._layout(stage, lowering.state), gemm.N * gemm.K
        rows = later_fields(_Rows, _choose, self._config, lowering.threads, gemm.M, size, layout is not None)
        usual, lowering.work_in_a_task = lowering.work_in_a_task, _WORK_IN_A_TASK
        launches = [
            dense_launch(lowering, attrs.evolve(gemm, M=rows.whole, epilogue=then), by_rows=True),
            dense_launch(lowering, attrs.evolve(gemm, M=rows.dense)),
            *(sparse_launches(lowering, attrs.evolve(gemm, M=rows.sparse), layout) if layout else ()),
        ]
        lowering.work_in_a_task = usual
        left, width = gemm.M - rows.whole, then.arguments["width"]
        tasks = lowering.tasks(_CYCLES * left * width, left * ceil_div(width, ELEMENTS_PER_UNIT))
        return [*launches, share_update(lowering.target).launch(tasks, rows=left, width=width, update=then)]

    def _update(
        self,
        lowering: Lowering,
        stage: Stage,
        shapes: Mapping[str, tuple[Int, ...]],
        buffers: Mapping[str, Hashable],
    ) -> Launch:
        (chain, operands, results), length, width = (
            self._chains[stage],
            shapes["x"][0],
            shapes[stage.like][-1],
        )
        arguments: dict[str, object] = {"width": width, "counter": buffers["counter"]}
        arguments["first"], arguments["direction"] = (length - 1, -1) if self._scan.is_reversed else (0, 1)
        for side, places in (("operand", operands), ("result", results)):
            for number, place in enumerate(places):
                if isinstance(place, tuple):
                    start: object = Inside(buffers[place[0]], _FLOAT.itemsize * place[1] * width)
                    shape = shapes[place[0]]
                else:
                    start, shape = np.float32(place), ()
                arguments[name := f"{side}{number}"] = start
                arguments[f"{name}_position"] = prod(shape[1:]) if shape[2:] else 0
                arguments[f"{name}_row"] = shape[-1] if shape[1:] else 0
        return update(lowering.target, chain).launch(1, **arguments)
