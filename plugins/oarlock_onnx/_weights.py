"""A graph's stored arrays as parameters, buffers and constants, and what they are called."""

from __future__ import annotations

import json
import re
from typing import TYPE_CHECKING, Any

import oarlock
from oarlock import Tensor
from oarlock.extension.devices import storage_of
from oarlock.extension.files import mark_loaded
from oarlock.extension.ops import is_float
from oarlock.extension.programs import eager_mode
from oarlock.extension.sparsity import NMPattern
from oarlock_onnx._expanding import MICROSOFT
from oarlock_onnx._files import KINDS_KEY, PATTERNS_KEY
from oarlock_onnx._flow import Flow
from oarlock_onnx._roles import Role, is_copy, role_of

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping

    import onnx
    from numpy.typing import NDArray

_FEWEST_PAIRS = 16  # of groups; fewer may keep the same positions by chance
_QDQ = ("QuantizeLinear", "DequantizeLinear")
_INTEGER_OPERANDS = {
    **dict.fromkeys(("MatMulInteger", "ConvInteger", f"{MICROSOFT}.MatMulIntegerToFloat"), (0, 1)),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv"), (0, 3)),
    **{f"{MICROSOFT}.{op}": (0, 3) for op in ("QGemm", "QLinearAdd", "QLinearMul")},
    f"{MICROSOFT}.DynamicQuantizeMatMul": (1,),
}
_GENERATED = re.compile(r"onnx::.*|/.*|\d+|\w*_\d+")


class Weights:
    """Makes tensors of a model's stored arrays, each once.

    Attributes:
        paths: For those that belong in a state dict: their key there, by their name in the graph.
    """

    def __init__(
        self, model: onnx.ModelProto, known: Mapping[str, Tensor] | None = None, stored: Iterable[str] = ()
    ) -> None:
        """For a model that is loaded already, `known` has its tensors, and `stored` names those that vary."""
        self.flow = Flow(model.graph)
        self.paths: dict[str, str] = {}
        self.known = dict(known or {})
        self._stored = {self.known[name] for name in stored}
        self._taken = {tensor.name for tensor in model.graph.initializer}
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        self._patterns = json.loads(metadata.get(PATTERNS_KEY, "{}"))
        self._kinds = json.loads(metadata.get(KINDS_KEY, "null"))
        self._adds = known is None

    def is_stored(self, tensor: object) -> bool:
        """Whether it is a parameter or a buffer, whose values may change and so are never folded."""
        return isinstance(tensor, Tensor) and tensor in self._stored

    def is_copy(self, node: onnx.NodeProto) -> bool:
        """Whether an `Identity` stands for a tensor of its own."""
        return self._kinds is None and is_copy(self.flow, node)

    def tensor(self, name: str, read: Callable[[], NDArray[Any]], *, is_initializer: bool) -> Tensor:
        if name in self.known:
            return self.known[name]
        array, readers = read(), self.flow.readers[name]
        role = role_of(self.flow, name, array)
        kind = _kind(name, array, role, is_initializer) if self._kinds is None else self._kinds.get(name)
        if kind is None and array.ndim > 1 and (reader := self._quantized_reader(name)):
            # It would otherwise be a nameless constant, or be folded into floats.
            kind, role = "buffer", Role("weight", reader)
        with eager_mode():
            tensor = oarlock.to_tensor(array)
            if kind is None or not readers or not self._adds:
                return tensor
            path = self.paths[name] = self._path(name, role or Role("weight", readers[0][0]))
            if kind != "buffer":
                tensor = parameter = oarlock.create_parameter(
                    array.shape, array.dtype, path, lambda _: tensor
                )
                parameter.trainable = kind != "frozen"
        mark_loaded(tensor)
        if name in self._patterns:
            storage_of(tensor).pattern = _pattern_of(array, *self._patterns[name])
        self.known[name] = tensor
        self._stored.add(tensor)
        return tensor

    def _quantized_reader(self, name: str) -> onnx.NodeProto | None:
        """The node that puts a quantized weight or table to work."""
        for node, position in self.flow.ends(name):
            if node.op_type in _QDQ and not position:
                following = (one for one, _ in self.flow.ends(node.output[0]) if one.op_type not in _QDQ)
                return next(following, self._quantized_reader(node.output[0]) or node)
            if position in _INTEGER_OPERANDS.get(node.op_type, ()):
                return node
            if node.op_type == "Gather" and not position and self._quantized_reader(node.output[0]):
                return node
        return None

    def _path(self, name: str, role: Role) -> str:
        plain = name.removesuffix("_quantized")  # as onnxruntime calls a weight's levels
        module = _module_of(role.reader) if _GENERATED.fullmatch(plain) else ""
        stem = path = f"{module}.{role.name.replace('embedding', 'weight')}" if module else plain
        count = 0
        while path != name and path in self._taken:
            count += 1
            path = f"{stem}_{count}"
        self._taken.add(path)
        return path


def _pattern_of(array: NDArray[Any], keep: int, m: int, axis: int) -> NMPattern | None:
    """The recorded pattern, unless the file was edited elsewhere. The values show whether it is paired."""
    plain, paired = NMPattern(keep, m, axis), NMPattern(keep, m, axis, paired=True)
    if array.ndim > 1 and not paired.violations(array):
        kept = plain.grouped(array != 0).max(axis=1)
        if (kept[:, :-1:2] & kept[:, 1::2]).sum() >= _FEWEST_PAIRS:
            return paired
    return None if plain.violations(array) else plain


def _kind(name: str, array: NDArray[Any], role: Role | None, is_initializer: bool) -> str | None:
    if role is not None:
        return "parameter" if role.trains else "buffer"
    # Of what does not train, the arrays that somebody named can be found and set in the state dict.
    is_named = is_initializer and not _GENERATED.fullmatch(name)
    return "buffer" if is_named and is_float(array.dtype) and array.size > 1 else None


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
