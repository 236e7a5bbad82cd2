"""Finding everything in a model that cannot be translated, so that one error can list it all."""

from __future__ import annotations

import re
from collections import Counter
from typing import TYPE_CHECKING

import onnx

from oarlock_onnx._converters import CONVERTERS
from oarlock_onnx._errors import UnsupportedModelError
from oarlock_onnx._expanding import OWN, REFUSED
from oarlock_onnx._files import STANDARD_DOMAINS, dtype_of, opset_of
from oarlock_onnx._flow import all_nodes

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from pathlib import Path

NEWEST_OPSET = 29  # an op that has changed since then is refused
STRUCTURAL_OPS = ("Constant", "If", "Shape", "Size")  # these need no converter
_INTEGER_OPS = re.compile(r"DynamicQuantize|QLinear|QOrdered|MatMul(NBits|Bnb4|Integer16)|BlockQuantized")


def refusal(path: Path, problems: Iterable[str]) -> UnsupportedModelError:
    lines = [
        f"\n  {text}{f' ({count} times)' if count > 1 else ''}" for text, count in Counter(problems).items()
    ]
    remedy = "Export the model without these; oarlock.onnx.supported_ops() lists what is known"
    if any(map(_INTEGER_OPS.search, lines)):
        remedy = "The model is quantized already. Start from the original model, whose weights are floats"
    elif any(".nchwc." in line for line in lines):
        remedy = "onnxruntime laid it out for one processor. Have it saved at the extended level, or below"
    return UnsupportedModelError(f"{path} needs what oarlock cannot translate:{''.join(lines)}\n{remedy}")


def require_support(model: onnx.ModelProto, path: Path) -> None:
    graph, opset = model.graph, opset_of(model) or NEWEST_OPSET
    problems = [problem for node in all_nodes(graph) for problem in _node_problems(node, opset)]
    problems += ["a sparse initializer"] * len(graph.sparse_initializer)
    faults = {tensor.name: _dtype_problem(tensor.data_type) for tensor in graph.initializer}
    faults = {value.name: _input_problem(value) for value in graph.input} | faults
    for name, fault in faults.items():
        readers = (
            dict.fromkeys(node.op_type for node in all_nodes(graph) if name in node.input) if fault else {}
        )
        problems += [f"{reader} with {fault}, in {name!r}" for reader in readers] or [fault] * bool(fault)
    if problems:
        raise refusal(path, problems)


def _node_problems(node: onnx.NodeProto, opset: int) -> Iterator[str]:
    name = node.op_type
    if name == REFUSED:
        yield node.doc_string
    elif node.domain not in (*STANDARD_DOMAINS, OWN):
        yield f"{node.domain}.{name}"
    elif name not in CONVERTERS and name not in STRUCTURAL_OPS:
        yield name
    elif node.domain != OWN and not _is_in_opset(name, opset):
        yield f"{name} of opset {opset}"
    elif name in CONVERTERS:
        unknown = [one.name for one in node.attribute if one.name not in CONVERTERS[name].attributes]
        label = (node.domain == OWN and node.doc_string) or name
        yield from (f"{label} with the attribute {one}" for one in unknown)


def _is_in_opset(name: str, opset: int) -> bool:
    return bool(
        onnx.defs.has(name, opset) and onnx.defs.get_schema(name, opset).since_version <= NEWEST_OPSET
    )


def _dtype_problem(code: int) -> str:
    try:
        dtype_of(code)
    except UnsupportedModelError as error:
        return str(error)
    return ""


def _input_problem(value: onnx.ValueInfoProto) -> str:
    if not value.type.HasField("tensor_type"):
        return "an input that is not a tensor"
    if not value.type.tensor_type.HasField("shape"):
        return "an input whose number of axes is not declared"
    return _dtype_problem(value.type.tensor_type.elem_type)
