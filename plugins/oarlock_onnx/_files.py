"""Reading an ONNX file and its tensors, and writing one."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from oarlock.extension.files import write_atomically
from oarlock_onnx._errors import UnsupportedModelError
from oarlock_onnx._expanding import claim_strays, expand
from oarlock_onnx._upgrading import upgraded

if TYPE_CHECKING:
    from collections.abc import Container, Mapping

    from numpy.typing import NDArray

STANDARD_DOMAINS = ("", "ai.onnx")
PATTERNS_KEY = "oarlock.pruned"  # in a model's metadata: JSON of [keep, m, axis] by initializer
KINDS_KEY = "oarlock.kinds"  # and of "parameter", "frozen" or "buffer"; the others are constants
_OLDEST_OPSET = 13
_DTYPES = ("BOOL", "UINT8", "INT8", "INT16", "INT32", "INT64", "FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE")
_LARGEST_INLINE_BYTES = 1_900_000_000  # protobuf stops at 2 GiB
_SMALLEST_EXTERNAL_BYTES = 1024  # runtimes need shapes and axes inside the graph


def opset_of(model: onnx.ModelProto) -> int | None:
    return next((one.version for one in model.opset_import if one.domain in STANDARD_DOMAINS), None)


def read_model(path: Path) -> onnx.ModelProto:
    """The model at opset 13 or later, with functions and fused ops written out, and no external data."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no ONNX file {path}")
    damaged = f"{path} is truncated, damaged, or not an ONNX model"
    try:
        model = onnx.ModelProto.FromString(path.read_bytes())
    except DecodeError as error:
        raise ValueError(f"{damaged} ({error}); copy it again in binary mode, or export it again") from error
    if not model.graph.output or not model.opset_import:
        raise ValueError(f"{damaged}: it has no outputs or no opset; copy it again, or export it again")
    opset = opset_of(model) or _OLDEST_OPSET
    if opset > onnx.defs.onnx_opset_version():
        raise UnsupportedModelError(
            f"{path} has opset {opset}, and onnx {onnx.__version__} knows up to "
            f"{onnx.defs.onnx_opset_version()}; upgrade onnx, or export the model with an older opset"
        )
    try:
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
        claim_strays(model, opset)
        model = upgraded(model, opset, _OLDEST_OPSET) if opset < _OLDEST_OPSET else model
    except Exception as error:  # these C++ passes raise many kinds
        used = ", ".join(sorted({node.op_type for node in model.graph.node}))
        raise UnsupportedModelError(
            f"{path} (opset {opset}, with {used}) cannot be brought into a plain form: {error}. Export it "
            f"with opset {_OLDEST_OPSET} or later, and without functions"
        ) from error
    try:
        expand(model, lambda tensor: read_tensor(tensor, path))
    except ValueError as error:
        raise ValueError(f"{path} cannot be loaded: {error}") from error
    return model


def dtype_of(code: int) -> np.dtype[Any]:
    name = TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else str(code)
    if name not in _DTYPES:
        raise UnsupportedModelError(f"the dtype {name.lower()}")
    return np.dtype(helper.tensor_dtype_to_np_dtype(code))


def read_tensor(tensor: TensorProto, model_path: Path) -> NDArray[Any]:
    dtype = dtype_of(tensor.data_type)
    if min(tensor.dims, default=0) < 0:
        raise ValueError(f"the tensor {tensor.name!r} has the shape {list(tensor.dims)}")
    if tensor.data_location != TensorProto.EXTERNAL:
        return numpy_helper.to_array(tensor)
    entries = {entry.key: entry.value for entry in tensor.external_data}
    source = _external_file(entries.get("location", ""), tensor.name, model_path)
    count, offset = math.prod(tensor.dims), int(entries.get("offset", 0))
    needed = count * dtype.itemsize
    if int(entries.get("length", needed)) != needed or not 0 <= offset <= source.stat().st_size - needed:
        raise ValueError(
            f"{source} does not hold the {needed} bytes of {tensor.name!r} at offset {offset}: it is "
            "truncated, or belongs to another model. Copy both files again"
        )
    return np.fromfile(source, dtype, count, offset=offset).reshape(tensor.dims)


def _external_file(location: str, name: str, model_path: Path) -> Path:
    source = model_path.parent / location
    # A download cache links both the model and its data into one folder elsewhere.
    folders = (model_path.parent.resolve(), model_path.resolve().parent)
    plain = not Path(location).is_absolute() and ".." not in Path(location).parts
    if not (plain and any(map(source.resolve().is_relative_to, folders))):
        raise ValueError(
            f"the external data of {name!r} is at {location!r}, which leads outside the model's folder "
            "and is refused; save the model again with its data beside it"
        )
    if not source.is_file():
        raise FileNotFoundError(
            f"{model_path} keeps its weights in {source}, which is missing; copy it there"
        )
    return source


def without_values(model: onnx.ModelProto, names: Container[str]) -> bytes:
    """Empties these initializers and constants of `model`. Only as bytes does it let go of their memory."""
    tensors = [tensor for tensor in model.graph.initializer if tensor.name in names]
    constants = [node for node in model.graph.node if node.op_type == "Constant" and node.output[0] in names]
    for tensor in tensors + [one.t for node in constants for one in node.attribute if one.HasField("t")]:
        for field in ("raw_data", "float_data", "double_data", "int32_data", "int64_data"):
            tensor.ClearField(field)
    return bytes(model.SerializeToString())


def stored_bytes(path: Path) -> int:
    tensors = onnx.ModelProto.FromString(path.read_bytes()).graph.initializer
    locations = {
        entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"
    }
    return sum(file.stat().st_size for file in {path, *(_external_file(one, one, path) for one in locations)})


def write_model(model: onnx.ModelProto, arrays: Mapping[str, NDArray[Any]], path: Path) -> None:
    """Write `model` with `arrays` as initializers; into `path.data` if they are too large for one file."""
    too_large = sum(array.nbytes for array in arrays.values()) > _LARGEST_INLINE_BYTES
    data_path, outside, offset = path.with_name(f"{path.name}.data"), [], 0
    for name, array in arrays.items():
        if not too_large or array.nbytes < _SMALLEST_EXTERNAL_BYTES:
            model.graph.initializer.append(numpy_helper.from_array(array, name))
            continue
        tensor = model.graph.initializer.add(
            name=name,
            dims=array.shape,
            data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
            data_location=TensorProto.EXTERNAL,
        )
        for key, value in (("location", data_path.name), ("offset", offset), ("length", array.nbytes)):
            tensor.external_data.add(key=key, value=str(value))
        outside.append(array)
        offset += array.nbytes
    if outside:
        write_atomically(data_path, (array.tobytes() for array in outside))
    write_atomically(path, model.SerializeToString())
