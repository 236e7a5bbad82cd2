"""Arithmetic, comparison, choice and random numbers."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

import oarlock
from oarlock import Tensor
from oarlock.extension.ops import is_float
from oarlock_onnx._emitters.registry import emit_function, emits

if TYPE_CHECKING:
    from oarlock.extension.ops import Shape
    from oarlock.extension.programs import Node
    from oarlock_onnx._emitters.builder import Builder

_SAME_NAME = "Abs Add Cos Equal Erf Exp Floor Log Neg Relu Sigmoid Sin Sqrt Tanh"
_RENAMED = {op.lower(): op for op in _SAME_NAME.split()} | {
    "copy": "Identity",
    "divide": "Div",
    "maximum": "Max",
    "minimum": "Min",
    "multiply": "Mul",
    "power": "Pow",
    "subtract": "Sub",
}


@emits(*_RENAMED)
def _renamed(graph: Builder, node: Node, *inputs: str) -> str:
    return graph.op(_RENAMED[node.op.name], *inputs)


@emits("less_than", "less_equal")
def _ordered(graph: Builder, node: Node, *inputs: str) -> str:
    if node.inputs[0].spec.dtype == "bool":
        inputs = tuple(graph.cast(one, "int32") for one in inputs)
    return graph.op("Less" if node.op.name == "less_than" else "LessOrEqual", *inputs)


@emits("not_equal")
def _not_equal(graph: Builder, node: Node, x: str, y: str) -> str:
    return graph.op("Not", graph.op("Equal", x, y))


@emits("where")
def _where(graph: Builder, node: Node, condition: str, x: str, y: str) -> str:
    if node.outputs[0].spec.dtype != "bool":
        return graph.op("Where", condition, x, y)
    # onnxruntime does not choose between bools.
    return graph.op("Or", graph.op("And", condition, x), graph.op("And", graph.op("Not", condition), y))


@emits("cast")
def _cast(graph: Builder, node: Node, x: str, *, dtype: Any) -> str:
    return graph.cast(x, dtype)


@emits("pow")
def _pow(graph: Builder, node: Node, x: str, *, exponent: float) -> str:
    return graph.op("Pow", x, graph.constant(exponent, node.inputs[0].spec.dtype))


@emits("remainder")
def _remainder(graph: Builder, node: Node, x: str, y: str) -> str:
    if not is_float(dtype := node.inputs[0].spec.dtype):
        return graph.op("Mod", x, y)
    rest, zero = graph.op("Mod", x, y, fmod=1), graph.constant(0, dtype)
    signs_differ = graph.op("Less", graph.op("Mul", graph.op("Sign", rest), y), zero)
    return graph.op("Where", signs_differ, graph.op("Add", rest, y), rest)


@emits("floor_divide")
def _floor_divide(graph: Builder, node: Node, x: str, y: str) -> str:
    if not is_float(node.inputs[0].spec.dtype):
        return graph.floor_divide(x, y)
    return graph.op("Round", graph.op("Div", graph.op("Sub", x, _remainder(graph, node, x, y)), y))


@emits("log1p")
def _log1p(graph: Builder, node: Node, x: str) -> list[str]:
    def exact_near_zero(x: Tensor) -> Tensor:
        rounded = x + 1
        corrected = oarlock.where(rounded == 1, x, rounded.log() * (x / (rounded - 1)))
        return oarlock.where(abs(x) < 0.5, corrected, rounded.log())

    return emit_function(graph, node, [x], exact_near_zero)


@emits("expm1")
def _expm1(graph: Builder, node: Node, x: str) -> list[str]:
    def exact_near_zero(x: Tensor) -> Tensor:
        return oarlock.where(abs(x) < 0.5, (x * 0.5).tanh() * (x.exp() + 1), x.exp() - 1)

    return emit_function(graph, node, [x], exact_near_zero)


@emits("atan2")
def _atan2(graph: Builder, node: Node, y: str, x: str) -> str:
    zero, half_turn = (graph.constant(one, node.inputs[0].spec.dtype) for one in (0, math.pi))
    angle = graph.op(
        "Where", graph.op("Equal", y, zero), zero, graph.op("Atan", graph.op("Div", y, graph.op("Abs", x)))
    )
    turned = graph.op("Where", graph.op("Less", y, zero), graph.op("Neg", half_turn), half_turn)
    return graph.op("Where", graph.op("Less", x, zero), graph.op("Sub", turned, angle), angle)


@emits("full")
def _full(graph: Builder, node: Node, *, shape: Shape, dtype: Any, value: Any) -> str:
    number = graph.number(value, dtype)
    return graph.op("Expand", number, graph.sizes(shape)) if shape else number


@emits("uniform", "normal")
def _random(
    graph: Builder, node: Node, *, shape: Shape, dtype: Any, own_seed: int | None = None, **bounds: float
) -> str:
    bounds |= {} if own_seed is None else {"seed": float(np.uint32(own_seed).view(np.float32))}
    like = graph.op("ConstantOfShape", graph.sizes(shape))
    drawn = graph.op(
        f"Random{node.op.name.title()}Like", like, **{name: float(one) for name, one in bounds.items()}
    )
    return graph.cast(drawn, dtype)


@emits("oarlock.random_words")
def _random_words(graph: Builder, node: Node, *, shape: Shape) -> str:
    """From doubles, since a float has too few bits."""
    like = graph.cast(graph.op("ConstantOfShape", graph.sizes(shape)), "float64")
    return graph.cast(graph.op("RandomUniformLike", like, low=-(2.0**31), high=2.0**31), "int32")
