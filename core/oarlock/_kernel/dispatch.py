"""The one path that every op takes: compute it now, or record it into a Program."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from oarlock._kernel import tensor as tensors
from oarlock._kernel.autograd.graph import attach_gradient_node
from oarlock._kernel.dims import Dim, Size, as_size
from oarlock._kernel.plugins.backends import open_device
from oarlock._kernel.randomness import next_seed
from oarlock._kernel.shapes import Spec
from oarlock._kernel.state import overriding, process, thread
from oarlock._kernel.static.modes import recording_program
from oarlock._kernel.static.scope import real_storage
from oarlock._kernel.storage import Storage

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from contextlib import AbstractContextManager

    from oarlock._kernel.op import Op
    from oarlock._kernel.static.program import Program
    from oarlock._kernel.tensor import Tensor

# Numbers that come from `oarlock.shape` are followed through these ops, so that they can be sizes again.
_ON_SIZES: dict[str, Callable[..., Size]] = {
    "full": as_size,
    "cast": as_size,
    "copy": as_size,
    "reshape": as_size,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
}


def apply(op: Op, inputs: Sequence[Tensor], attributes: Mapping[str, Any]) -> list[Tensor]:
    """Run `op` in the current mode, and remember how to differentiate it."""
    differentiable = False
    for tensor in inputs:
        if not isinstance(tensor, tensors.Tensor):
            raise TypeError(f"{op.name} takes Tensors, not {type(tensor).__name__}; use oarlock.to_tensor")
        if not tensor.stop_gradient:
            differentiable = thread.grad_enabled
    if (convert := thread.converter) is not None:
        with overriding(thread, converter=None):
            return apply(op, convert(op, inputs), attributes)
    if differentiable and op.gradient is None and op.decomposition is not None:
        return decompose(op, inputs, attributes)

    program = recording_program()
    outputs = (
        _compute(op, inputs, attributes) if program is None else _record(program, op, inputs, attributes)
    )
    if differentiable:
        attach_gradient_node(op, attributes, inputs, outputs)
    return outputs


def converting_inputs(
    convert: Callable[[Op, Sequence[Tensor]], Sequence[Tensor]] | None,
) -> AbstractContextManager[None]:
    """For a block, give each of this thread's ops `convert(op, inputs)` in place of its inputs.

    Two operands of different dtypes go through it first, as the op "promotion". Gradient rules, and the parts
    of a composite op, are left alone. `None` converts nothing. `convert` must be hashable, since
    `jit.to_static` keeps a trace for each.
    """
    return overriding(thread, converter=convert)


def decompose(op: Op, inputs: Sequence[Tensor], attributes: Mapping[str, Any]) -> list[Tensor]:
    """Run a composite op as its parts."""
    assert op.decomposition is not None
    result = op.decomposition(*inputs, **attributes)
    return [result] if isinstance(result, tensors.Tensor) else list(result)


def _compute(op: Op, inputs: Sequence[Tensor], attributes: Mapping[str, Any]) -> list[Tensor]:
    specs, arrays, place = [], [], None
    for tensor in inputs:
        storage = tensor._storage if tensor._storage.value is None else real_storage(tensor._storage)
        if place is not None and storage.device != place:
            raise ValueError(f"{op.name} got tensors on {place} and {storage.device}; put them on one device")
        place = storage.device
        specs.append(storage.spec)
        arrays.append(storage.share() if "view" in op.traits else storage.array)
    inferred = op.infer(*specs, **attributes)

    place = place or process.device
    device = open_device(place)
    kernel = device.kernels.get(op.name)
    if kernel is None:
        if op.decomposition is None:
            raise device.missing_kernel(op.name)
        return [part._snapshot() for part in decompose(op, [one.detach() for one in inputs], attributes)]

    result = (
        kernel(*arrays, **attributes, seed=next_seed())
        if "random" in op.traits
        else kernel(*arrays, **attributes)
    )
    wrap = tensors.Tensor._wrap
    if "data_sized" in op.traits:
        pairs = [(inferred, result)] if isinstance(inferred, Spec) else zip(inferred, result, strict=True)
        return [wrap(Storage(Spec(tuple(array.shape), spec.dtype), array, place)) for spec, array in pairs]
    if isinstance(inferred, Spec):
        return [wrap(Storage(inferred, result, place))]
    return [wrap(Storage(spec, array, place)) for spec, array in zip(inferred, result, strict=True)]


def _record(
    program: Program, op: Op, inputs: Sequence[Tensor], attributes: Mapping[str, Any]
) -> list[Tensor]:
    values = [program._value_of(tensor) for tensor in inputs]
    with overriding(thread, requirements=[]):
        specs = op.infer(*[value.spec for value in values], **attributes)
        node = program._append(op, values, specs, attributes, thread.requirements or ())
    outputs = [program._new_tensor(value) for value in node.outputs]
    if op.name in _ON_SIZES and not outputs[0].ndim and outputs[0].dtype.kind == "i":
        known = [attributes["value"]] if op.name == "full" else [tensor._storage.known for tensor in inputs]
        if all(isinstance(size, int | Dim) for size in known) and not (len(known) > 1 and known[1] == 0):
            outputs[0]._storage.known = _ON_SIZES[op.name](*known)
    return outputs
