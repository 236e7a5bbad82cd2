"""Layer: a tree of parameters with a `forward`."""

from __future__ import annotations

import re
import textwrap
from typing import TYPE_CHECKING, Any, Self, TypeGuard

from oarlock._kernel.base import names
from oarlock._kernel.base.choices import require_choice
from oarlock._kernel.base.dtypes import DTypeLike, as_dtype, is_float
from oarlock._kernel.base.hook_lists import HookHandle, HookList, call_hook
from oarlock._kernel.ir.tensor import Parameter, Tensor
from oarlock._model.checkpoints.restoring import restore_layer
from oarlock._model.variables import ParamAttr, create_parameter
from oarlock._ops.exchange import move_in_place
from oarlock._ops.real_paddle import explain_real_paddle, refuse_real_paddle

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator, Mapping

    from oarlock._kernel.base.dims import Size
    from oarlock._kernel.plugins.backends import Place
    from oarlock._model.variables import Initializer


class Layer:
    """Subclass this and write `forward`. Attributes that are Parameters or Layers belong to the layer."""

    training = True
    _full_name: str | None = None
    _dtype = as_dtype("float32")
    _buffers: Mapping[str, bool] = {}  # by name: whether it is persistable
    _pre_hooks: HookList | None = None
    _post_hooks: HookList | None = None

    def __init__(self, name_scope: str | None = None, dtype: DTypeLike | None = None) -> None:
        self._full_name = names.generate(name_scope or self.name_scope())
        self._dtype = as_dtype(dtype)

    def forward(self, *inputs: Any, **options: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define forward()")

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        for hook in self._pre_hooks or ():
            if (replaced := call_hook("forward-pre", hook, self, inputs)) is not None:
                inputs = replaced if isinstance(replaced, tuple) else (replaced,)
        try:
            outputs = self.forward(*inputs, **options) if options else self.forward(*inputs)
        except Exception as error:
            explain_real_paddle(error)
            raise
        for hook in self._post_hooks or ():
            if (replaced := call_hook("forward-post", hook, self, inputs, outputs)) is not None:
                outputs = replaced
        return outputs

    def register_forward_pre_hook(self, hook: Callable[[Any, tuple[Any, ...]], Any]) -> HookHandle:
        """Call `hook(layer, inputs)` before `forward`. A result replaces the positional inputs."""
        if self._pre_hooks is None:
            self._pre_hooks = HookList()
        return self._pre_hooks.add(hook, warns=False)

    def register_forward_post_hook(self, hook: Callable[[Any, tuple[Any, ...], Any], Any]) -> HookHandle:
        """Call `hook(layer, inputs, outputs)` after `forward`. A result replaces the outputs."""
        if self._post_hooks is None:
            self._post_hooks = HookList()
        return self._post_hooks.add(hook, warns=False)

    def __setattr__(self, name: str, value: Any) -> None:
        refuse_real_paddle(value, kinds=("Layer", "Tensor"))  # its parameters would never be trained
        if isinstance(vars(self).get(name), Parameter) and not (
            value is None or isinstance(value, Parameter)
        ):
            raise TypeError(
                f"{name!r} is a Parameter, and would stop being trained as a {type(value).__name__}; "
                "change its values with set_value"
            )
        super().__setattr__(name, value)

    @classmethod
    def name_scope(cls) -> str:
        """The class's name as generated names spell it, such as `batch_norm2d`."""
        return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", cls.__name__).lower()

    def full_name(self) -> str:
        """The generated name, such as `linear_0`, that its parameters' names begin with."""
        if self._full_name is None:
            raise RuntimeError(f"{type(self).__name__}.__init__ must call super().__init__() first")
        return self._full_name

    # Building

    def create_parameter(
        self,
        shape: Iterable[Size],
        attr: ParamAttr | str | Initializer | bool | None = None,
        dtype: DTypeLike | None = None,
        is_bias: bool = False,
        default_initializer: Initializer | None = None,
    ) -> Any:
        """A new parameter, named after this layer; `None` if `attr` is `False`. Assign it to an attribute."""
        if attr is False:
            return None
        attr = None if attr is True else attr
        name = names.generate(f"{self.full_name()}.{'b' if is_bias else 'w'}")
        dtype = self._dtype if dtype is None else dtype
        return create_parameter(shape, dtype, name, attr, is_bias, default_initializer)

    def add_parameter(self, name: str, parameter: Parameter | None) -> Any:
        self._attach(name, parameter, Parameter)
        return parameter

    def add_sublayer(self, name: str, sublayer: Layer) -> Layer:
        self._attach(name, sublayer, Layer)
        return sublayer

    def register_buffer(self, name: str, tensor: Tensor | None, persistable: bool = True) -> None:
        """Keep a tensor that is not trained. A persistable one is part of `state_dict()`."""
        self._attach(name, tensor, Tensor)
        self._buffers = {**self._buffers, name: persistable}

    def _attach(self, name: str, member: object, kind: type) -> None:
        if not (isinstance(member, kind) or (member is None and kind is not Layer)):
            refuse_real_paddle(member)
            raise TypeError(f"{name!r} must be a {kind.__name__}, not {type(member).__name__}")
        if hasattr(type(self), name):
            raise ValueError(f"{type(self).__name__} already has an attribute {name!r}; choose another name")
        setattr(self, name, member)

    # Walking

    def named_children(self) -> Iterator[tuple[str, Layer]]:
        return ((name, member) for name, member in list(vars(self).items()) if isinstance(member, Layer))

    def children(self) -> Iterator[Layer]:
        return filter(_is_layer, [*vars(self).values()])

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

    def named_buffers(self, prefix: str = "", include_sublayers: bool = True) -> Iterator[tuple[str, Tensor]]:
        """Every tensor that is no parameter, once, with its dotted path."""
        layers = self._walk(prefix, ()) if include_sublayers else [(prefix, self)]
        return _first_of_each(
            (f"{path}.{name}" if path else name, tensor)
            for path, layer in layers
            for name, tensor in vars(layer).items()
            if isinstance(tensor, Tensor) and not isinstance(tensor, Parameter)
        )

    def buffers(self, include_sublayers: bool = True) -> list[Tensor]:
        return [buffer for _, buffer in self.named_buffers(include_sublayers=include_sublayers)]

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
        return [(name, one) for name, one in tensors if isinstance(one, Parameter) or self._buffers.get(name)]

    def apply(self, fn: Callable[[Layer], object]) -> Self:
        """Call `fn` on every sublayer, and then on this layer."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    # State

    def train(self, mode: bool = True) -> Self:
        for layer in self.sublayers(include_self=True):
            layer.training = bool(mode)
        return self

    def eval(self) -> Self:
        return Layer.train(self, False)

    def to(
        self, device: Place | str | None = None, dtype: DTypeLike | None = None, blocking: bool | None = None
    ) -> Self:
        """Move the parameters and buffers, or convert the floating-point ones."""
        require_choice("blocking", blocking, None, True)
        for tensor in [*self.parameters(), *self.buffers()]:
            if tensor._storage.value is not None:
                raise RuntimeError(f"{tensor.name} belongs to a Program; create it with the dtype it needs")
            move_in_place(tensor, device or tensor.place, dtype if is_float(tensor.dtype) else None)
            for kept in tensor.annotations.values():  # such as a mask
                if isinstance(kept, Tensor):
                    move_in_place(kept, tensor.place)
        for layer in self.sublayers(include_self=True):
            layer._dtype = layer._dtype if dtype is None else as_dtype(dtype)
        return self

    def clear_gradients(self, set_to_zero: bool = True) -> None:
        for parameter in self.parameters():
            parameter.clear_grad(set_to_zero)

    def state_dict(
        self, include_sublayers: bool = True, structured_name_prefix: str = ""
    ) -> dict[str, Tensor]:
        """The parameters and persistable buffers themselves, by dotted path."""
        return {
            structured_name_prefix + path: one for path, one in self._named_tensors("", include_sublayers)
        }

    def set_state_dict(
        self, state_dict: Mapping[str, Any], use_structured_name: bool = True
    ) -> tuple[list[str], list[str]]:
        """Copy values in, and return the missing and the unexpected names. A wrong entry changes nothing.

        Without `use_structured_name`, the keys are the tensors' own names and not their paths.
        """
        own = self.state_dict()
        return restore_layer(
            own if use_structured_name else {one.name: one for one in own.values()}, state_dict
        )

    set_dict = load_dict = set_state_dict

    def extra_repr(self) -> str:
        """What the printed layer shows between its brackets."""
        return ""

    def __repr__(self) -> str:
        children = "".join(f"({name}): {child!r}\n" for name, child in self.named_children())
        inside = f"\n{textwrap.indent(children, '  ')}" if children else ""
        return f"{type(self).__name__}({self.extra_repr()}{inside})"


_is_layer: Callable[[object], TypeGuard[Layer]] = Layer.__instancecheck__  # type: ignore[assignment]


def _first_of_each(pairs: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    first: dict[int, tuple[str, Any]] = {}
    for pair in pairs:
        first.setdefault(id(pair[1]), pair)
    return iter(first.values())
