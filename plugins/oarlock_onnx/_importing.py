"""Translating an ONNX graph, node by node, into oarlock's ops."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import ChainMap
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from onnx import helper

import oarlock
from oarlock import Tensor, nn
from oarlock.extension.files import translate
from oarlock.extension.programs import eager_mode, is_symbolic
from oarlock_onnx._converters import CONVERTERS
from oarlock_onnx._converters.indexing import read_positions
from oarlock_onnx._converters.movement import reshaped
from oarlock_onnx._converters.random import RANDOM_OPS
from oarlock_onnx._data_sizes import DataSizes
from oarlock_onnx._errors import UnsupportedModelError
from oarlock_onnx._files import dtype_of, read_tensor
from oarlock_onnx._fractions import Ratio, UndecidedError
from oarlock_onnx._sizes import Sizes, fold, items_of, sizes_or_constant
from oarlock_onnx._support import refusal

if TYPE_CHECKING:
    from collections.abc import Iterator
    from pathlib import Path

    from oarlock.jit import TranslatedLayer
    from oarlock.static import InputSpec
    from oarlock_onnx._weights import Weights

Values = ChainMap[str, Tensor | Sizes]

_LARGEST_FOLDED = 1024  # a constant that grows beyond this many elements is computed when the model runs
_MAY_BE_TENSORS = ("roi", "scales")  # inputs that a converter prefers as numbers, and can do without
_FAULTS = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)


@contextlib.contextmanager
def reporting(path: Path) -> Iterator[None]:
    """Around a translation, whose errors then name the file."""
    try:
        with np.errstate(all="ignore"):
            yield
    except UnsupportedModelError as error:
        raise refusal(path, [str(error)]) from None
    except _FAULTS as error:
        raise ValueError(f"{path} cannot be loaded: {error}") from error


@contextlib.contextmanager
def _naming(node: onnx.NodeProto) -> Iterator[None]:
    place = f"at the node {node.name or ', '.join(node.output)!r}"
    try:
        yield
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"{node.op_type} with {error}, {place}") from None
    except _FAULTS as error:
        raise ValueError(f"{node.op_type} fails {place}: {error}") from error


class Graph(nn.Layer):
    """A layer to be traced. Its values are symbolic tensors, weights, constants and `Sizes`."""

    def __init__(self, model: onnx.ModelProto, path: Path, input_names: list[str], weights: Weights) -> None:
        super().__init__()
        self._graph, self._path = model.graph, path
        self._input_names, self._weights = input_names, weights
        self._transposed: dict[str, Tensor] = {}  # for a result that is a weight's transpose: that weight
        self._products: dict[str, tuple[Tensor, Tensor]] = {}  # for one that a bias may join: its operands

    def translated(self, specs: list[InputSpec]) -> TranslatedLayer:
        layer = translate(self, specs, source=self._path.name)
        layer.output_names = [value.name for value in self._graph.output]
        return layer

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        return {path: self._weights.known[name] for name, path in self._weights.paths.items()}

    def forward(self, *inputs: Tensor) -> Any:
        self._data_sizes = DataSizes()
        self._nonzeros: dict[Tensor, list[Tensor]] = {}  # by mask, so that all that it selects has one size
        values = Values(dict(zip(self._input_names, inputs, strict=True)))
        results = [_as_tensor(one) for one in self._run(self._graph, values)]
        return results[0] if len(results) == 1 else tuple(results)

    def _run(self, graph: onnx.GraphProto, values: Values) -> list[Tensor | Sizes]:
        for tensor in graph.initializer:
            if tensor.name not in self._input_names:
                read = functools.partial(read_tensor, tensor, self._path)
                values[tensor.name] = self._weights.tensor(tensor.name, read, is_initializer=True)
        for node in graph.node:
            with _naming(node):
                inputs = [_look_up(values, name) if name else None for name in node.input]
                results = self._results(node, inputs, values)
                if any(node.output[len(results) :]):
                    raise UnsupportedModelError(f"more than {len(results)} output")
                values.update(zip(node.output, results, strict=False))
        return [_look_up(values, value.name) for value in graph.output]

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return read_tensor(value, self._path)
        if attribute.name in ("to", "dtype", "softmax_precision", "stash_type"):
            return dtype_of(value)
        return value.decode() if isinstance(value, bytes) else value

    def _is_known(self, value: Tensor | Sizes | None) -> bool:
        return not isinstance(value, Tensor) or not (is_symbolic(value) or self._weights.is_stored(value))

    def _results(self, node: onnx.NodeProto, inputs: list[Any], values: Values) -> list[Any]:
        if (op := node.op_type) == "Constant":
            return [self._weights.tensor(node.output[0], lambda: self._constant(node), is_initializer=False)]
        attributes = {one.name: self._attribute(one) for one in node.attribute}
        if op in ("Shape", "Size"):
            shape = inputs[0].items.shape if isinstance(inputs[0], Sizes) else inputs[0].spec.shape
            part = list(shape[attributes.get("start") : attributes.get("end")])
            return [sizes_or_constant(part if op == "Shape" else math.prod(shape))]
        if op == "If":
            if isinstance(inputs[0], Sizes) or not self._is_known(inputs[0]):
                raise UnsupportedModelError("a condition that is only known when the model runs")
            return self._run(
                attributes["then_branch" if inputs[0].item() else "else_branch"], values.new_child()
            )
        if op == "Identity":
            if self._weights.is_copy(node) and isinstance(inputs[0], Tensor) and not is_symbolic(inputs[0]):
                return [self._weights.tensor(node.output[0], inputs[0].numpy, is_initializer=True)]
            return inputs
        if op == "Gather" and self._reads_positions(node, inputs):
            return [read_positions(*inputs, **attributes)]
        if op == "NonZero" and not self._is_known(mask := inputs[0]):
            if mask not in self._nonzeros:
                self._nonzeros[mask] = self._folded_or_recorded(node, inputs, attributes)
            return self._nonzeros[mask]
        if op == "Reshape" and _is_computed(inputs[1]):
            shape = self._data_sizes.new_shape(x := _as_tensor(inputs[0]), inputs[1], attributes)
            return [reshaped(x, shape)]
        return self._on_weights(node, inputs) or self._folded_or_recorded(node, inputs, attributes)

    def _constant(self, node: onnx.NodeProto) -> Any:
        (attribute,) = node.attribute
        kind, value = attribute.name, self._attribute(attribute)
        if kind != "value" and not kind.startswith(("value_int", "value_float")):
            raise UnsupportedModelError(f"the attribute {kind}")
        return value if kind == "value" else np.array(value, "int64" if "int" in kind else "float32")

    def _reads_positions(self, node: onnx.NodeProto, inputs: list[Any]) -> bool:
        """Whether it reads a stored table at places that follow from the inputs' sizes alone."""
        table, places = inputs
        is_counted = isinstance(places, Tensor) and node.input[1] not in self._weights.flow.stages
        return self._weights.is_stored(table) and is_counted and not isinstance(places.size, int)

    def _on_weights(self, node: onnx.NodeProto, inputs: list[Any]) -> list[Tensor] | None:
        """A product is only pruned, and only runs sparse, if it reads its weight directly."""
        readers = self._weights.flow.readers
        is_matrix = [self._weights.is_stored(one) and one.ndim == 2 for one in inputs]
        if (
            node.op_type == "Transpose"
            and is_matrix[0]
            and [0, 1] not in [list(a.ints) for a in node.attribute]
        ):
            self._transposed[node.output[0]] = inputs[0]
        elif node.op_type == "MatMul" and node.input[1] in self._transposed:
            return [oarlock.matmul(inputs[0], self._transposed[node.input[1]], transpose_y=True)]
        elif node.op_type == "MatMul" and is_matrix[1] and len(readers[node.output[0]]) == 1:
            self._products[node.output[0]] = (_as_tensor(inputs[0]), inputs[1])
        elif node.op_type == "Add":
            for name, bias in zip(node.input, reversed(inputs), strict=True):
                if name in self._products and bias.spec.shape == self._products[name][1].spec.shape[1:]:
                    return [nn.functional.linear(*self._products[name], bias)]
        return None

    def _folded_or_recorded(
        self, node: onnx.NodeProto, inputs: list[Any], attributes: dict[str, Any]
    ) -> list[Any]:
        converter = CONVERTERS[node.op_type]

        def run(given: list[Any]) -> list[Tensor]:
            arguments = [
                self._argument(one, converter.known.get(position)) for position, one in enumerate(given)
            ]
            return converter(arguments, attributes, len(node.output))

        def run_now(given: list[Any]) -> list[Tensor]:
            with eager_mode():
                return run(given)

        if all(map(self._is_known, inputs)) and node.op_type not in RANDOM_OPS:
            if any(isinstance(one, Sizes) for one in inputs):
                with contextlib.suppress(UndecidedError):
                    return fold(node.op_type, inputs, attributes, run_now)
            else:
                results = run_now(inputs)
                limit = max(_LARGEST_FOLDED, sum(int(one.size) for one in inputs if one is not None))
                if all(int(one.size) <= limit for one in results):
                    return results
        results = run(inputs)
        if node.op_type == "Concat":
            self._data_sizes.note_join(results[0], inputs)
        return results

    def _argument(self, value: Tensor | Sizes | None, known_as: str | None) -> Any:
        if value is None or known_as is None:
            return value if value is None else _as_tensor(value)
        if isinstance(value, Sizes) and value.dtype.kind == "f" and known_as != "scales":
            value = value.as_tensor() if any(isinstance(one, Ratio) for one in value.items.flat) else value
        if isinstance(value, Tensor) and is_symbolic(value):
            return value if known_as in _MAY_BE_TENSORS else self._data_sizes.argument(known_as, value)
        return items_of(value).tolist()


def _is_computed(value: Tensor | Sizes) -> bool:
    return isinstance(value, Tensor) and is_symbolic(value)


def _as_tensor(value: Tensor | Sizes) -> Tensor:
    return value.as_tensor() if isinstance(value, Sizes) else value


def _look_up(values: Values, name: str) -> Tensor | Sizes:
    if name not in values:
        raise ValueError(f"nothing before it computes {name!r}; check the model with onnx.checker")
    return values[name]
