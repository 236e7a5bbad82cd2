"""The step for attention and for its gradient, as `_attention/` finds them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock.extension.devices import least_kept
from oarlock_native._kernels.attention import WIDEST_HEAD, AttentionForm, attention
from oarlock_native._kernels.attention_strips import STRIP, attention_gradients, attention_in_strips
from oarlock_native._kernels.heads import multiply_heads, read_head, read_head_transposed, write_head
from oarlock_native._lowering.formulas import Int, largest, later, prod
from oarlock_native._lowering.steps import Step
from oarlock_native._runtime.memory import ceil_div, round_up
from oarlock_native._steps.attention_ops import FUSED_ATTENTION, FUSED_ATTENTION_GRAD, named_inputs

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from oarlock.extension.devices import Group, Storage
    from oarlock.extension.programs import Node, Value
    from oarlock_native._codegen.builder import Launch
    from oarlock_native._lowering.steps import Lowering

_CACHED_FLOATS = 1 << 17  # the keys and values of one item stay in L2 up to here
_LINE = 16  # floats in a cache line, and in the widest vector


def _laid_out(shape: Sequence[Int], order: Sequence[int]) -> tuple[list[Int], list[Int]]:
    """Four sizes, and their strides. An axis of 1 has none, since it may broadcast."""
    strides = [0 if shape[axis] == 1 else prod(shape[axis + 1 :]) for axis in order]
    missing = 4 - len(order)
    return [1] * missing + [shape[axis] for axis in order], [0] * missing + strides


def _pitch(length: int) -> int:
    """An odd number of cache lines for a long line, or else a column's elements would evict one another."""
    pitch = round_up(length, _LINE)
    return pitch | _LINE if pitch > 64 else pitch


class AttentionStep(Step):
    kind = "attention"

    @staticmethod
    def supports(node: Node) -> bool:
        return node.op in (FUSED_ATTENTION, FUSED_ATTENTION_GRAD)

    def __init__(self, group: Group, mutable: frozenset[Value]) -> None:
        super().__init__(group, mutable)
        options, self._is_forward = self.node.attributes, self.node.op is FUSED_ATTENTION
        self._form = AttentionForm(*map(options.__getitem__, AttentionForm.__annotations__))
        results = ("result",) if self._is_forward else ("q_grad", "k_grad", "v_grad")
        given = ("q", "k", "v", "grad")[: len(options["orders"]) - len(results)]
        self._values = named_inputs(self.node.inputs, len(given), self._form, options["p"])
        self._values |= zip(results, self.node.outputs, strict=True)
        self._orders = dict(zip(given + results, options["orders"], strict=True))

    def label(self, state: Mapping[Value, Storage]) -> str:
        return "attention" if self._is_forward else "attention's gradient"

    def _reads_in_place(self) -> bool:
        """Whether the kernel that copies no keys or values can run it, which matters for a few queries."""
        depths = [self._values[name].spec.shape[-1] for name in "qv"]
        return (
            self._is_forward
            and not self.node.attributes["p"]
            and all(self._values[name].spec.dtype == "float32" for name in self._orders)
            and all(isinstance(depth, int) and 0 < depth <= WIDEST_HEAD for depth in depths)
        )

    def launches(self, lowering: Lowering) -> list[Launch]:
        arguments: dict[str, Any] = {"scale": np.float32(self.node.attributes["scale"]), **self._values}
        sizes = {}
        for name, value in self._values.items():
            if name in self._orders or name.startswith(("mask", "rows")):
                shape = lowering.shape(value.spec.shape)
                sizes[name], strides = _laid_out(shape, self._orders.get(name, range(len(shape))))
                arguments |= {f"{name}_stride{axis}": strides[axis] for axis in range(3)}
        (items, heads, queries, depth), (_, groups, keys, value_depth) = sizes["q"], sizes["v"]
        members = 1 if heads == groups else heads // groups
        arguments |= {"items": items, "groups": groups, "members": members, "queries": queries, "keys": keys}
        arguments |= {"depth": depth, "value_depth": value_depth}
        vectors = items * groups * ceil_div(members * queries, lowering.target.lanes)
        cycles = vectors * (keys + 20) * ((depth + value_depth) / 2 + 8)
        # Having no keys is declined even with no queries, so there is always a task.
        if self._reads_in_place():
            by_rows = groups * keys * (depth + value_depth) <= _CACHED_FLOATS
            tasks = lowering.tasks(cycles, largest(vectors, 1))
            return [attention(lowering.target, self._form).launch(tasks, by_rows=by_rows, **arguments)]
        if p := self.node.attributes["p"]:
            arguments |= {"least_kept": least_kept(p), "upscale": np.float32(1 / (1 - p))}
        arguments |= self._own_memory(lowering, arguments)
        kernel, units = attention_in_strips, items * heads * ceil_div(queries, STRIP)
        if not self._is_forward:
            kernel, units, cycles = attention_gradients, items * groups, cycles * 2.5
        tasks = lowering.tasks(cycles, largest(units, 1))
        return [kernel(lowering.target, self._form, bool(p)).launch(tasks, **arguments)]

    def _own_memory(self, lowering: Lowering, given: Mapping[str, Any]) -> dict[str, Any]:
        """A thread's matrices, and the launches that fill or store them."""
        keys, depth, value_depth = given["keys"], given["depth"], given["value_depth"]
        shapes = {"q": (STRIP, depth), "k_columns": (depth, keys), "scores": (STRIP, keys)}
        if self._is_forward:
            shapes |= {"v": (keys, value_depth), "result": (STRIP, value_depth)}
        else:
            shapes |= {"k": (keys, depth), "v_columns": (value_depth, keys), "grad": (STRIP, value_depth)}
            shapes |= {"score_grads": (STRIP, keys), "q_grad": (STRIP, depth)}
            shapes |= {"k_grad": (keys, depth), "v_grad": (keys, value_depth)}
        target, floats = lowering.target, 0
        arguments: dict[str, Any] = {"multiply": multiply_heads(target).launch(1)}
        for name, (lines, length) in shapes.items():
            arguments |= {f"{name}_start": floats, f"{name}_pitch": (pitch := later(_pitch, length))}
            floats += later(round_up, lines, _LINE) * pitch
            if (value := self._values.get(whole := name.removesuffix("_columns"))) is None:
                continue
            home: object = value
            if (
                value in self.node.outputs and value not in self.group.outputs
            ):  # a gradient that nothing needs
                home = lowering.temporary(lowering.bytes_of(value))
            if value in self.node.outputs:  # the reference decides on what a skipped or replaced NaN becomes
                kernel = write_head(
                    target, value.spec.dtype.name, self._form.causal or self._form.replaces_nan
                )
            else:
                kernel = (read_head if whole == name else read_head_transposed)(target, value.spec.dtype.name)
            strides = {f"stride{axis}": given[f"{whole}_stride{axis}"] for axis in range(3)}
            arguments[name] = kernel.launch(
                1, whole=home, depth=length if whole == name else lines, **strides
            )
        return arguments | {
            "memory": lowering.temporary(floats * 4 * lowering.threads),
            "thread_floats": floats,
        }
