"""What a rule is, and what it writes its nodes with.

A rule is a function of a `Writer`, a node's input names by position ("" for one that is left out), and its
attributes by keyword. It returns its results' names. Nodes in the domain `OWN` belong to no opset, and are
found among the converters by their type alone. Their doc string has the op that they stand for.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import onnx
from onnx import helper, numpy_helper

from oarlock_onnx._errors import UnsupportedModelError
from oarlock_onnx._flow import all_nodes

if TYPE_CHECKING:
    from collections.abc import Iterator

    from numpy.typing import NDArray

MICROSOFT, OWN = "com.microsoft", "oarlock"
REFUSED = f"{OWN}.Refused"  # in place of a node that a rule cannot write out; its doc string says why

Rule = Callable[..., str | Sequence[str | None] | None]
Function = TypeVar("Function", bound=Rule)
RULES: dict[str, Rule] = {}
"""By domain and type. The rule for a standard op may return `None`, to leave a node as it is."""


def expands(*ops: str, domain: str = MICROSOFT) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        RULES.update({f"{domain}.{op}" if domain else op: function for op in ops})
        return function

    return register


def refuse(**given: object) -> None:
    """For the inputs and attributes that a rule knows of, but cannot honour."""
    if names := [name for name, value in given.items() if value]:
        raise UnsupportedModelError(" and ".join(names))


def claim_strays(model: onnx.ModelProto, opset: int) -> None:
    """Takes some nodes out of the standard domain, where onnx's version converter would mistreat them.

    Two ops there are onnxruntime's own. And where it knows no shape, it flattens around an old softmax, which
    then hides attention.
    """
    strays = ("SimplifiedLayerNormalization", *["LayerNormalization"] * (opset < 17))
    for node in all_nodes(model.graph):
        if node.op_type in strays and node.domain in ("", "ai.onnx"):
            node.domain = MICROSOFT
        elif node.op_type == "Softmax" and not node.domain and opset < 13:
            node.domain, node.op_type, node.doc_string = OWN, f"{OWN}.SoftmaxOfRows", "Softmax"
    used = {node.domain for node in all_nodes(model.graph)} & {MICROSOFT, OWN}
    for domain in sorted(used - {one.domain for one in model.opset_import}):
        model.opset_import.append(helper.make_opsetid(domain, 1))


def expand(model: onnx.ModelProto, read: Callable[[onnx.TensorProto], NDArray[Any]]) -> None:
    if any(node.domain == MICROSOFT or node.op_type in RULES for node in all_nodes(model.graph)):
        Writer(model.graph, read).expand_all()


def _graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    return [graph, *(one.g for node in all_nodes(graph) for one in node.attribute if one.HasField("g"))]


def _read_names(graph: onnx.GraphProto) -> set[str]:
    results = {value.name for one in _graphs(graph) for value in one.output}
    return results | {name for node in all_nodes(graph) for name in node.input}


class Writer:
    """Values are their names. `node` is the one that is being written out."""

    node: onnx.NodeProto

    def __init__(self, graph: onnx.GraphProto, read: Callable[[onnx.TensorProto], NDArray[Any]]) -> None:
        self._graph, self._read, self._is_read = graph, read, _read_names(graph)
        self.makers = {name: node for node in all_nodes(graph) for name in node.output}
        fed = {value.name for value in graph.input}
        self._stored = {tensor.name: tensor for tensor in graph.initializer if tensor.name not in fed}
        self._taken = {*self._is_read, *self.makers, *fed, *self._stored}
        self._nodes: list[onnx.NodeProto] = []
        self._made: dict[object, str] = {}

    def expand_all(self) -> None:
        for graph in reversed(_graphs(self._graph)):  # the inner ones before they are copied
            nodes = [one for node in graph.node for one in self._written_out(node)]
            del graph.node[:]
            graph.node.extend(nodes)
        unread, tensors = self._is_read - _read_names(self._graph), self._graph.initializer
        for index in reversed(range(len(tensors))):
            if tensors[index].name in unread and tensors[index].name in self._stored:
                del tensors[index]

    def _written_out(self, node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
        name = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        self.node, self._nodes = node, []
        try:
            results = self._results(RULES[name]) if name in RULES else None
        except UnsupportedModelError as error:
            yield helper.make_node(REFUSED, node.input, node.output, node.name, f"{name} with {error}", OWN)
            return
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(f"{name} fails at the node {node.name or node.output[0]!r}: {error}") from error
        if results is None:
            if node.domain == MICROSOFT:
                node.domain, node.op_type, node.doc_string = OWN, name, name
            yield node
            return
        pairs = {
            result: output for result, output in zip(results, node.output, strict=False) if result and output
        }
        made = {name for one in self._nodes for name in one.output}
        for one in self._nodes:
            one.doc_string = name
            for names in (one.input, one.output):
                names[:] = [pairs.get(old, old) if old in made else old for old in names]
        yield from self._nodes
        for result in pairs.keys() - made:
            yield helper.make_node("Identity", [result], [pairs[result]], domain=OWN)

    def _results(self, rule: Rule) -> Sequence[str | None] | None:
        node, parameters = self.node, list(inspect.signature(rule).parameters.values())[1:]
        attributes = {one.name: helper.get_attribute_value(one) for one in node.attribute}
        keywords = {one.name for one in parameters if one.kind is one.KEYWORD_ONLY}
        if all(one.kind is not one.VAR_KEYWORD for one in parameters):
            refuse(**{f"the attribute {name}": True for name in attributes if name not in keywords})
        count = sum(one.kind is one.POSITIONAL_OR_KEYWORD for one in parameters)
        count = len(node.input) if any(one.kind is one.VAR_POSITIONAL for one in parameters) else count
        refuse(**{f"more than {count} input{'s' * (count > 1)}": any(node.input[count:])})
        results = rule(self, *node.input[:count], **attributes)
        if results is None:
            return None
        results = [results] if isinstance(results, str) else list(results)
        absent = [index for index in range(len(node.output)) if not any(results[index : index + 1])]
        refuse(**{f"the output {node.output[index]!r}": self.wants(index) for index in absent})
        return results

    def wants(self, index: int) -> bool:
        """Whether anything reads that output of the node."""
        return any(name and name in self._is_read for name in self.node.output[index : index + 1])

    def _unused(self, wanted: str) -> str:
        name, count = wanted, 0
        while name in self._taken:
            count += 1
            name = f"{wanted}.{count}"
        self._taken.add(name)
        return name

    def several(self, op: str, count: int, *inputs: str, scope: str = "", **attributes: Any) -> list[str]:
        """A weight without a name of its own is called after the `scope` of the node that reads it."""
        outputs = [self._unused(f"{self.node.output[0]}/{op}") for _ in range(count)]
        name = f"{scope}/{op}" if scope else self.node.name or self.node.output[0]
        self._nodes.append(helper.make_node(op, inputs, outputs, name, domain=OWN, **attributes))
        self._nodes[-1].metadata_props.extend(() if scope else self.node.metadata_props)
        return outputs

    def op(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.several(op, 1, *inputs, **attributes)[0]

    def plus(self, x: str, bias: str, **options: Any) -> str:
        return self.op("Add", x, bias, **options) if bias else x

    def times(self, x: str, factor: float) -> str:
        return (
            x
            if factor == 1
            else self.op("Mul", x, self.op("CastLike", self.op("Constant", value_float=factor), x))
        )

    def _tensor(self, name: str) -> onnx.TensorProto | None:
        node = self.makers.get(name)
        if node and node.op_type == "Identity":
            return self._tensor(node.input[0])
        if node and node.op_type == "Constant" and node.attribute[0].HasField("t"):
            tensor: onnx.TensorProto = node.attribute[0].t
            return tensor
        return self._stored.get(name)

    def shape(self, name: str) -> tuple[int, ...] | None:
        """That of a value which the file holds."""
        return None if (tensor := self._tensor(name)) is None else tuple(tensor.dims)

    def array(self, name: str) -> NDArray[Any]:
        tensor = self._tensor(name)
        assert tensor is not None
        return self._read(tensor)

    def stored(self, wanted_name: str, key: object, compute: Callable[[], NDArray[Any]]) -> str:
        """A new initializer, made once for each `key`, so that shared weights stay shared."""
        if key not in self._made:
            self._made[key] = name = self._unused(wanted_name)
            self._graph.initializer.append(numpy_helper.from_array(np.asarray(compute()), name))
        return self._made[key]
