"""Tensor: a value on a device, or a symbol in a Program, with its place in the autograd graph."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from oarlock._kernel import names
from oarlock._kernel.autograd import engine
from oarlock._kernel.autograd.events import RetainGradient, retaining_link
from oarlock._kernel.autograd.hooks import HookHandle, HookList
from oarlock._kernel.ops import creation, elementwise, indexing, inplace, linalg, movement, reduction
from oarlock._kernel.plugins.backends import Place, device_name, open_device
from oarlock._kernel.shapes import Size, Spec, element_count
from oarlock._kernel.state import thread
from oarlock._kernel.static.scope import real_storage
from oarlock._kernel.storage import Storage

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from numpy.typing import NDArray

    from oarlock._kernel.autograd.graph import GradientContext
    from oarlock._kernel.dtypes import DType
    from oarlock._kernel.ops.elementwise import Operand


def _reflected(function: Callable[[Operand, Operand], Tensor]) -> Callable[[Tensor, Operand], Tensor]:
    return lambda self, other: function(other, self)


class Tensor:
    """An array that remembers how it was computed. Make one with `to_tensor`."""

    # Defaults stand on the class, so that making a tensor sets one attribute.
    stop_gradient = True
    _storage: Storage
    _origin: tuple[GradientContext, int] | None = None
    _grad: Tensor | None = None
    _hooks: HookList | None = None
    _reduce_hooks: HookList | None = None
    _name: str | None = None
    _annotations: dict[str, Any] | None = None

    __array_priority__ = 100  # `ndarray + Tensor` is ours to compute

    def __init__(self, data: object) -> None:
        self._storage = creation.to_tensor(data)._storage

    @classmethod
    def _wrap(cls, storage: Storage) -> Self:
        tensor = object.__new__(cls)
        tensor._storage = storage
        return tensor

    def _snapshot(self) -> Tensor:
        """The present values, without history, and unaffected by later in-place edits."""
        storage = real_storage(self._storage)
        return Tensor._wrap(Storage(storage.spec, storage.share(), storage.device))

    # What it is

    @property
    def spec(self) -> Spec:
        """Shape and dtype together."""
        return self._storage.spec

    @property
    def shape(self) -> list[Any]:
        """The size of each axis: an int or, where a Program was given `None`, a `Dim`."""
        return list(self._storage.spec.shape)

    @property
    def dtype(self) -> DType:
        return self._storage.spec.dtype

    @property
    def ndim(self) -> int:
        return len(self._storage.spec.shape)

    @property
    def size(self) -> Size:
        """The number of elements."""
        return element_count(self._storage.spec.shape)

    @property
    def place(self) -> Place:
        return Place(self._storage.device)

    @property
    def name(self) -> str:
        if self._storage.value is not None:
            return self._storage.value.name
        if self._name is None:
            self._name = names.generate("tensor")
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        if self._storage.value is not None:
            raise AttributeError(f"{self.name} belongs to a Program, and its name is fixed")
        self._name = name

    @property
    def annotations(self) -> dict[str, Any]:
        """Whatever plugins keep with this tensor, each under its own name."""
        if self._annotations is None:
            self._annotations = {}
        return self._annotations

    # Its values

    def numpy(self) -> NDArray[Any]:
        """A copy on the host. A Program's parameter is read from the current scope."""
        storage = real_storage(self._storage)
        return np.array(open_device(storage.device).backend.to_numpy(storage.array), order="C")

    def item(self) -> Any:
        return self.numpy().item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a Tensor's values can only be copied to NumPy; leave out copy=False")
        return np.asarray(self.numpy(), dtype)

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a tensor without axes has no len(); use .item()")
        return int(self._storage.spec.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if format_spec else str(self)

    def __repr__(self) -> str:
        kind, facts = type(self).__name__, f"shape={self.shape}, dtype={self.dtype}"
        if self._storage.value is not None:
            return f"{kind}(name={self.name}, {facts}, stop_gradient={self.stop_gradient})"
        values = np.array2string(self.numpy(), separator=", ", prefix=" " * 7)
        return f"{kind}({facts}, place={self.place}, stop_gradient={self.stop_gradient},\n       {values})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = self._wrap(self._snapshot()._storage)
        twin._storage.pattern = real_storage(self._storage).pattern
        twin.stop_gradient = self.stop_gradient
        twin._name = self._name and names.generate(f"{self._name}_deepcopy")
        twin._annotations = copy.deepcopy(self._annotations, memo)
        return twin

    # Its gradient

    @property
    def is_leaf(self) -> bool:
        return self._origin is None

    @property
    def grad(self) -> Tensor | None:
        """The accumulated gradient. In a Program it is symbolic, except inside a hook of a running plan."""
        live = thread.live_gradients
        return live[id(self)] if live and id(self) in live else self._grad

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if grad is not None and getattr(grad, "spec", None) != self.spec:
            given = getattr(grad, "spec", type(grad).__name__)
            raise ValueError(f"the gradient of {self.name} must be a Tensor of {self.spec}, not {given}")
        self._set_grad(grad)

    def _set_grad(self, grad: Tensor | None) -> None:
        live = thread.live_gradients
        if live and id(self) in live:
            live[id(self)] = grad
        else:
            self._grad = grad

    def clear_grad(self, set_to_zero: bool = True) -> None:
        """Leave zeros in `.grad`, or `None`."""
        grad = self.grad
        symbolic = grad is not None and grad._storage.value is not None
        self._set_grad(
            creation.zeros_like(grad) if grad is not None and set_to_zero and not symbolic else None
        )

    clear_gradient = clear_grad
    backward = engine.backward

    def detach(self) -> Tensor:
        """The same values, cut off from the graph. An in-place edit of either shows in both."""
        return Tensor._wrap(self._storage)

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> HookHandle:
        """Call `hook(grad)` with this tensor's summed gradient. A result replaces the gradient."""
        if self.stop_gradient:
            raise RuntimeError(
                f"{self.name} has stop_gradient=True, so its hook would never fire; set it to False first"
            )
        return self._gradient_hooks().add(hook)

    def retain_grads(self) -> None:
        """Keep this interior tensor's gradient in `.grad`, as the hooks registered so far leave it."""
        if not self.stop_gradient and not self.is_leaf and not retaining_link(self._gradient_hooks()):
            self._gradient_hooks().add(RetainGradient(self))

    def register_reduce_hook(self, hook: Callable[[], object]) -> HookHandle:
        """Call `hook()` once in each backward, after this leaf's `.grad` has been updated."""
        if self.stop_gradient or not self.is_leaf:
            raise ValueError(
                f"a reduce hook needs a leaf with stop_gradient=False, and {self.name} is "
                + ("frozen" if self.is_leaf else "the result of an op; use register_hook")
            )
        return self._own_reduce_hooks().add(hook)

    def _gradient_hooks(self) -> HookList:
        if self._origin is not None:
            node, index = self._origin
            return node._hooks_of(index)
        if self._hooks is None:
            self._hooks = HookList()
        return self._hooks

    def _own_reduce_hooks(self) -> HookList:
        if self._reduce_hooks is None:
            self._reduce_hooks = HookList()
        return self._reduce_hooks

    # Its ops

    add = __add__ = elementwise.add
    subtract = __sub__ = elementwise.subtract
    multiply = __mul__ = elementwise.multiply
    divide = __truediv__ = elementwise.divide
    pow = __pow__ = elementwise.pow
    __radd__ = _reflected(elementwise.add)
    __rsub__ = _reflected(elementwise.subtract)
    __rmul__ = _reflected(elementwise.multiply)
    __rtruediv__ = _reflected(elementwise.divide)
    __lt__ = elementwise.less_than
    __le__ = elementwise.less_equal
    __gt__ = elementwise.greater_than
    __ge__ = elementwise.greater_equal
    neg = __neg__ = elementwise.neg
    abs = __abs__ = elementwise.abs
    maximum = elementwise.maximum
    minimum = elementwise.minimum
    exp = elementwise.exp
    log = elementwise.log
    sqrt = elementwise.sqrt
    square = elementwise.square
    tanh = elementwise.tanh
    cast = astype = elementwise.cast
    clone = elementwise.clone
    matmul = __matmul__ = linalg.matmul
    reshape = movement.reshape
    flatten = movement.flatten
    squeeze = movement.squeeze
    unsqueeze = movement.unsqueeze
    transpose = movement.transpose
    broadcast_to = movement.broadcast_to
    split = indexing.split
    __getitem__ = indexing.getitem
    sum = reduction.sum
    mean = reduction.mean
    max = reduction.max
    argmax = reduction.argmax
    set_value = inplace.set_value
    add_ = inplace.add_
    subtract_ = inplace.subtract_
    multiply_ = inplace.multiply_
    scale_ = inplace.scale_
    zero_ = inplace.zero_

    @property
    def T(self) -> Tensor:
        """The axes in reverse order."""
        return movement.transpose(self, range(self.ndim)[::-1])

    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return elementwise.equal(self, other) if elementwise.is_operand(other) else NotImplemented

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return elementwise.not_equal(self, other) if elementwise.is_operand(other) else NotImplemented

    __hash__ = object.__hash__


class ScopeTensor(Tensor):
    """A scope's variable, which also has the setter that Paddle gives those."""

    def set(self, array: object, place: Place | str | None = None) -> None:
        if place is not None and device_name(place) != self._storage.device:
            raise ValueError(f"{self.name} is on {self._storage.device}, and cannot be set on {place}")
        self.set_value(array)


class Parameter(Tensor):
    """A tensor that a Layer or a Program owns and an optimizer trains. Make one with `create_parameter`."""

    stop_gradient = False

    @property
    def trainable(self) -> bool:
        return not self.stop_gradient

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        self.stop_gradient = not trainable
