"""Finding the kernel calls of a function of tensors, by running it on tensors without values."""

from __future__ import annotations

import keyword
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from oarlock._kernel.base.shapes import Spec, element_count
from oarlock._kernel.base.state import overriding, thread
from oarlock._kernel.base.storage import Storage
from oarlock._kernel.ir import dispatch
from oarlock._kernel.ir.tensor import Tensor
from oarlock._kernel.plugins.backends import BUILT_IN, Device, open_device
from oarlock._kernel.plugins.manager import table
from oarlock._ops.replay.source import generated

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    from oarlock._kernel.ir.op import Op
    from oarlock_hookspecs import Kernel

    Wrapping = tuple[Callable[[Kernel], Kernel], Mapping[int, Kernel]]

# Replays are cached for thousands of shapes, so each must stay small.
_MOST_CALLS = 256
_LARGEST_CONSTANT = 256


class _Unrepeatable(Exception):
    """The function reads values, edits a tensor or draws numbers, so its Python must run each time."""


class Placeholder(Storage):
    """An input of the function, or an op's result."""

    is_read = False  # a `GradientContext` checks the version of what it hands out

    def __init__(self, spec: Spec, device: str, viewed: Storage | None = None) -> None:
        self.spec, self.device = spec, device
        self.owner: Storage | None = getattr(viewed, "owner", None) or viewed  # of its memory, if another's

    @property
    def array(self) -> NoReturn:
        raise _Unrepeatable

    @property
    def version(self) -> int:  # type: ignore[override]
        self.is_read = True
        return 0


class Body(NamedTuple):
    lines: list[str]
    bound: dict[str, object]  # the kernels, attributes and constants that they name
    results: list[str]


class _KernelCall(NamedTuple):
    kernel: Kernel
    attributes: Mapping[str, Any]
    operands: list[Storage]
    results: list[Placeholder]
    is_single: bool


class Recorder:
    """Takes a block's ops, in the place of `to_static`'s batch."""

    is_active = True

    def __init__(self, place: str) -> None:
        self._place = place
        self._calls: list[_KernelCall] = []

    def record(self, function: Callable[[], Sequence[Tensor | None]]) -> list[Storage | None] | None:
        """The results of `function`, or `None` if it cannot be replayed."""
        try:
            with overriding(thread, batch=self, device=self._place, grad_enabled=False):
                return [None if result is None else self._storage_of(result) for result in function()]
        except _Unrepeatable:
            return None

    def defer(self, op: Op, inputs: Sequence[Tensor], attributes: Mapping[str, Any], _: bool) -> list[Tensor]:
        operands = [self._storage_of(tensor) for tensor in inputs]
        call = dispatch.resolve_call(op, [one.spec for one in operands], attributes, self._place)
        if call.kernel is None or not call.recurs or "random" in op.traits or len(self._calls) == _MOST_CALLS:
            raise _Unrepeatable
        if not all(name.isidentifier() and not keyword.iskeyword(name) for name in attributes):
            raise _Unrepeatable  # the names go into the source, and may come from a model's file
        viewed = operands[0] if "view" in op.traits else None
        results = [Placeholder(spec, self._place, viewed) for spec in call.output_specs]
        self._calls.append(_KernelCall(call.kernel, attributes, operands, results, call.is_single))
        return list(map(Tensor._wrap, results))

    def run(self) -> NoReturn:
        """An edit in place asks for this."""
        raise _Unrepeatable

    def _storage_of(self, tensor: Tensor) -> Storage:
        storage = tensor._storage
        is_constant = type(storage) is Storage and element_count(storage.spec.shape) <= _LARGEST_CONSTANT
        if type(tensor) is not Tensor or storage.device != self._place:
            raise _Unrepeatable
        if not (is_constant or isinstance(storage, Placeholder)):
            raise _Unrepeatable
        return storage

    def body(self, inputs: Sequence[Storage], results: Sequence[Storage]) -> Body:
        """The calls as source, in which the inputs are `v0`, `v1` and so on. It must run wrapped."""
        last_use = {one: index for index, call in enumerate(self._calls) for one in call.operands}
        last_use |= dict.fromkeys(results, -1)
        constants = [one for one in last_use if not isinstance(one, Placeholder)]
        made = [one for call in self._calls for one in call.results]
        names = {one: f"v{number}" for number, one in enumerate([*inputs, *constants, *made])}
        bound: dict[str, object] = {names[one]: one.array for one in constants}
        lines, (_, bare) = [], wrapping(self._place)
        for index, (kernel, attributes, operands, outputs, is_single) in enumerate(self._calls):
            bound[f"k{index}"] = bare.get(id(kernel), kernel)
            bound |= {f"k{index}_{name}": value for name, value in attributes.items()}
            arguments = [*map(names.__getitem__, operands), *(f"{one}=k{index}_{one}" for one in attributes)]
            targets = ", ".join(map(names.__getitem__, outputs))
            lines.append(f"{targets if is_single else f'[{targets}]'} = k{index}({', '.join(arguments)})")
            finished = [one for one in dict.fromkeys(operands) if last_use[one] == index]
            lines += [f"del {names[one]}" for one in finished if one in made]
        return Body(lines, bound, [names[one] for one in results])


def wrapping(place: str) -> Wrapping:
    """What the backend wraps each kernel in, to go once around a replay; and the bare kernels by id."""
    return table(("wrapping", place), lambda: _find_wrapping(open_device(place)))


def _find_wrapping(device: Device) -> Wrapping:
    backend: Any = device.backend
    if not hasattr(backend, "bare_kernels") or not device.added.isdisjoint(BUILT_IN):
        return (lambda function: function), {}
    return backend.wrap, {id(backend.kernels[name]): bare for name, bare in backend.bare_kernels.items()}


def shares_memory(results: Sequence[Storage], inputs: Sequence[Storage]) -> bool:
    """An update may overwrite an input's array, unless its storage has been told that it is shared."""
    return any((getattr(result, "owner", None) or result) in inputs for result in results)


def _replayed_kernel(
    op: Op, specs: Sequence[Spec], attributes: Mapping[str, Any], inferred: Spec | list[Spec], place: str
) -> Kernel | None:
    """A kernel for this call of a composite op, which calls those of its parts."""
    if not specs or not op.traits.isdisjoint(("random", "data_sized")):
        return None
    recorder, inputs = Recorder(place), [Placeholder(spec, place) for spec in specs]
    found = recorder.record(lambda: dispatch.decompose(op, list(map(Tensor._wrap, inputs)), attributes))
    results, is_single = [one for one in found or () if one is not None], isinstance(inferred, Spec)
    if [one.spec for one in results] != ([inferred] if is_single else inferred):
        return None
    if shares_memory(results, inputs):
        return None
    lines, bound, names = recorder.body(inputs, results)
    heading = f"def run({''.join(f'v{number}, ' for number in range(len(inputs)))}**attributes):"
    ending = f"return {names[0]}" if is_single else f"return [{', '.join(names)}]"
    wrap, _ = wrapping(place)
    return wrap(generated("\n    ".join([heading, *lines, ending]), bound))


dispatch.replayed_kernel = _replayed_kernel
