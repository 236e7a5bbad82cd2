"""The one path that every op takes: compute it now, or record it into a Program."""

from __future__ import annotations

import operator
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from oarlock._kernel.base.dims import Dim, Size, as_size
from oarlock._kernel.base.randomness import next_seed
from oarlock._kernel.base.shapes import Spec
from oarlock._kernel.base.state import current_device, overriding, process, thread
from oarlock._kernel.base.storage import Storage
from oarlock._kernel.ir import tensor as tensors
from oarlock._kernel.ir.graph import Call, attach_gradient_node
from oarlock._kernel.ir.modes import recording_program
from oarlock._kernel.ir.scope import real_storage
from oarlock._kernel.plugins.backends import BUILT_IN, mixed_devices, open_device

if TYPE_CHECKING:
    from collections.abc import Callable, Hashable, Mapping, Sequence
    from contextlib import AbstractContextManager

    from oarlock._kernel.ir.op import Op
    from oarlock._kernel.ir.program import Program
    from oarlock._kernel.ir.tensor import Tensor
    from oarlock_hookspecs import Kernel

    Shortcut = Callable[[Sequence[Tensor], Mapping[str, Any]], Tensor | None]

# The op library, which is above the executor, sets these. None of them changes what a call means.
planned_kernel: Callable[..., Kernel | None] = lambda *call: None  # noqa: E731  # a plan, for a large call
replayed_kernel = planned_kernel  # the kernels of a composite op's parts, as one
no_shortcut: Shortcut = lambda inputs, attributes: None  # noqa: E731
# By op and count of inputs: a quicker `apply` for one result, which may decline with `None`.
shortcuts: Mapping[tuple[Op, int], Shortcut] = defaultdict(lambda: no_shortcut)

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
    convert = thread.converter
    program = recording_program() if thread.records or process.static_mode else None
    if (convert is not None or program is not None) and "inlined" in op.traits:
        return decompose(op, inputs, attributes)
    if convert is not None:
        thread.converter = None
        try:
            inputs = convert(op, inputs)
            result = shortcuts[op, len(inputs)](inputs, attributes)
            return apply(op, inputs, attributes) if result is None else [result]
        finally:
            thread.converter = convert
    if differentiable and op.gradient is None and op.decomposition is not None:
        return decompose(op, inputs, attributes)

    if program is not None:
        outputs, call = _record(program, op, inputs, attributes), None
    elif (batch := thread.batch) and (deferred := batch.defer(op, inputs, attributes, differentiable)):
        return deferred
    else:
        outputs, call = _compute(op, inputs, attributes)
    if differentiable:
        attach_gradient_node(op, attributes, inputs, outputs)._call = call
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
    if process.has_other_devices and (device := device_apart(inputs)):
        with overriding(thread, device=device):
            return decompose(op, inputs, attributes)
    result = op.decomposition(*inputs, **attributes)
    return [result] if isinstance(result, tensors.Tensor) else list(result)


def _compute(
    op: Op, inputs: Sequence[Tensor], attributes: Mapping[str, Any]
) -> tuple[list[Tensor], Call | None]:
    """The results, and the call if it is remembered and says all that a gradient rule can know of them."""
    specs, arrays, place, traits, are_eager = [], [], None, op.traits, True
    for tensor in inputs:
        storage = tensor._storage
        if storage.value is not None:
            storage, are_eager = real_storage(storage), False
        if place is not None and storage.device != place:
            raise mixed_devices(op.name, place, storage.device)
        place = storage.device
        specs.append(storage.spec)
        arrays.append(storage.share() if "view" in traits else storage.array)

    place = place or current_device()
    call = resolve_call(op, specs, attributes, place)
    known = call if are_eager and call.recurs else None
    if call.kernel is None:
        return [
            part._snapshot() for part in decompose(op, [one.detach() for one in inputs], attributes)
        ], known
    if "random" in traits:
        attributes = {**attributes, "seed": next_seed()}
    result, specs = call.kernel(*arrays, **attributes), call.output_specs
    results = [result] if call.is_single else result
    if len(results) != len(specs):
        raise ValueError(f"the kernel for {op.name} must return {len(specs)} arrays, not {len(results)}")
    outputs: list[Tensor] = []
    for spec in specs:
        array = results[len(outputs)]
        exact = Spec(tuple(array.shape), spec.dtype) if "data_sized" in traits else spec
        outputs.append(tensors.Tensor._wrap(Storage(exact, array, place)))
    return outputs, known


def resolve_call(op: Op, specs: list[Spec], attributes: Mapping[str, Any], place: str) -> Call:
    """Check a call, and choose its kernel. That of a built-in op is remembered."""
    key: Hashable = (op, *specs, *attributes.items())
    try:
        known: Call = process.tables["device", place].calls[key]
        return known
    except KeyError:
        pass
    except TypeError:  # an attribute cannot be hashed
        key = None
    inferred, device = op.infer(*specs, **attributes), open_device(place)
    kernel = device.kernels.get(op.name)
    if "inlined" in op.traits and op.name not in device.added:
        # A plugin's kernel may be for one of its parts, though a built-in op has only built-in parts.
        might_be_parts = device.added & BUILT_IN.keys() if op.name in BUILT_IN else device.added
        kernel = None if might_be_parts else kernel
    if kernel is None and op.decomposition is None:
        kernel = device.kernels[op.name]  # which says what is missing
    if key is None or BUILT_IN.get(op.name) is not op:  # another op's attributes may be mutable, or large
        return Call(specs, inferred, kernel, recurs=False)
    request = (op, specs, attributes, inferred, place)
    kernel = planned_kernel(*request) or kernel or replayed_kernel(*request)
    call = device.calls[key] = Call(specs, inferred, kernel, recurs="data_sized" not in op.traits)
    return call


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


def device_apart(arguments: Sequence[object]) -> str | None:
    """Where the first argument, or its first item, is, if that is a tensor away from the current device."""
    first = arguments[0] if arguments else None
    first = first[0] if isinstance(first, list | tuple) and first else first
    if isinstance(first, tensors.Tensor) and first._storage.value is None:
        return None if first._storage.device == current_device() else first._storage.device
    return None
