"""A chain of elementwise ops as one loop: every operand is read once, and every result written once."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, NamedTuple

from oarlock_native._builder import KernelBuilder, kernel
from oarlock_native._expressions import BOOL, F32, I8, I32, I64, Expr
from oarlock_native._kernels import maths

if TYPE_CHECKING:
    from collections.abc import Callable

    from llvmlite import ir

    from oarlock_native._expressions import Pointer

ELEMENTS: dict[str, ir.Type] = {"float32": F32, "int32": I32, "int64": I64, "bool": BOOL}

OPERATIONS: dict[str, Callable[..., Expr]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "neg": operator.neg,
    "abs": lambda x: x.intrinsic("fabs") if x.is_float else maths.maximum(x, -x),
    "maximum": maths.maximum,
    "minimum": maths.minimum,
    "relu": lambda x: x.at_least(0),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "exp": maths.exp,
    "log": maths.log,
    "log1p": maths.log1p,
    "tanh": maths.tanh,
    "erf": maths.erf,
    "square": lambda x: x * x,
    "equal": lambda x, y: x.compare("==", y),
    "not_equal": lambda x, y: x.compare("!=", y),
    "less_than": operator.lt,
    "less_equal": operator.le,
    "where": Expr.choose,
    # Each result is converted to its dtype, and operands are broadcast as they are read.
    **dict.fromkeys(("cast", "copy", "broadcast_to"), lambda x: x),
}

ELEMENTS_IN_A_SHARE = 64  # tasks part at whole cache lines


class Chain(NamedTuple):
    """What a loop computes. Operands and then operations are numbered in order."""

    operands: tuple[tuple[str, bool], ...]  # dtype, and whether it varies along the innermost axis
    operations: tuple[tuple[str, tuple[int, ...], str], ...]  # name, arguments, dtype
    results: tuple[tuple[int, str], ...]  # what to store, and its dtype
    outer_axes: int


def _in_memory(dtype: str) -> ir.Type:
    return I8 if dtype == "bool" else ELEMENTS[dtype]


@kernel
def elementwise(k: KernelBuilder, chain: Chain) -> None:
    """The results are rows of `width` elements. An operand has a stride, perhaps 0, on each outer axis."""
    total, width = k.size("total"), k.size("width")
    axes = [k.size(f"axis{axis}") for axis in range(1, chain.outer_axes)]
    operands = [
        k.buffer(f"operand{index}", _in_memory(dtype)) for index, (dtype, _) in enumerate(chain.operands)
    ]
    strides = [
        [k.size(f"stride{index}_{axis}") for axis in range(chain.outer_axes)]
        for index in range(len(operands))
    ]
    results = [
        k.buffer(f"result{index}", _in_memory(dtype)) for index, (_, dtype) in enumerate(chain.results)
    ]

    shares = k.share((total + (ELEMENTS_IN_A_SHARE - 1)) // ELEMENTS_IN_A_SHARE)
    start, stop = ((share * ELEMENTS_IN_A_SHARE).at_most(total) for share in shares)
    with k.loop(start // width, (stop + width - 1) // width) as row:
        position = _unravel(row, axes)[: chain.outer_axes]
        rows = [_offset(pointer, position, steps) for pointer, steps in zip(operands, strides, strict=True)]
        repeated = [
            None if varies else pointer.load().splat(k.lanes)
            for pointer, (_, varies) in zip(rows, chain.operands, strict=True)
        ]
        first = row * width
        for column, count in k.vectors((start - first).at_least(0), (stop - first).at_most(width), k.lanes):
            values = [
                (known or (pointer + column).load(k.lanes, count)).convert(ELEMENTS[dtype])
                for known, pointer, (dtype, _) in zip(repeated, rows, chain.operands, strict=True)
            ]
            for name, arguments, dtype in chain.operations:
                values.append(
                    OPERATIONS[name](*[values[number] for number in arguments]).convert(ELEMENTS[dtype])
                )
            for pointer, (number, _) in zip(results, chain.results, strict=True):
                (pointer + (first + column)).store(values[number].convert(pointer.element), count)


def _unravel(row: Expr, inner_axes: list[Expr]) -> list[Expr]:
    position: list[Expr] = []
    for size in reversed(inner_axes):
        position.insert(0, row % size)
        row = row // size
    return [row, *position]


def _offset(pointer: Pointer, position: list[Expr], strides: list[Expr]) -> Pointer:
    for index, stride in zip(position, strides, strict=True):
        pointer += index * stride
    return pointer
