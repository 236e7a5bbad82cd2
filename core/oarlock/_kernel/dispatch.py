"""The one path that every op takes: compute it now, or record it into a Program."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from oarlock._kernel import tensor as tensors
from oarlock._kernel.autograd.graph import attach_gradient_node
from oarlock._kernel.plugins.backends import open_device
from oarlock._kernel.shapes import Spec
from oarlock._kernel.state import next_seed, overriding, process, thread
from oarlock._kernel.static.modes import recording_program
from oarlock._kernel.static.scope import real_storage
from oarlock._kernel.storage import Storage

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from oarlock._kernel.op import Op
    from oarlock._kernel.static.program import Program
    from oarlock._kernel.tensor import Tensor


def apply(op: Op, inputs: Sequence[Tensor], attributes: Mapping[str, Any]) -> list[Tensor]:
    """Run `op` in the current mode, and remember how to differentiate it."""
    try:
        storages = [tensor._storage for tensor in inputs]
    except AttributeError:
        kinds = ", ".join(type(item).__name__ for item in inputs)
        raise TypeError(f"{op.name} takes Tensors, but got {kinds}; use oarlock.to_tensor") from None
    differentiable = thread.grad_enabled and not all([tensor.stop_gradient for tensor in inputs])  # noqa: C419
    if differentiable and op.gradient is None and op.decomposition is not None:
        return decompose(op, inputs, attributes)

    program = recording_program()
    if program is None:
        results = _compute(op, storages, attributes)
    else:
        results = _record(program, op, inputs, attributes)
    outputs = [tensors.Tensor._wrap(storage) for storage in results]
    if differentiable:
        attach_gradient_node(op, attributes, inputs, outputs)
    return outputs


def decompose(op: Op, inputs: Sequence[Tensor], attributes: Mapping[str, Any]) -> list[Tensor]:
    """Run a composite op as its parts."""
    assert op.decomposition is not None
    result = op.decomposition(*inputs, **attributes)
    return [result] if isinstance(result, tensors.Tensor) else list(result)


def _compute(op: Op, storages: list[Storage], attributes: Mapping[str, Any]) -> list[Storage]:
    storages = [storage if storage.value is None else real_storage(storage) for storage in storages]
    specs = op.infer(*[storage.spec for storage in storages], **attributes)
    place = storages[0].device if storages else process.device
    for storage in storages:
        if storage.device != place:
            raise ValueError(f"{op.name} got tensors on {place} and {storage.device}; put them on one device")

    device = open_device(place)
    kernel = device.kernels.get(op.name)
    if kernel is None:
        if op.decomposition is None:
            raise device.missing_kernel(op.name)
        parts = decompose(op, [tensors.Tensor._wrap(storage) for storage in storages], attributes)
        return [Storage(part.spec, part._storage.share(), place) for part in parts]

    if "random" in op.traits:
        attributes = {**attributes, "seed": next_seed()}
    if "view" in op.traits:
        result = kernel(*[storage.share() for storage in storages], **attributes)
    else:
        result = kernel(*[storage.array for storage in storages], **attributes)
    if isinstance(specs, Spec):
        return [Storage(specs, result, place)]
    return [Storage(spec, array, place) for spec, array in zip(specs, result, strict=True)]


def _record(
    program: Program, op: Op, inputs: Sequence[Tensor], attributes: Mapping[str, Any]
) -> list[Storage]:
    values = [program._value_of(tensor) for tensor in inputs]
    with overriding(thread, requirements=[]):
        specs = op.infer(*[value.spec for value in values], **attributes)
        node = program._append(op, values, specs, attributes, thread.requirements or ())
    return [program._storage_for(value) for value in node.outputs]
