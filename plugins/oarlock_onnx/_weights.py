"""Which of a graph's tensors are trained, and what they are called."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np

import oarlock
from oarlock import Tensor, nn
from oarlock.extension import NMPattern, eager_mode, is_float, storage_of
from oarlock_onnx._files import PATTERNS_KEY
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
_GENERATED = re.compile(r"onnx::.*|/.*|_?(v|val|const|permute|t|transpose)?_?\d+")


class Weights:
    """Makes tensors of a model's stored arrays, and gives `owner` those that belong in a state dict."""

    def __init__(self, model: onnx.ModelProto, owner: nn.Layer) -> None:
        self._owner = owner
        self.readers: dict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
        for node in all_nodes(model.graph):
            for position, name in enumerate(node.input):
                self.readers[name].append((node, position))
        self._taken = {tensor.name for tensor in model.graph.initializer}
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        self._patterns = json.loads(metadata.get(PATTERNS_KEY, "{}"))
        self._stored: set[Tensor] = set()

    def is_stored(self, tensor: object) -> bool:
        """Whether it is a parameter or a buffer, whose values may change and so are never folded."""
        return isinstance(tensor, Tensor) and tensor in self._stored

    def tensor(self, name: str, array: NDArray[Any], *, is_initializer: bool) -> Tensor:
        with eager_mode():
            tensor = oarlock.to_tensor(array)
            role, reader = self._role(name)
            named = is_initializer and not _GENERATED.fullmatch(name)
            # Exporters also store masks and folded numbers as initializers, under generated names.
            learnt = role is not None or (named and (array.size > 1 or name.endswith(("weight", "bias"))))
            learnt = learnt or (is_initializer and array.size > 1 and _has_many_values(array))
            if not (learnt and is_float(array.dtype) and self.readers[name]):
                return tensor
            path = self._path(name, role, reader)
            if role in ("running_mean", "running_var"):
                self._owner.register_buffer(path, tensor)
            else:
                tensor = oarlock.create_parameter(array.shape, array.dtype, path, lambda _: tensor)
                self._owner.add_parameter(path, tensor)
        if name in self._patterns:
            pattern = NMPattern(*self._patterns[name])
            storage_of(tensor).pattern = None if pattern.violations(array) else pattern  # edited elsewhere
        self._stored.add(tensor)
        return tensor

    def _role(self, name: str) -> tuple[str | None, onnx.NodeProto | None]:
        for node, position in self.readers[name]:
            if role := _ROLES.get((node.op_type, position)):
                return role, node
            if node.op_type == "Transpose" and (further := self._role(node.output[0]))[0]:
                return further
        return None, None

    def _path(self, name: str, role: str | None, reader: onnx.NodeProto | None) -> str:
        module = _module_of(reader) if reader is not None and _GENERATED.fullmatch(name) else ""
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
