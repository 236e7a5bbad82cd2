"""Which of a graph's tensors are trained, and what they are called."""

from __future__ import annotations

import json
import re
import weakref
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np

import oarlock
from oarlock import Tensor, nn
from oarlock.extension import NMPattern, eager_mode, is_float, storage_of
from oarlock_onnx._files import KINDS_KEY, PATTERNS_KEY
from oarlock_onnx._support import all_nodes

if TYPE_CHECKING:
    import onnx
    from numpy.typing import NDArray

_NORMALISATIONS = ("Batch", "Group", "Instance", "Layer", "RMS")
_ROLES = {
    **{(f"{kind}Normalization", 1): "weight" for kind in _NORMALISATIONS},
    **{(f"{kind}Normalization", 2): "bias" for kind in _NORMALISATIONS},
    **{(op, 1): "weight" for op in ("MatMul", "Gemm", "Conv", "PRelu")},
    **{(op, 2): "bias" for op in ("Gemm", "Conv")},
    ("BatchNormalization", 3): "running_mean",
    ("BatchNormalization", 4): "running_var",
}
_GENERATED = re.compile(r"onnx::.*|/.*|\d+|\w*_\d+")
_BUFFER = re.compile(r".*(inv_freq|mask|_cached)|pe|mean|std")
_LEARNT = re.compile(r".*(alpha|beta|bias|gain|gamma|scale|temperature|weight)")


class Weights:
    """Makes tensors of a model's stored arrays, and gives `owner` those that belong in a state dict."""

    def __init__(self, model: onnx.ModelProto, owner: nn.Layer) -> None:
        self._owner: Any = weakref.proxy(owner)  # a cycle would keep the whole file in memory
        self.readers: dict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
        for node in all_nodes(model.graph):
            for position, name in enumerate(node.input):
                self.readers[name].append((node, position))
        self._taken = {tensor.name for tensor in model.graph.initializer}
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        self._patterns = json.loads(metadata.get(PATTERNS_KEY, "{}"))
        self._kinds = json.loads(metadata.get(KINDS_KEY, "null"))
        self._stored: set[Tensor] = set()

    def is_stored(self, tensor: object) -> bool:
        """Whether it is a parameter or a buffer, whose values may change and so are never folded."""
        return isinstance(tensor, Tensor) and tensor in self._stored

    def tensor(self, name: str, array: NDArray[Any], *, is_initializer: bool) -> Tensor:
        role, reader = self._role(name)
        kind = (
            self._likely_kind(name, array, role, is_initializer)
            if self._kinds is None
            else self._kinds.get(name)
        )
        with eager_mode():
            tensor = oarlock.to_tensor(array)
            if kind is None or not self.readers[name]:
                return tensor
            path = self._path(name, role or "weight", reader or self.readers[name][0][0])
            if kind == "buffer":
                self._owner.register_buffer(path, tensor)
            else:
                tensor = parameter = oarlock.create_parameter(
                    array.shape, array.dtype, path, lambda _: tensor
                )
                parameter.trainable = kind != "frozen"
                self._owner.add_parameter(path, parameter)
        if name in self._patterns:
            pattern = NMPattern(*self._patterns[name])
            storage_of(tensor).pattern = None if pattern.violations(array) else pattern  # edited elsewhere
        self._stored.add(tensor)
        return tensor

    def _likely_kind(
        self, name: str, array: NDArray[Any], role: str | None, is_initializer: bool
    ) -> str | None:
        """ONNX does not say what was trained. Exporters also store buffers, masks and folded numbers."""
        if not is_float(array.dtype) or not array.size:
            return None
        if role is not None:
            is_filler = not is_initializer and (array == array.flat[0]).all()
            return None if is_filler else "buffer" if role.startswith("running") else "parameter"
        if not is_initializer:
            return None
        if _GENERATED.fullmatch(name):
            return "parameter" if _has_many_values(array) else None
        is_mask = array.ndim > 1 and array.min() != array.max() and not _has_many_values(array)
        if is_mask or _BUFFER.fullmatch(name.rpartition(".")[2]):
            return "buffer"
        return "parameter" if array.size > 1 or "." in name or _LEARNT.fullmatch(name) else None

    def _role(self, name: str) -> tuple[str | None, onnx.NodeProto | None]:
        for node, position in self.readers[name]:
            if role := _ROLES.get((node.op_type, position)):
                return role, node
            if node.op_type == "Transpose" and (further := self._role(node.output[0]))[0]:
                return further
        return None, None

    def _path(self, name: str, role: str, reader: onnx.NodeProto) -> str:
        module = _module_of(reader) if _GENERATED.fullmatch(name) else ""
        stem = path = f"{module}.{role}" if module else name
        count = 0
        while (path != name and path in self._taken) or hasattr(self._owner, path):
            count += 1
            path = f"{stem}_{count}"
        self._taken.add(path)
        return path


def _has_many_values(array: NDArray[Any]) -> bool:
    return bool(((array != array.min()) & (array != array.max())).any() and np.isfinite(array).all())


def _module_of(node: onnx.NodeProto) -> str:
    """The dotted path of the torch module that a node came from, as either exporter records it."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            return str(["", *re.findall(r"'([^']*)'", entry.value)[:-1]][-1])
    parts: list[str] = []
    for scope in filter(None, node.name.split("/")[:-1]):
        # A Sequential's name comes again in its members': /layer1/layer1.0/conv1/Conv.
        parts[len(parts) - bool(parts and scope.startswith(f"{parts[-1]}.")) :] = [scope]
    return ".".join(parts)
