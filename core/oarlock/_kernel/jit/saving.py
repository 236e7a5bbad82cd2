"""jit.save: the save-pre hooks, then a trace, then the file."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from oarlock._kernel.autograd.hooks import HookHandle, HookList, call_hook
from oarlock._kernel.files import write_file
from oarlock._kernel.jit import model_format
from oarlock._kernel.jit.loading import TranslatedLayer
from oarlock._kernel.jit.tracing import describe_results, trace
from oarlock._kernel.layer import Layer
from oarlock._kernel.ops.registry import find_op
from oarlock._kernel.plugins.manager import notify
from oarlock._kernel.sparsity import NMPattern, find_pattern, product_weight
from oarlock._kernel.state import lock, process
from oarlock._kernel.static.inputs import InputSpec
from oarlock._kernel.static.modes import eager_mode
from oarlock._kernel.static.passes import drop_unused
from oarlock._kernel.static.scope import real_storage
from oarlock._kernel.tensor import Parameter, Tensor

if TYPE_CHECKING:
    import os
    from collections.abc import Callable, Mapping, Sequence

    from numpy.typing import NDArray

    from oarlock._kernel.static.program import Node, Value
    from oarlock._kernel.storage import Storage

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
    layer: Layer,
    path: str | os.PathLike[str],
    input_spec: Sequence[InputSpec | Tensor] | None = None,
    **configs: Any,
) -> None:
    """Trace `layer` in eval mode, and write its graph and weights to `path.oarlock`.

    Args:
        layer: What to save. Only the save-pre hooks may change it.
        path: The file, with or without its extension.
        input_spec: One for each argument of `forward`. A Tensor stands for its exact shape.
        configs: `pack_sparse=False` stores pruned weights dense. Hooks may edit these, and pop their own.
    """
    if not isinstance(layer, Layer):
        raise TypeError(f"jit.save takes a Layer, not {type(layer).__name__}")
    target = model_format.model_path(path)
    with eager_mode():
        for hook in process.save_pre_hooks or ():
            call_hook("save-pre", hook, layer, input_spec, configs)
        notify("oarlock_save_pre", layer=layer, input_spec=input_spec, configs=configs)
    _check_configs(configs)
    document, arrays = _describe_model(
        layer, _input_specs(layer, input_spec), configs.get("pack_sparse", True)
    )
    write_file(target, model_format.KIND, model_format.VERSION, document, arrays)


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
    if not isinstance(input_spec, list | tuple) or not all(
        isinstance(s, InputSpec | Tensor) for s in input_spec
    ):
        raise (ValueError if input_spec is None else TypeError)(
            "input_spec must list an InputSpec or a Tensor for each argument of forward(), as in "
            f"[oarlock.static.InputSpec([None, 784])], but it is {input_spec!r}"
        )
    return [spec if isinstance(spec, InputSpec) else InputSpec.from_tensor(spec) for spec in input_spec]


def _describe_model(
    layer: Layer, specs: Sequence[InputSpec], pack: bool
) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    modes = [(part, part.training) for part in layer.sublayers(include_self=True)]
    try:
        layer.eval()
        program, _, results = trace(layer, specs)
    finally:
        for part, training in modes:
            part.training = training

    fetches: list[Value] = []

    def fetch(tensor: Tensor) -> int:
        fetches.append(program._value_of(tensor))
        return len(fetches) - 1

    structure = describe_results(results, fetch)
    nodes = drop_unused(program._nodes, fetches)
    feeds = [value for value in program._values.values() if value.kind == "feed"]

    # The layer's own tensors are all saved, used or not, and then whatever else the graph reads.
    paths: dict[Value, list[str]] = {}
    for path, tensor in layer.state_dict().items():
        paths.setdefault(program._value_of(tensor), []).append(path)
    for value in [*(value for node in nodes for value in node.inputs), *fetches]:
        if value.kind == "state":
            paths.setdefault(value, [])

    axes = dict(reversed([use for node in nodes if (use := product_weight(node))]))
    variables, arrays = [], {}
    for index, (value, names) in enumerate(paths.items()):
        tensor = program._variables[value.name]
        packing = _packing(real_storage(tensor._storage), axes.get(value)) if pack else None
        variables.append(_describe_variable(tensor, names[0] if names else f":{index}", names, packing))
        try:
            arrays.update(model_format.encode_weight(variables[-1]["key"], tensor.numpy(), packing))
        except ValueError as error:
            raise ValueError(f"{tensor.name} was pruned to {packing}, but {error}; prune it again") from None

    numbers = {
        value: n for n, value in enumerate([*feeds, *paths, *(v for node in nodes for v in node.outputs)])
    }
    document = {
        "inputs": [
            {"name": v.name, "shape": model_format.encode_attribute(v.spec.shape), "dtype": v.spec.dtype.name}
            for v in feeds
        ],
        "variables": variables,
        "nodes": [_describe_node(node, numbers) for node in nodes],
        "outputs": [numbers[value] for value in fetches],
        "structure": structure,
    }
    return document, arrays


def _packing(storage: Storage, product_axis: int | None) -> NMPattern | None:
    if storage.pattern is not None or product_axis is None:
        return storage.pattern
    return find_pattern(storage, product_axis)


def _describe_variable(
    tensor: Tensor, key: str, paths: list[str], packing: NMPattern | None
) -> dict[str, Any]:
    return {
        "key": key,
        "name": tensor._name,
        "paths": paths,
        "shape": tensor.shape,
        "parameter": isinstance(tensor, Parameter),
        "trainable": not tensor.stop_gradient,
        "pruned": model_format.encode_pattern(real_storage(tensor._storage).pattern),
        "packing": model_format.encode_pattern(packing),
    }


def _describe_node(node: Node, numbers: Mapping[Value, int]) -> dict[str, Any]:
    if node.assigned:
        raise ValueError(
            f"forward() edits {node.assigned.name} in place at {node.origin}, in eval mode too, and a saved "
            "model has no state that changes; compute a new tensor there"
        )
    try:
        find_op(node.op.name)
        attributes = {name: model_format.encode_attribute(item) for name, item in node.attributes.items()}
    except (LookupError, TypeError) as error:
        raise ValueError(f"cannot save {node.op.name} at {node.origin}: {error}") from None
    return {"op": node.op.name, "inputs": [numbers[value] for value in node.inputs], "attributes": attributes}
