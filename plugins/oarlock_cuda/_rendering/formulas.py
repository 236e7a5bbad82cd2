"""Elementwise ops as C expressions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from oarlock.extension.ops import is_float
from oarlock_cuda._rendering.source import as_register, as_stored, literal, register_type

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock.extension.programs import Node

_C_FUNCTIONS = "atan2 cos erf exp expm1 floor log log1p sin sqrt tanh"

FORMULAS = {
    **{name: f"{name}({{all}})" for name in _C_FUNCTIONS.split()},
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "floor_divide": "{kind}_quotient({all})",
    "remainder": "{kind}_remainder({all})",
    "power": "pow({all})",
    "pow": "pow({0}, {exponent})",
    "maximum": "larger({all})",
    "minimum": "smaller({all})",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "less_than": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "where": "{0} ? {1} : {2}",
    "neg": "-{0}",
    "abs": "{0} <= 0 ? 0 - {0} : {0}",
    "square": "{0} * {0}",
    "relu": "{0} < 0 ? 0 : {0}",
    "sigmoid": "1 / (1 + exp(-{0}))",
    "oarlock.hash_words": "hash_words({all})",
    "copy": "{0}",
    "cast": "{0}",
}
_EXACT = frozenset({"abs", "copy", "maximum", "minimum", "neg", "relu", "where"})  # nothing to round
_POWERS = {0.5: "sqrt({0})", 1: "{0}", 2: "{0} * {0}", 3: "{0} * {0} * {0}", -1: "1 / {0}"}


def rounded(dtype: Any, expression: str) -> str:
    """A 16-bit result is rounded at once, so that fusing changes no overflow and no comparison."""
    return as_register(dtype, as_stored(dtype, f"({register_type(dtype)})({expression})"))


def formula(node: Node, operands: Sequence[str]) -> str:
    name, given, dtype = node.op.name, node.inputs[-1].spec.dtype, node.outputs[0].spec.dtype
    template, exponent = FORMULAS[name], node.attributes.get("exponent", 0)
    if name == "pow":
        template = _POWERS.get(exponent, template)
    if name == "cast" and is_float(given) and dtype.kind in "iu":
        template = "(int64){0}"  # so that narrow integers wrap, as on the CPU
    expression = template.format(
        *operands,
        all=", ".join(operands),
        kind="real" if is_float(given) else "whole",
        exponent=literal(exponent, register_type(dtype)),
    )
    return expression if name in _EXACT else rounded(dtype, expression)
