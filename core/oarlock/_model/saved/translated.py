"""A Layer that runs a model's graph."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any, Self

from oarlock._kernel.base.state import current_device, overriding, thread
from oarlock._kernel.executor.executor import Executor, PreparedProgram
from oarlock._kernel.ir.modes import in_dynamic_mode
from oarlock._kernel.ir.tensor import Tensor
from oarlock._kernel.plugins.backends import Place, device_name
from oarlock._kernel.plugins.manager import notify
from oarlock._model.input_spec import InputSpec
from oarlock._model.layer import Layer
from oarlock._model.saved.model_format import decode_graph, encode_graph
from oarlock._model.saved.tracing import build_results
from oarlock._ops.creation import to_tensor
from oarlock._ops.exchange import move_in_place

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from oarlock._kernel.base.dtypes import DTypeLike
    from oarlock._kernel.ir.program import Program, Value
    from oarlock._model.saved.graph import ModelGraph


class TranslatedLayer(Layer):
    """A model as a graph of ops, such as `jit.load` gives.

    In eval mode it runs a prepared plan. After `train()`, or given an input that needs a gradient, it runs
    op by op with autograd, like any layer. `input_spec` and `output_names` describe it. `metadata` is a dict
    of JSON data, which is saved with it and passes to the models that are made from it.
    """

    untraced_members: tuple[str, ...] = ("_graph", "_prepared", "input_spec", "output_names", "metadata")

    def __init__(
        self,
        graph: ModelGraph,
        source: str,
        output_names: Sequence[str] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.training = False
        self.input_spec = [InputSpec(*value.spec, value.name) for value in graph.inputs]
        self.output_names = list(output_names or (f"output_{index}" for index in range(len(graph.outputs))))
        self.metadata: dict[str, Any] = copy.deepcopy(dict(metadata or {}))
        self._graph, self._source = graph, source
        self._input_names = [value.name for value in graph.inputs]
        tensors = graph.tensors
        self._variables = list(tensors.values())
        self._paths = [(path, tensors[value]) for value, paths in graph.variables.items() for path in paths]
        self._device = self._variables[0].place.device if tensors else current_device()
        self._prepared: PreparedProgram | None = None

    def _own_tensors(self) -> list[tuple[str, Tensor]]:
        return self._paths

    def program(self) -> Program:
        """The model's graph. Its ops read the weights as dense tensors."""
        return self._graph.program

    def output_values(self) -> list[Value]:
        """The values of `program()` that it returns."""
        return list(self._graph.outputs)

    def plan(self) -> PreparedProgram:
        """What runs in eval mode. Print it to see the steps and their kernels."""
        if (plan := self._prepared) is None:
            fetches = [value.name for value in self._graph.outputs]
            plan = self._prepared = Executor(self._device).prepare(self.program(), self._input_names, fetches)
        return plan

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        if named:
            rest = self._input_names[len(inputs) :]
            if named.keys() != set(rest):
                raise TypeError(f"this model needs the inputs {rest} here, but got {list(named)}")
            inputs += tuple(named[name] for name in rest)
        if len(inputs) != len(self._input_names):
            raise TypeError(f"this model takes the inputs {self._input_names}, but got {len(inputs)}")
        feed, differentiated = {}, self.training
        for index, item in enumerate(inputs):
            feed[self._input_names[index]] = item
            differentiated = differentiated or not getattr(item, "stop_gradient", True)
        if (differentiated and thread.grad_enabled) or not in_dynamic_mode():
            with overriding(thread, device=self._device):
                outputs = self._graph.apply(list(map(_as_tensor, inputs, self.input_spec)))
        else:
            outputs = (self._prepared or self.plan())(feed, return_numpy=False)
        return build_results(self._graph.structure, outputs)

    def set_state_dict(
        self, state_dict: Mapping[str, Any], use_structured_name: bool = True
    ) -> tuple[list[str], list[str]]:
        unmatched = super().set_state_dict(state_dict, use_structured_name)
        notify("oarlock_load_post", layer=self)
        return unmatched

    set_dict = load_dict = set_state_dict

    def to(
        self, device: Place | str | None = None, dtype: DTypeLike | None = None, blocking: bool | None = None
    ) -> Self:
        if dtype is not None:
            raise TypeError("a loaded model keeps the dtypes it was saved in; for 16 bits, use amp.auto_cast")
        super().to(device, None, blocking)
        self._device = device_name(device or self._device)
        for variable in self._variables:
            move_in_place(variable, self._device)
        self._graph, self._prepared = self._graph.rebound(), None
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Ops cannot be pickled, and a copy has its own weights, so the graph travels as JSON."""
        return {**vars(self), "_graph": encode_graph(self._graph), "_prepared": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        with overriding(thread, device=self._device):
            self._graph = decode_graph(state["_graph"], self._variables, self._source)
        self._variables = list(self._graph.tensors.values())


def _as_tensor(given: object, spec: InputSpec) -> Tensor:
    if isinstance(given, Tensor):
        return given
    return to_tensor(given, None if hasattr(given, "dtype") else spec.dtype)
