"""Making the tensors that last from step to step: parameters, and state such as an optimizer's moments."""

from __future__ import annotations

from typing import TYPE_CHECKING

import attrs

from oarlock._kernel.base import names
from oarlock._kernel.base.choices import require_choice
from oarlock._kernel.base.dims import Dim, Size
from oarlock._kernel.base.dtypes import DTypeLike, as_dtype
from oarlock._kernel.base.shapes import Spec, as_shape
from oarlock._kernel.base.state import current_device, overriding, process, thread
from oarlock._kernel.base.storage import Storage
from oarlock._kernel.ir.modes import eager_mode, recording_program, startup_program_in_use
from oarlock._kernel.ir.primitives import ASSIGN
from oarlock._kernel.ir.program import Value, user_line
from oarlock._kernel.ir.tensor import Parameter, Tensor
from oarlock._ops.creation import full
from oarlock._ops.random import uniform
from oarlock._ops.real_paddle import refuse_real_paddle, refuse_real_paddle_owner

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    Initializer = Callable[[Spec], Tensor]


@attrs.define
class ParamAttr:
    """How to make a parameter.

    Attributes:
        name: Its name, in place of a generated one.
        initializer: Takes the parameter's `Spec`, and returns its first values.
        learning_rate: Multiplies the optimizer's.
        regularizer: Used in place of the optimizer's `weight_decay`.
        trainable: Whether it gets gradients.
        do_model_average: Must be true.
        need_clip: Whether an optimizer's `grad_clip` applies to it.
    """

    name: str | None = None
    initializer: Initializer | None = None
    learning_rate: float = attrs.field(default=1.0, converter=float)
    regularizer: Callable[[Tensor], Tensor] | None = None
    trainable: bool = True
    do_model_average: bool = True
    need_clip: bool = True

    def __attrs_post_init__(self) -> None:
        refuse_real_paddle(self.initializer, self.regularizer)
        require_choice("do_model_average", self.do_model_average, True)


def xavier_uniform(spec: Spec) -> Tensor:
    """The default for weights: uniform within ±sqrt(6 / (inputs + outputs))."""
    fans = [int(size) for size in (spec.shape * 2)[:2]] or [1, 1]
    receptive_field = 1
    for size in spec.shape[2:]:
        receptive_field *= int(size)
    limit = (6 / max(1, sum(fans) * receptive_field)) ** 0.5
    return uniform(spec.shape, spec.dtype, -limit, limit)


def _zeros(spec: Spec) -> Tensor:
    return full(spec.shape, 0, spec.dtype)


def set_global_initializer(weight_init: Initializer | None, bias_init: Initializer | None = None) -> None:
    """Use these, in place of each layer's default, for new parameters whose `ParamAttr` has none."""
    refuse_real_paddle(weight_init, bias_init)
    process.initializers = (weight_init, bias_init)


def create_parameter(
    shape: Iterable[Size],
    dtype: DTypeLike | None = None,
    name: str | None = None,
    attr: ParamAttr | str | Initializer | None = None,
    is_bias: bool = False,
    default_initializer: Initializer | None = None,
) -> Parameter:
    """A new parameter. In static mode the startup program initialises it, and equal names share it."""
    if thread.trace is not None:
        thread.trace.cannot_repeat("it makes a parameter")
    refuse_real_paddle(dtype, attr, default_initializer)
    refuse_real_paddle_owner()
    if not isinstance(attr, ParamAttr):
        if not (attr is None or isinstance(attr, str) or callable(attr)):
            raise TypeError(f"expected a ParamAttr, a name or an initializer, but got {attr!r}")
        attr = ParamAttr(attr if isinstance(attr, str) else None, attr if callable(attr) else None)
    name = attr.name or name or names.generate("parameter")
    initializer = (
        attr.initializer
        or process.initializers[is_bias]
        or default_initializer
        or (_zeros if is_bias else xavier_uniform)
    )
    spec = _fixed_spec(name, shape, dtype)

    main = recording_program()
    shared = main._variables.get(name) if main else None
    if isinstance(shared, Parameter) and shared.spec == spec:
        return shared
    parameter = Parameter._wrap(_new_storage(name, spec, initializer))
    parameter._name, parameter.trainable = name, attr.trainable
    parameter.optimize_attr["learning_rate"] = attr.learning_rate
    parameter.regularizer, parameter.need_clip = attr.regularizer, attr.need_clip
    _declare(parameter, initializer)
    return parameter


def create_state(
    name: str, shape: Iterable[Size], dtype: DTypeLike, fill_value: float, *, in_startup: bool = True
) -> Tensor:
    """A tensor that lasts from step to step and is not trained, such as a moment or a mask.

    In static mode it is the scope's variable `name`. The startup program resets it unless `in_startup` is
    false, and a plan that finds it missing from the scope fills it then.
    """
    spec = _fixed_spec(name, shape, dtype)

    def initializer(spec: Spec) -> Tensor:
        return full(spec.shape, fill_value, spec.dtype)

    tensor = Tensor._wrap(_new_storage(name, spec, initializer, fill_value))
    tensor._name = name
    _declare(tensor, initializer if in_startup else None)
    return tensor


def _fixed_spec(name: str, shape: Iterable[Size], dtype: DTypeLike | None) -> Spec:
    spec = Spec(as_shape(shape), as_dtype(dtype))
    if any(isinstance(size, Dim) for size in spec.shape):
        raise ValueError(f"{name} would have the shape {list(spec.shape)}; declare fixed sizes for its input")
    return spec


def _first_values(name: str, spec: Spec, initializer: Initializer) -> Tensor:
    values = initializer(spec)
    if getattr(values, "spec", None) != spec:
        given = getattr(values, "spec", type(values).__name__)
        raise ValueError(f"the initializer of {name} must return a Tensor of {spec}, but gave {given}")
    return values.detach()


def _new_storage(name: str, spec: Spec, initializer: Initializer, fill_value: float | None = None) -> Storage:
    if startup_program_in_use() is None:
        with eager_mode(), overriding(thread, converter=None, batch=None):
            return _first_values(name, spec, initializer)._snapshot()._storage
    storage = Storage(spec, None, current_device())
    storage.value = Value(name, spec, "state", user_line(), fill_value)
    return storage


def _declare(tensor: Tensor, initializer: Initializer | None) -> None:
    main, startup = recording_program(), startup_program_in_use()
    if main is None or startup is None:
        return
    main._value_of(tensor)
    if initializer is not None:
        with overriding(
            thread, programs=(startup, startup), role="initialize", grad_enabled=False, converter=None
        ):
            ASSIGN.apply(tensor, _first_values(tensor.name, tensor.spec, initializer))


def create_global_var(
    shape: Iterable[Size],
    value: float,
    dtype: DTypeLike,
    persistable: bool = True,
    *,
    name: str | None = None,
) -> Tensor:
    """A variable of the scope that starts as `value`, and that `assign` changes from run to run."""
    require_choice("persistable", persistable, True)
    return create_state(name or names.generate("global_var"), shape, dtype, value)
