"""The steps that run a chain: fused loops, fused rows, and the epilogues of other steps."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

import attrs
import numpy as np

from oarlock.extension.ops import Spec, is_float, is_narrow
from oarlock_native._codegen import targets
from oarlock_native._gemm.operands import FusedEnding
from oarlock_native._kernels.chain import ELEMENTS, OPERATIONS, REDUCTIONS, Chain, Term
from oarlock_native._kernels.elementwise import (
    ELEMENTS_PER_UNIT,
    by_rows,
    elementwise,
    epilogue,
    staged_epilogue,
)
from oarlock_native._kernels.endings import BOUNDS
from oarlock_native._kernels.narrow import can_convert
from oarlock_native._lowering.formulas import Int, largest, prod
from oarlock_native._lowering.steps import Step
from oarlock_native._runtime.memory import ceil_div

if TYPE_CHECKING:
    from collections.abc import Hashable, Mapping, Sequence

    from oarlock.extension.devices import Group, Storage
    from oarlock.extension.ops import Shape
    from oarlock.extension.programs import Node, Value
    from oarlock_native._codegen.builder import Launch
    from oarlock_native._lowering.steps import Lowering

_ONLY_FLOATS = {"power": True, "floor_divide": False, "remainder": False}  # or else only integers


class Loop:
    """Nodes over one `shape`, as a chain and its arguments. With `keeps_rows`, a row is the last axis."""

    def __init__(
        self, nodes: Sequence[Node], outputs: Sequence[Value], shape: Shape, keeps_rows: bool
    ) -> None:
        self._exponents: dict[Value, object] = {}
        nodes = [self._with_exponent(node) if node.op.name == "pow" else node for node in nodes]
        self.operands = _read_from_memory(nodes)
        self.results = [*outputs, *dict.fromkeys(node.assigned for node in nodes if node.assigned)]

        # Neighbouring axes merge where every operand either follows them both or is repeated along both.
        padded = [(1,) * (len(shape) - len(value.spec.shape)) + value.spec.shape for value in self.operands]
        axes = [(tuple(own[axis] != 1 for own in padded), size) for axis, size in enumerate(shape)]
        last = [(axes.pop()[0], shape[-1:])] if keeps_rows else []
        runs = itertools.groupby((axis for axis in axes if axis[1] != 1), lambda axis: axis[0])
        merged = [(follows, tuple(size for _, size in run)) for follows, run in runs]
        self._axes = merged + last or [((False,) * len(padded), ())]

        numbers = {value: number for number, value in enumerate(self.operands)}
        terms = [
            Term(None, (), value.spec.dtype.name, varies)
            for value, varies in zip(self.operands, self._axes[-1][0], strict=True)
        ]
        for node in nodes:
            if node.assigned:
                numbers[node.assigned] = numbers[node.inputs[1]]
                continue
            arguments = tuple(numbers[value] for value in node.inputs)
            varies = node.op.name not in REDUCTIONS and any(terms[one].varies for one in arguments)
            numbers[node.outputs[0]] = len(terms)
            terms.append(Term(node.op.name, arguments, node.outputs[0].spec.dtype.name, varies))
        results = tuple((numbers[value], value.spec.shape == shape) for value in self.results)
        self.chain = Chain(tuple(terms), results, len(self._axes) - 1)

    def _with_exponent(self, node: Node) -> Node:
        """A chain has no attributes, so it becomes an operand."""
        exponent = attrs.evolve(node.outputs[0], spec=Spec((), np.dtype("float32")))
        with np.errstate(over="ignore"):
            self._exponents[exponent] = np.float32(node.attributes["exponent"])
        return attrs.evolve(node, inputs=(*node.inputs, exponent))

    def arguments(self, lowering: Lowering) -> tuple[Int, Int, dict[str, object]]:
        """The number of rows, their width, and all that the kernels take."""
        *outer, width = sizes = [prod(lowering.shape(run)) for _, run in self._axes]
        arguments: dict[str, object] = {"rows": prod(outer), "width": width}
        arguments |= {f"axis{axis}": size for axis, size in enumerate(sizes)}
        arguments |= {f"result{index}": value for index, value in enumerate(self.results)}
        for index, value in enumerate(self.operands):
            arguments[f"operand{index}"] = self._exponents.get(value, value)
            stride = 1
            for axis in reversed(range(len(sizes))):
                follows = self._axes[axis][0][index]
                arguments[f"stride{index}_{axis}"] = stride if follows else 0
                stride *= sizes[axis] if follows else 1
        return prod(outer), width, arguments


def _read_from_memory(nodes: Sequence[Node]) -> list[Value]:
    """The inputs, less the variables that are only written."""
    read: dict[Value, None] = {}
    known: set[Value] = set()
    for node in nodes:
        read.update(dict.fromkeys(v for v in node.inputs[bool(node.assigned) :] if v not in known))
        known.update(node.outputs or node.inputs[:1])
    return list(read)


class LoopStep(Step):
    """Elementwise ops and assignments over one shape, or such ops with reductions along its last axis."""

    @staticmethod
    def supports(node: Node) -> bool:
        dtypes = [value.spec.dtype for value in node.inputs + node.outputs]
        if node.op.name == "cast" and is_float(dtypes[0]) and dtypes[1].kind in "iu":
            return False  # LLVM leaves the result undefined for NaN and for what does not fit
        if _ONLY_FLOATS.get(node.op.name, is_float(dtypes[0])) != is_float(dtypes[0]):
            return False
        known = node.op.name in OPERATIONS or node.op.name == "assign"
        return known and all(one.name in ELEMENTS and can_convert(targets.host(), one.name) for one in dtypes)

    def __init__(self, group: Group, mutable: frozenset[Value]) -> None:
        super().__init__(group, mutable)
        reduced = [node.inputs[0].spec.shape for node in group.nodes if node.op.name in REDUCTIONS]
        shape = reduced[0] if reduced else group.shape
        assert shape is not None
        self._reduces, self._shape = bool(reduced), shape
        self._loop = Loop(group.nodes, group.outputs, shape, keeps_rows=self._reduces)

    def label(self, state: Mapping[Value, Storage]) -> str:
        return "fused rows" if self._reduces else "fused loop"

    def finishes_rows_of(self, value: Value) -> bool:
        is_certain = all(node.op.name != "max" for node in self.group.nodes)  # never to decline
        return (
            self._reduces and is_certain and value in self.group.outputs and value.spec.shape == self._shape
        )

    def launches(self, lowering: Lowering) -> list[Launch]:
        return self.launches_then(lowering, None)[0]

    def launches_then(self, lowering: Lowering, then: Launch | None) -> tuple[list[Launch], Int]:
        loop = self._loop
        rows, width, arguments = loop.arguments(lowering)
        cycles = rows * width * (len(loop.operands) + 2 * len(loop.results) + len(loop.chain.terms)) / 8
        kernel, units = (
            (by_rows, largest(rows, 1))
            if self._reduces
            else (elementwise, ceil_div(rows * width, ELEMENTS_PER_UNIT))
        )
        tasks = lowering.tasks(cycles, units)
        return [kernel(lowering.target, loop.chain).launch(tasks, then=then, **arguments)], 1


class StepWithEpilogue(Step):
    """One node, and perhaps elementwise ops that run on each piece of its result while it is cached."""

    def __init__(self, group: Group, mutable: frozenset[Value]) -> None:
        super().__init__(group, mutable)
        self.result, rest = self.node.outputs[0], group.nodes[1:]
        outputs = [value for value in group.outputs if value is not self.result]
        self._loop = Loop(rest, outputs, self.result.spec.shape, keeps_rows=True) if rest else None

    @staticmethod
    def takes_epilogue(node: Node) -> bool:
        return True

    def ending(self, *, may_narrow: bool = False) -> FusedEnding | None:
        """The whole epilogue, if it is one that a kernel can run itself."""
        shape, value = self.result.spec.shape, self.result
        bias, ops, arguments = None, list[str](), {}
        for node in self.group.nodes[1:]:
            others = [one for one in node.inputs if one is not value]
            name, other = node.op.name, others[0].spec.shape if others else None
            if (
                len(others) != len(node.inputs) - 1
                or name in ops
                or any(one not in self.group.inputs for one in others)
            ):
                return None
            if is_narrow(value.spec.dtype) and name != "relu":  # which gives the same before rounding
                return None
            if name == "cast" and may_narrow and is_narrow(node.outputs[0].spec.dtype):
                value = node.outputs[0]
                continue
            if name == "add" and other == shape:
                arguments["residual"] = others[0]
            elif (
                name == "add"
                and value is self.result
                and other
                and other == (*[1] * len(other[1:]), shape[-1])
            ):
                bias, value = others[0], node.outputs[0]
                continue
            elif name in BOUNDS and other is not None and set(other) <= {1}:
                arguments[name] = others[0]
            elif name != "relu":
                return None
            ops.append(name)
            value = node.outputs[0]
        if is_narrow(value.spec.dtype):
            ops, arguments = [*ops, value.spec.dtype.name], arguments | {"narrowed": value}
        return FusedEnding(bias, tuple(ops), arguments) if self.group.outputs == (value,) else None

    def ended(self, lowering: Lowering, ending: FusedEnding | None) -> tuple[Hashable, Launch | None]:
        """As `destination`, for a kernel that runs `ending` if there is one."""
        if ending is None:
            return self.destination(lowering)
        if "narrowed" in ending.arguments:  # only a long sum's parts are ever stored in float32
            return lowering.temporary(lowering.bytes_of(self.result)), None
        return self.group.outputs[0], None

    def narrowing(self) -> FusedEnding | None:
        """An ending without a bias that gives 16 bits, which saves writing the float32 results at all."""
        ending = self.ending(may_narrow=True)
        return ending if ending and "narrowed" in ending.arguments and ending.bias is None else None

    def destination(self, lowering: Lowering) -> tuple[Hashable, Launch | None]:
        """Where the node's result goes, and the epilogue. That works in place if only it needs the result."""
        if self._loop is None:
            return self.result, None
        *_, arguments = self._loop.arguments(lowering)
        homes = [value for value in self.group.outputs if value.spec.dtype == self.result.spec.dtype]
        home: Hashable = self.result
        if self.result not in homes:
            home = homes[0] if homes else lowering.temporary(lowering.bytes_of(self.result))
        arguments = {name: home if one is self.result else one for name, one in arguments.items()}
        return home, epilogue(lowering.target, self._loop.chain).launch(1, **arguments)

    def staged(self, lowering: Lowering, start: int, pitch: Int) -> Launch | None:
        """The epilogue, for a result that it alone needs, and that passes through the scratch memory."""
        if self._loop is None or self.result in self.group.outputs or self.result not in self._loop.operands:
            return None
        *_, arguments = self._loop.arguments(lowering)
        arguments[f"operand{(index := self._loop.operands.index(self.result))}"] = 0
        kernel = staged_epilogue(lowering.target, self._loop.chain, index, start)
        return kernel.launch(1, pitch=pitch, **arguments)
