"""Tensor: a value on a device, or a symbol in a Program, with its place in the autograd graph."""

from __future__ import annotations

import copy
import functools
import operator
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from oarlock._kernel.base import names
from oarlock._kernel.base.dims import shown
from oarlock._kernel.base.hook_lists import HookList
from oarlock._kernel.base.shapes import SizeList, Spec, element_count
from oarlock._kernel.base.state import thread
from oarlock._kernel.base.storage import Storage
from oarlock._kernel.ir.scope import global_scope, real_storage
from oarlock._kernel.ir.views import View, follow, take_again
from oarlock._kernel.plugins.backends import Place, device_name, open_device

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from numpy.typing import NDArray

    from oarlock._kernel.autograd.leaves import Form
    from oarlock._kernel.base.dtypes import DType
    from oarlock._kernel.ir.graph import GradientContext
    from oarlock._ops.methods import TensorMethods
else:
    TensorMethods = object  # `methods.py` puts them on the class, once the ops exist


_SETTINGS = ("optimize_attr", "regularizer", "need_clip")


class Tensor(TensorMethods):
    """An array that remembers how it was computed. Make one with `to_tensor`."""

    # Defaults stand on the class, so that making a tensor sets one attribute.
    stop_gradient = True
    _storage: Storage
    _origin: tuple[GradientContext, int] | None = None
    _grad: Tensor | None = None
    _zeroed: Form | None = None  # stands for the zeros that `clear_grad` left in `.grad`
    _hooks: HookList | None = None
    _reduce_hooks: HookList | None = None
    _view: View | None = None
    _sizes: list[Any] | None = None  # on what `oarlock.shape` returns in a Program
    _name: str | None = None
    _annotations: dict[str, Any] | None = None

    __array_priority__ = 100  # `ndarray + Tensor` is ours to compute

    @classmethod
    def _wrap(cls, storage: Storage) -> Self:
        tensor = object.__new__(cls)
        tensor._storage = storage
        return tensor

    def _snapshot(self) -> Tensor:
        """The present values, without history, and unaffected by later in-place edits."""
        storage = self._storage if self._storage.value is None else real_storage(self._storage)
        if (batch := storage.batch) is not None:
            with batch.lock:
                if storage.batch is not None:
                    return batch.result(storage.spec, storage.slot)
        snapshot = object.__new__(Tensor)
        snapshot._storage = Storage(storage.spec, storage.share(), storage.device)
        return snapshot

    def _expire(self) -> Storage:
        """Mark a view as stale, and return the storage that it had."""
        if self._view is not None:
            self.__class__ = _StaleView
        storage: Storage = vars(self)["_storage"]
        return storage

    # What it is

    @property
    def spec(self) -> Spec:
        """Shape and dtype together."""
        return self._storage.spec

    @property
    def shape(self) -> SizeList:
        """The size of each axis: an int or, where a Program was given `None`, a `Dim`."""
        storage = self._storage
        return SizeList(storage.spec.shape if storage.value is None else map(shown, storage.spec.shape))

    @property
    def dtype(self) -> DType:
        return self._storage.spec.dtype

    @property
    def ndim(self) -> int:
        return len(self._storage.spec.shape)

    @property
    def size(self) -> Any:
        """The number of elements: an int or, as in `shape`, a `Dim`."""
        return shown(element_count(self._storage.spec.shape))

    @property
    def place(self) -> Place:
        """Where the values are. For a Program's variable, that is where the current scope has them."""
        storage = self._storage
        if storage.value is not None and storage.value.kind == "state":
            storage = global_scope()._find(storage.value.name) or storage
        return Place(storage.device)

    @property
    def name(self) -> str:
        if self._storage.value is not None:
            if thread.trace is not None:
                thread.trace.inspected("a traced tensor's name")
            return self._storage.value.name
        if self._name is None:
            self._name = names.generate("tensor")
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        if self._storage.value is not None:
            raise AttributeError(f"{self.name} belongs to a Program, and its name is fixed")
        self._name = name

    def _rename(self, name: str) -> None:
        value, program = self._storage.value, self._storage.program
        if value is None or program is None:
            self.name = name
        else:
            program._rename(value, name)

    @property
    def annotations(self) -> dict[str, Any]:
        """Whatever plugins keep with this tensor, each under its own name."""
        if self._annotations is None:
            self._annotations = {}
        return self._annotations

    # Its values

    def numpy(self) -> NDArray[Any]:
        """A copy on the host. A Program's parameter is read from the current scope."""
        return np.array(self._on_host(), order="C")

    def _on_host(self) -> NDArray[Any]:
        if thread.trace is not None:
            thread.trace.read(self)
        storage = real_storage(self._storage)
        return np.asarray(open_device(storage.device).backend.to_numpy(storage.peek()))

    def item(self, *position: int) -> Any:
        return self._on_host().item(*position)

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

    def __index__(self) -> int:
        if self.dtype.kind not in "iu" or self._storage.spec.shape not in ((), (1,)):
            raise TypeError(f"expected one whole number, but got a tensor of {self.spec}")
        known = self._storage.known
        return int(self) if known is None else operator.index(known)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a tensor without axes has no len(); use .item()")
        return int(self._storage.spec.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __format__(self, format_spec: str) -> str:
        is_number = not self.ndim and self._storage.value is None
        return format(self.item(), format_spec) if format_spec or is_number else str(self)

    def __repr__(self) -> str:
        facts, kind = f"shape={self.shape}, dtype={self.dtype}", type(self).__name__
        if self._storage.value is not None:
            return f"{kind}(name={self.name}, {facts}, stop_gradient={self.stop_gradient})"
        array = self.numpy()
        array = array.astype("float32") if self.dtype.name == "bfloat16" else array
        values = np.array2string(array, separator=", ", prefix=" " * 7)
        return f"{kind}({facts}, place={self.place}, stop_gradient={self.stop_gradient},\n       {values})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        if thread.trace is not None:
            thread.trace.read(self)
        twin = self._wrap(self._storage.fork() or self._snapshot()._storage)
        twin._storage.pattern = real_storage(self._storage).pattern
        twin.stop_gradient = self.stop_gradient
        twin._name = self._name and names.generate(f"{self._name}_deepcopy")
        twin._annotations = copy.deepcopy(self._annotations, memo)
        vars(twin).update({name: vars(self)[name] for name in _SETTINGS if name in vars(self)})
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """For `pickle`, as between processes: the values and settings, without history or hooks."""
        values = self.numpy()
        settings = {
            name: vars(self)[name] for name in ("stop_gradient", "_name", *_SETTINGS) if name in vars(self)
        }
        return Parameter if isinstance(self, Parameter) else Tensor, (values,), settings

    # Its gradient

    @property
    def is_leaf(self) -> bool:
        return self._origin is None

    def detach(self) -> Tensor:
        """The same values, cut off from the graph. An in-place edit of either shows in both."""
        detached = Tensor._wrap(self._storage)
        if self._view is not None:
            detached._view = copy.copy(self._view)
            detached._view._base, detached._view.stop_gradient = self._view.base.detach(), True
            follow(detached)
        return detached

    def is_selected_rows(self) -> bool:
        """Whether this is a row-sparse gradient."""
        return False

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


def _once_current(name: str) -> Any:
    def current(view: Tensor) -> Tensor:
        take_again(view)
        return view

    return property(
        lambda view: getattr(current(view), name), lambda view, value: setattr(current(view), name, value)
    )


class _StaleView(Tensor):
    """A view from an edit of its base until its next use, which makes it a plain Tensor again."""

    _storage, _origin, stop_gradient = map(_once_current, ("_storage", "_origin", "stop_gradient"))


class ScopeTensor(Tensor):
    """A scope's variable, which also has the setter that Paddle gives those."""

    def set(self, array: object, place: Place | str | None = None) -> None:
        if place is not None and device_name(place) not in (self.place.device, "cpu"):
            raise ValueError(f"{self.name} is on {self._storage.device}, and cannot be set on {place}")
        self.set_value(array)


class Parameter(Tensor):
    """A tensor that a Layer or a Program owns and an optimizer trains. Make one with `create_parameter`."""

    stop_gradient = False
    persistable = True
    need_clip = True
    regularizer: Callable[[Tensor], Tensor] | None = None

    @functools.cached_property
    def optimize_attr(self) -> dict[str, float]:
        """Its "learning_rate" multiplies the optimizer's."""
        return {"learning_rate": 1.0}

    @property
    def trainable(self) -> bool:
        return not self.stop_gradient

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        self.stop_gradient = not trainable
