"""jit.save: the save-pre hooks, then a trace, then the file."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from oarlock._kernel.base.hook_lists import HookHandle, HookList, call_hook
from oarlock._kernel.base.state import lock, overriding, process, thread
from oarlock._kernel.ir.modes import eager_mode
from oarlock._kernel.ir.tensor import Tensor
from oarlock._kernel.plugins.manager import notify
from oarlock._model.container import Writer
from oarlock._model.input_spec import InputSpec
from oarlock._model.jit.to_static import StaticFunction
from oarlock._model.layer import Layer
from oarlock._model.saved import model_format
from oarlock._model.saved.graph import ModelGraph
from oarlock._model.saved.tracing import trace
from oarlock._model.saved.translated import TranslatedLayer
from oarlock._model.saved.weights import encode_weights

if TYPE_CHECKING:
    import os
    from collections.abc import Callable, Iterator, Mapping, Sequence
    from pathlib import Path

    SavePreHook = Callable[[Layer, Any, dict[str, Any]], object]

# Each config, and the values it may have. Paddle's are accepted where they ask for what is done anyway.
_CONFIGS: dict[str, tuple[object, ...]] = {
    "pack_sparse": (True, False),
    "clip_extra": (True, False),
    "combine_params": (True,),
    "with_hook": (True,),
    "skip_forward": (False,),
    "output_spec": (None,),
}


def register_save_pre_hook(hook: SavePreHook) -> HookHandle:
    """Call `hook(layer, input_spec, configs)` before each `jit.save` traces. A duplicate is ignored."""
    with lock:
        if process.save_pre_hooks is None:
            process.save_pre_hooks = HookList()
        hooks = process.save_pre_hooks
        key = next((key for key, other in hooks.hooks.items() if other == hook), None)
        return HookHandle(hooks, hooks.add(hook)._key if key is None else key, warns=False)


def _clear_save_pre_hooks() -> None:
    with lock:
        process.save_pre_hooks = None


def save(
    layer: Layer | StaticFunction,
    path: str | os.PathLike[str],
    input_spec: Sequence[InputSpec | Tensor] | None = None,
    **configs: Any,
) -> None:
    """Trace `layer` in eval mode, and write its graph and weights to `path.oarlock`.

    Args:
        layer: A Layer, or a `to_static` function. Only the save-pre hooks may change it.
        path: The file, with or without its extension.
        input_spec: One for each argument of `forward`. A Tensor stands for its exact shape. By default
            what `to_static` was given, or else what it was last called with.
        configs: `pack_sparse=False` stores pruned weights dense. Hooks may edit these, and pop their own.
    """
    layer, target = _as_layer(layer), model_format.model_path(path)
    with saving(layer, input_spec, configs):
        _check_configs(configs)
        graph = _trace_for_inference(layer, input_spec)
        write_model(target, graph, configs.get("pack_sparse", True), **_carried(layer, graph))


def write_model(target: Path, graph: ModelGraph, pack: bool, **carried: object) -> None:
    document = model_format.encode_graph(graph) | carried
    document["variables"], arrays = encode_weights(graph, pack)
    Writer(model_format.KIND, model_format.VERSION, document, arrays).to_path(target)


@contextmanager
def saving(layer: Layer | StaticFunction, input_spec: object, configs: dict[str, Any]) -> Iterator[None]:
    """Around a writer of any model format: the save-pre hooks, and then what they left for `afterwards`."""
    layer, afterwards = _as_layer(layer), ExitStack()
    try:
        with eager_mode():
            for hook in process.save_pre_hooks or ():
                call_hook("save-pre", hook, layer, input_spec, configs)
            notify(
                "oarlock_save_pre", layer=layer, input_spec=input_spec, configs=configs, afterwards=afterwards
            )
        yield
    finally:
        with eager_mode():
            afterwards.close()


def translate(
    layer: Layer | StaticFunction,
    input_spec: Sequence[InputSpec | Tensor] | None = None,
    *,
    source: str | None = None,
) -> TranslatedLayer:
    """What `jit.save` and `jit.load` would make of `layer`, with no file and no hooks. It shares the weights.

    Errors name `source` as the place of an op, or without it the line of Python that recorded the op.
    """
    layer = _as_layer(layer)
    with overriding(thread, origin=source):
        graph = _trace_for_inference(layer, input_spec)
    return TranslatedLayer(graph, source or type(layer).__name__, **_carried(layer, graph))


def _as_layer(layer: object) -> Layer:
    if isinstance(layer, StaticFunction):
        return _FunctionLayer(layer)
    if not isinstance(layer, Layer):
        raise TypeError(f"saving takes a Layer or a to_static function, not {type(layer).__name__}")
    return layer


def _carried(layer: Layer, graph: ModelGraph) -> dict[str, Any]:
    """What a loaded model has beside its graph."""
    if not isinstance(layer, TranslatedLayer):
        return {}
    carried: dict[str, Any] = {"metadata": layer.metadata} if layer.metadata else {}
    if len(layer.output_names) == len(graph.outputs):  # a forward hook may have changed what it returns
        carried["output_names"] = layer.output_names
    return carried


def _trace_for_inference(layer: Layer, input_spec: object) -> ModelGraph:
    specs = _input_specs(layer, input_spec)
    modes = [(part, part.training) for part in layer.sublayers(include_self=True)]
    try:
        layer.eval()
        return ModelGraph.extract(*trace(layer, specs), layer.state_dict())
    finally:
        for part, training in modes:
            part.training = training


def _check_configs(configs: Mapping[str, object]) -> None:
    for name, value in configs.items():
        if name not in _CONFIGS:
            raise ValueError(f"jit.save has no config {name!r}; it knows {list(_CONFIGS)}")
        if not any(value is allowed for allowed in _CONFIGS[name]):
            raise ValueError(
                f"jit.save does not support {name}={value!r}; use {' or '.join(map(str, _CONFIGS[name]))}"
            )


def _input_specs(layer: Layer, input_spec: object) -> list[InputSpec]:
    if input_spec is None and isinstance(layer, TranslatedLayer):
        return layer.input_spec
    if input_spec is None and isinstance(layer.forward, StaticFunction):
        input_spec = layer.forward.input_spec
    if not isinstance(input_spec, list | tuple) or not all(
        isinstance(s, InputSpec | Tensor) for s in input_spec
    ):
        raise (ValueError if input_spec is None else TypeError)(
            "input_spec must list an InputSpec or a Tensor for each argument of forward(), as in "
            f"[oarlock.static.InputSpec([None, 784])], but it is {input_spec!r}"
        )
    return [spec if isinstance(spec, InputSpec) else InputSpec.from_tensor(spec) for spec in input_spec]


class _FunctionLayer(Layer):
    def __init__(self, function: StaticFunction) -> None:
        super().__init__()
        self.forward = function  # type: ignore[method-assign]
