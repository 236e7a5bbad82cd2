"""The plan compiler: fused kernels and cuBLAS, replayed as graphs."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from oarlock.extension.devices import InterpretedSegment, PlanLine
from oarlock.extension.programs import resolve
from oarlock_cuda._fallback import Fallback
from oarlock_cuda._libraries.cublas import Cublas
from oarlock_cuda._planning.grouping import is_supported
from oarlock_cuda._planning.steps import Schedule
from oarlock_cuda._probe import check_against_the_plain_path
from oarlock_cuda._runner import Runner
from oarlock_cuda._sparse.cores import SparseCores, is_two_of_four

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from oarlock.extension.devices import Segment, Storage
    from oarlock.extension.ops import Op, Spec
    from oarlock.extension.programs import Node, Value
    from oarlock_cuda._card import Card
    from oarlock_cuda._planning.steps import Step
    from oarlock_hookspecs import Array, CompiledSegment, SegmentRunner

_PRODUCTS = ("matmul", "linear", "attention", "conv2d", "conv2d_input", "conv2d_weight")
_PLANNED_EAGERLY = {*_PRODUCTS, "max_pool2d", "layer_norm", "batch_norm", "softmax", "log_softmax", "gelu"}
_PLANNED_EAGERLY |= {"oarlock.attention", "oarlock.dropped_attention"}


class CudaCompiler:
    def __init__(self, card: Card) -> None:
        self.card = card
        self.fallback = Fallback(f"plans on {card.name} run op by op, on CuPy")
        self.some_plans = Fallback(f"some plans on {card.name} run op by op, on CuPy")
        self.graphs = Fallback(f"plans on {card.name} launch their kernels one by one, and not as graphs")
        self.sparse_cores = SparseCores(self)
        self._is_checked = False

    @functools.cached_property
    def cublas(self) -> Cublas:
        return Cublas(self.card)

    def supports(self, node: Node) -> bool:
        return not self.fallback.is_taken and is_supported(node)

    def is_worth_planning(self, op: Op, inputs: Sequence[Spec], results: Sequence[Spec]) -> bool:
        """Products go to cuBLAS, and the other ops here would each be several of CuPy's kernels."""
        return op.name.removesuffix("_grad") in _PLANNED_EAGERLY

    def compile(self, segment: Segment) -> CompiledSegment:
        with self.card.lock:
            if not self._is_checked and not self.fallback.is_taken:
                try:
                    with self.card:
                        check_against_the_plain_path(self, segment)
                except Exception as error:
                    self.fallback.take(error)
                self._is_checked = True
        return InterpretedSegment(segment) if self.fallback.is_taken else CudaSegment(self, segment)


compiler_for = functools.cache(CudaCompiler)


class CudaSegment:
    def __init__(self, compiler: CudaCompiler, segment: Segment) -> None:
        self._compiler, self._schedule, self._plain = compiler, Schedule(segment), InterpretedSegment(segment)
        self._sparse_steps: dict[Step, bool] = {}  # as the latest run chose
        self._has_failed = False

    def describe(self, state: Mapping[Value, Storage]) -> list[PlanLine]:
        if self._has_failed:
            return self._plain.describe(state)
        return [
            PlanLine(step.group.nodes, f"cuda {'2:4 ' * self._is_sparse(step, state)}{step.kind}")
            for step in self._schedule.steps
        ]

    def _is_sparse(self, step: Step, state: Mapping[Value, Storage]) -> bool:
        card, fallback = self._compiler.card, self._compiler.sparse_cores.fallback
        if step.weight is None or step.weight.variable not in state or fallback.is_taken:
            return False
        variable, axis = step.weight
        return self._sparse_steps.get(step, True) and is_two_of_four(card, state[variable], axis)

    def bind(self, sizes: Mapping[str, int], constants: Mapping[Value, Array]) -> SegmentRunner:
        card = self._compiler.card
        for node in self._schedule.segment.nodes:  # invalid sizes raise here, and cause no fallback
            resolve((node.attributes, *(value.spec.shape for value in node.outputs)), sizes)
        if not self._has_failed and not self._has_empty_max(sizes):
            try:
                with card.lock, card:
                    return Runner(self._compiler, self._schedule, sizes, constants, self._sparse_steps)
            except Exception as error:
                self._compiler.some_plans.take(error)
                self._has_failed = True
        return self._plain.bind(sizes, constants)

    def _has_empty_max(self, sizes: Mapping[str, int]) -> bool:
        """A max over an empty axis is an error, which the eager kernels raise."""
        return any(
            resolve(node.inputs[0].spec.shape[axis], sizes) == 0
            for step in self._schedule.steps
            for node in step.group.nodes
            if node.op.name == "max"
            for axis in node.attributes["axes"]
        )
