"""A translated model as an ONNX file."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

import onnx
from onnx import helper, numpy_helper

import oarlock
from oarlock.extension.devices import storage_of
from oarlock.extension.ops import Dim, Spec
from oarlock_onnx._emitters import Builder, emit_nodes, unknown_ops
from oarlock_onnx._emitters.recurrent import with_input_products
from oarlock_onnx._errors import UnsupportedModelError
from oarlock_onnx._files import KINDS_KEY, PATTERNS_KEY, write_model
from oarlock_onnx._support import NEWEST_OPSET

if TYPE_CHECKING:
    from collections.abc import Mapping
    from pathlib import Path

    from numpy.typing import NDArray

    from oarlock.jit import TranslatedLayer

METADATA_KEY = "oarlock.metadata"
_OLDEST_OPSET = 18  # from here on, the ops that are written have kept their form
_LARGEST_CHECKED = 1024  # elements; the checker reads the values of shapes and axes


def export_model(layer: TranslatedLayer, path: Path, opset: int) -> None:
    newest = min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
    if opset not in range(_OLDEST_OPSET, newest + 1):
        raise ValueError(f"opset_version must be from {_OLDEST_OPSET} to {newest}, not {opset!r}")
    program, outputs = layer.program(), layer.output_values()
    if not outputs:
        raise ValueError(
            "nothing was written: an ONNX model needs a result, so forward() must return a Tensor"
        )
    if unknown := unknown_ops(program.nodes):
        raise UnsupportedModelError(
            f"nothing was written: ONNX has no form of {', '.join(unknown)}. Give a plugin's op a "
            "decomposition, or save the model with jit.save"
        )
    read = dict.fromkeys([*(value for node in program.nodes for value in node.inputs), *outputs])
    feeds = [str(spec.name) for spec in layer.input_spec]
    builder = Builder()
    inputs = [_described(builder.unused(name), program.var(name).spec) for name in feeds]
    names = {value: value.name for value in read if value.kind == "feed"}
    results = [builder.unused(name) for name in layer.output_names]
    for name in feeds:
        builder.declare_sizes(name, program.var(name).spec.shape)

    paths = {tensor: key for key, tensor in reversed(layer.state_dict().items())}
    kinds, patterns = {}, {}
    for value in read:
        if value.kind == "state":
            tensor = program.var(value.name)
            names[value] = builder.stored(paths.get(tensor), tensor.numpy())
            if isinstance(tensor, oarlock.Parameter):
                kinds[names[value]] = "parameter" if tensor.trainable else "frozen"
            elif tensor in paths:
                kinds[names[value]] = "buffer"
            if pattern := storage_of(tensor).pattern:
                patterns[names[value]] = [pattern.keep, pattern.m, pattern.axis]
    emit_nodes(builder, with_input_products(program.nodes, outputs), names)
    for value, name in zip(outputs, results, strict=True):
        builder.nodes.append(helper.make_node("Identity", [names[value]], [name]))

    described = [_described(name, value.spec) for name, value in zip(results, outputs, strict=True)]
    opsets = [helper.make_opsetid("", opset)]
    model = helper.make_model(
        helper.make_graph(builder.nodes, "oarlock", inputs, described),
        opset_imports=opsets,
        ir_version=helper.find_min_ir_version_for(opsets),
        producer_name="oarlock",
        producer_version=oarlock.__version__,
    )
    properties = {KINDS_KEY: kinds, PATTERNS_KEY: patterns, METADATA_KEY: layer.metadata}
    helper.set_model_props(model, {key: json.dumps(one) for key, one in properties.items()})
    _require_valid(model, builder.arrays)
    write_model(model, builder.arrays, path)


def _require_valid(model: onnx.ModelProto, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Run onnx's full check on a copy, whose large arrays are inputs so that they need not be copied."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    for name, array in arrays.items():
        if array.size > _LARGEST_CHECKED:
            copy.graph.input.append(_described(name, Spec(array.shape, array.dtype)))
        else:
            copy.graph.initializer.append(numpy_helper.from_array(array, name))
    try:
        onnx.checker.check_model(copy, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise UnsupportedModelError(
            f"nothing was written, since onnx's checker refuses the model: {str(error).strip()}. Compute "
            "that op in another dtype, or save the model with jit.save"
        ) from error


def _described(name: str, spec: Spec) -> onnx.ValueInfoProto:
    shape: list[Any] = [size.name if isinstance(size, Dim) else size for size in spec.shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(spec.dtype), shape)
