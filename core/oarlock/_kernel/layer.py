"""Layer: a tree of parameters with a `forward`."""

from __future__ import annotations

import re
import textwrap
import warnings
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from oarlock._kernel import names
from oarlock._kernel.dtypes import DTypeLike, as_dtype
from oarlock._kernel.tensor import Parameter, Tensor
from oarlock._kernel.variables import ParamAttr, create_parameter

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator, Mapping

    from oarlock._kernel.shapes import Size
    from oarlock._kernel.variables import Initializer


class Layer:
    """Subclass this and write `forward`. Attributes that are Parameters or Layers belong to the layer."""

    training = True
    _full_name: str | None = None
    _dtype = as_dtype("float32")
    _buffer_names: frozenset[str] = frozenset()

    def __init__(self, name_scope: str | None = None, dtype: DTypeLike = "float32") -> None:
        self._full_name = names.generate(name_scope or _snake_case(type(self).__name__))
        self._dtype = as_dtype(dtype)

    def forward(self, *inputs: Any, **options: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define forward()")

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self.forward(*inputs, **options)

    def full_name(self) -> str:
        """The generated name, such as `linear_0`, that its parameters' names begin with."""
        if self._full_name is None:
            raise RuntimeError(f"{type(self).__name__}.__init__ must call super().__init__() first")
        return self._full_name

    # Building

    def create_parameter(
        self,
        shape: Iterable[Size],
        attr: ParamAttr | str | Initializer | None = None,
        dtype: DTypeLike | None = None,
        is_bias: bool = False,
        default_initializer: Initializer | None = None,
    ) -> Parameter:
        """A new parameter, named after this layer. Assign it to an attribute to make it the layer's."""
        name = names.generate(f"{self.full_name()}.{'b' if is_bias else 'w'}")
        dtype = self._dtype if dtype is None else dtype
        return create_parameter(shape, dtype, name, attr, is_bias, default_initializer)

    def add_parameter(self, name: str, parameter: Parameter) -> Parameter:
        self._attach(name, parameter, Parameter)
        return parameter

    def add_sublayer(self, name: str, sublayer: Layer) -> Layer:
        self._attach(name, sublayer, Layer)
        return sublayer

    def register_buffer(self, name: str, tensor: Tensor, persistable: bool = True) -> None:
        """Keep a tensor that is not trained. A persistable one is part of `state_dict()`."""
        self._attach(name, tensor, Tensor)
        self._buffer_names = self._buffer_names | {name} if persistable else self._buffer_names - {name}

    def _attach(self, name: str, member: object, kind: type) -> None:
        if not isinstance(member, kind):
            raise TypeError(f"{name!r} must be a {kind.__name__}, not {type(member).__name__}")
        if hasattr(type(self), name):
            raise ValueError(f"{type(self).__name__} already has an attribute {name!r}; choose another name")
        setattr(self, name, member)

    # Walking

    def named_children(self) -> Iterator[tuple[str, Layer]]:
        return ((name, member) for name, member in list(vars(self).items()) if isinstance(member, Layer))

    def children(self) -> Iterator[Layer]:
        return (child for _, child in self.named_children())

    def named_sublayers(self, prefix: str = "", include_self: bool = False) -> Iterator[tuple[str, Layer]]:
        """Every layer below this one, once, with its dotted path."""
        layers = _first_of_each(self._walk(prefix, ()))
        return (pair for pair in layers if include_self or pair[1] is not self)

    def sublayers(self, include_self: bool = False) -> list[Layer]:
        return [layer for _, layer in self.named_sublayers(include_self=include_self)]

    def named_parameters(
        self, prefix: str = "", include_sublayers: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Every parameter, once, with its dotted path."""
        tensors = _first_of_each(self._named_tensors(prefix, include_sublayers))
        return ((name, tensor) for name, tensor in tensors if isinstance(tensor, Parameter))

    def parameters(self, include_sublayers: bool = True) -> list[Parameter]:
        return [parameter for _, parameter in self.named_parameters(include_sublayers=include_sublayers)]

    def _walk(self, path: str, ancestors: tuple[Layer, ...]) -> Iterator[tuple[str, Layer]]:
        yield path, self
        for name, child in self.named_children():
            if child is not self and not any(child is ancestor for ancestor in ancestors):
                yield from child._walk(f"{path}.{name}" if path else name, (*ancestors, self))

    def _named_tensors(self, prefix: str, include_sublayers: bool) -> Iterator[tuple[str, Tensor]]:
        for path, layer in self._walk(prefix, ()) if include_sublayers else [(prefix, self)]:
            for name, tensor in layer._own_tensors():
                yield f"{path}.{name}" if path else name, tensor

    def _own_tensors(self) -> list[tuple[str, Tensor]]:
        tensors = [(name, member) for name, member in vars(self).items() if isinstance(member, Tensor)]
        return [
            (name, one) for name, one in tensors if isinstance(one, Parameter) or name in self._buffer_names
        ]

    def apply(self, fn: Callable[[Layer], object]) -> Self:
        """Call `fn` on every sublayer, and then on this layer."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    # State

    def train(self) -> Self:
        for layer in self.sublayers(include_self=True):
            layer.training = True
        return self

    def eval(self) -> Self:
        for layer in self.sublayers(include_self=True):
            layer.training = False
        return self

    def clear_gradients(self, set_to_zero: bool = True) -> None:
        for parameter in self.parameters():
            parameter.clear_grad(set_to_zero)

    def state_dict(self) -> dict[str, Tensor]:
        """The parameters and persistable buffers themselves, by dotted path."""
        return dict(self._named_tensors("", include_sublayers=True))

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> tuple[list[str], list[str]]:
        """Copy values in, and return the missing and the unexpected names. A wrong entry changes nothing."""
        own = self.state_dict()
        missing = [name for name in own if name not in state_dict]
        unexpected = [name for name in state_dict if name not in own]
        arrays = {name: np.asarray(values) for name, values in state_dict.items() if name in own}
        for name, array in arrays.items():
            if (array.shape, array.dtype) != own[name].spec:
                raise ValueError(
                    f"{name!r} is {array.dtype}{list(array.shape)} in the state dict, but "
                    f"{own[name].spec} in the layer; nothing was loaded. Convert the entry, or leave it out"
                )
        if missing or unexpected:
            message = f"the state dict lacks {missing}, and the layer has no {unexpected}"
            if own and not arrays:
                raise ValueError(f"nothing was loaded: {message}")
            warnings.warn(message, stacklevel=2)
        for name, array in arrays.items():
            own[name].set_value(array)
        return missing, unexpected

    def extra_repr(self) -> str:
        """What the printed layer shows between its brackets."""
        return ""

    def __repr__(self) -> str:
        children = "".join(f"({name}): {child!r}\n" for name, child in self.named_children())
        inside = f"\n{textwrap.indent(children, '  ')}" if children else ""
        return f"{type(self).__name__}({self.extra_repr()}{inside})"


def _first_of_each(pairs: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    first: dict[int, tuple[str, Any]] = {}
    for pair in pairs:
        first.setdefault(id(pair[1]), pair)
    return iter(first.values())


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()
