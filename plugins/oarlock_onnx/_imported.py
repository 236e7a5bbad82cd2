"""The layer that `load` gives, which translates its graph again for a call that needs it."""

from __future__ import annotations

import contextlib
import json
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import onnx

import oarlock
from oarlock import Tensor
from oarlock.extension.plugins import LRU
from oarlock.extension.programs import eager_mode, is_symbolic
from oarlock.extension.training import traceable
from oarlock.jit import TranslatedLayer
from oarlock.static import InputSpec
from oarlock_onnx._errors import UnsupportedModelError
from oarlock_onnx._exporting import METADATA_KEY
from oarlock_onnx._files import read_model, without_values
from oarlock_onnx._importing import Graph, reporting
from oarlock_onnx._inputs import input_spec, untied
from oarlock_onnx._support import require_support
from oarlock_onnx._weights import Weights

if TYPE_CHECKING:
    from collections.abc import Hashable, Mapping
    from pathlib import Path

_FORMS_KEPT = 16

traceable(__name__)


class ImportedLayer(TranslatedLayer):
    """ONNX allows more than one list of ops can: to feed an initializer, and sizes that defy their names.

    Such a call gets a form of its own, over the same weights.
    """

    untraced_members = (*TranslatedLayer.untraced_members, "_path", "_declared", "_state_paths", "_forms")

    def __init__(self, path: Path) -> None:
        model = read_model(path)
        require_support(model, path)
        stored = {tensor.name for tensor in model.graph.initializer}
        with reporting(path):
            declared = {value.name: input_spec(value) for value in model.graph.input}
            weights = Weights(model)
            graph = Graph(model, path, [name for name in declared if name not in stored], weights)
            specs = untied([spec for name, spec in declared.items() if name not in stored], graph)
            vars(self).update(vars(graph.translated(specs)))
            properties = {entry.key: entry.value for entry in model.metadata_props}
            self.metadata = json.loads(properties.get(METADATA_KEY, "{}"))
        self._path, self._declared, self._state_paths = path.absolute(), declared, weights.paths
        self._skeleton = without_values(model, weights.paths)
        self._forms: LRU[Hashable, TranslatedLayer] = LRU(_FORMS_KEPT)

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        required = [str(spec.name) for spec in self.input_spec]
        order = list(self._declared) if len(inputs) > len(required) else required
        feed = dict(zip(order, inputs, strict=False)) | named
        is_whole = (
            len(feed) == len(inputs) + len(named) and {*required} <= feed.keys() <= self._declared.keys()
        )
        if is_whole and len(feed) > len(required):
            return self._with_initializers(feed, required)
        try:
            return super().forward(*inputs, **named)
        except ValueError:
            if is_whole and oarlock.in_dynamic_mode():
                with contextlib.suppress(ValueError, LookupError):  # the first error tells the cause best
                    return self._at_exact_sizes(feed)
            raise

    def _with_initializers(self, feed: Mapping[str, Any], required: list[str]) -> Any:
        specs = [*self.input_spec, *(self._declared[name] for name in sorted(feed.keys() - set(required)))]
        try:
            return self._run(specs, feed, {})
        except UnsupportedModelError:  # one of them is a shape, an axis or the like
            numbers = {
                str(spec.name): np.asarray(feed[str(spec.name)], spec.dtype)
                for spec in specs[len(required) :]
                if spec.dtype.kind in "biu" and not _is_symbolic(feed[str(spec.name)])
            }
            return self._run([spec for spec in specs if spec.name not in numbers], feed, numbers)

    def _at_exact_sizes(self, feed: Mapping[str, Any]) -> Any:
        specs = []
        for name, given in feed.items():
            spec, shape = self._declared[name], given.shape if isinstance(given, Tensor) else np.shape(given)
            pairs = zip(spec.shape, shape, strict=True)
            exact = [want if isinstance(want, int) and want >= 0 else got for want, got in pairs]
            if exact != list(shape):
                raise ValueError(f"{name!r} does not have the sizes that are declared")
            specs.append(InputSpec(exact, spec.dtype, name))
        return self._run(specs, feed, {})

    def _run(self, specs: list[InputSpec], feed: Mapping[str, Any], constants: Mapping[str, Any]) -> Any:
        key = (*specs, *((name, one.shape, one.tobytes()) for name, one in constants.items()))
        if (form := self._forms.get(key)) is None:
            model, state = onnx.ModelProto.FromString(self._skeleton), self.state_dict()
            with reporting(self._path), eager_mode(), oarlock.device.device_guard(self._device):
                known = {name: state[path] for name, path in self._state_paths.items()}
                known |= {name: oarlock.to_tensor(array) for name, array in constants.items()}
                weights = Weights(model, known, self._state_paths.keys() - constants.keys())
                form = Graph(model, self._path, [str(one.name) for one in specs], weights).translated(specs)
            self._forms[key] = form
        form.training = self.training
        return form(*(feed[str(spec.name)] for spec in specs))

    def to(self, *arguments: Any, **options: Any) -> Self:
        self._forms.clear()
        return super().to(*arguments, **options)


def _is_symbolic(given: object) -> bool:
    return isinstance(given, Tensor) and is_symbolic(given)
