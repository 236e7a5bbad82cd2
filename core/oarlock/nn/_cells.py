"""The cells of recurrent layers: one step each."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import oarlock
from oarlock.extension.ops import require_choice
from oarlock.extension.recurrent import checked_shape, recurrence
from oarlock.extension.training import Layer
from oarlock.nn.initializer import Constant, Uniform

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from oarlock import Tensor
    from oarlock.extension.ops import Size
    from oarlock.nn.initializer import AttrLike


def mapped(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """`function` of the tensors at each place in nests of tuples, lists and dicts that are built alike."""
    if isinstance(first, dict):
        return {key: mapped(function, item, *(other[key] for other in others)) for key, item in first.items()}
    if not isinstance(first, list | tuple):
        return function(first, *others)
    items = [mapped(function, *group) for group in zip(first, *others, strict=True)]
    return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)


def first_tensor(nest: Any) -> Tensor:
    found: list[Tensor] = []
    mapped(found.append, nest)
    if not found or not isinstance(found[0], oarlock.Tensor):
        raise TypeError(f"a recurrent layer takes Tensors, not {type(nest).__name__}; use oarlock.to_tensor")
    return found[0]


def require_state(state: object, shape: Sequence[Size]) -> Tensor:
    if not isinstance(state, oarlock.Tensor):
        raise TypeError(f"a state must be a Tensor, not {type(state).__name__}")
    return checked_shape(state, tuple(shape), "a state")


class RNNCellBase(Layer):
    """A subclass has a `state_shape`, and a `forward(inputs, states)` that returns `(outputs, states)`."""

    @property
    def state_shape(self) -> Any:
        """The shape of a state without the batch, or a nest of them."""
        raise NotImplementedError(f"{type(self).__name__} must define state_shape, or be given its states")

    @property
    def state_dtype(self) -> Any:
        """One dtype for all states, or a nest like `state_shape`."""
        return self._dtype

    def get_initial_states(
        self,
        batch_ref: Any,
        shape: Any = None,
        dtype: Any = None,
        init_value: float = 0.0,
        batch_dim_idx: int = 0,
    ) -> Any:
        """States full of `init_value`, for a batch as large as that axis of `batch_ref`."""
        batch = first_tensor(batch_ref).spec.shape[batch_dim_idx]

        def states(shapes: Any, dtypes: Any) -> Any:
            is_nest = isinstance(dtypes, dict | list | tuple)
            if isinstance(shapes, dict):
                return {key: states(one, dtypes[key] if is_nest else dtypes) for key, one in shapes.items()}
            if all(isinstance(size, int) for size in shapes):
                sizes = shapes[1:] if list(shapes[:1]) == [-1] else shapes
                return oarlock.full([batch, *sizes], init_value, dtypes)
            return type(shapes)(map(states, shapes, dtypes if is_nest else [dtypes] * len(shapes)))

        return states(
            self.state_shape if shape is None else shape, self.state_dtype if dtype is None else dtype
        )


class BuiltInCell(RNNCellBase):
    """A cell that can run a whole sequence as one op."""

    def __init__(
        self, gates: str, input_size: int, hidden_size: int, output_size: int, attrs: Sequence[Any]
    ) -> None:
        super().__init__()
        if hidden_size <= 0:
            raise ValueError(f"hidden_size must be above 0, not {hidden_size}")
        self.input_size, self.hidden_size, self._gates = input_size, hidden_size, gates
        width = len(gates) * hidden_size
        self.weight_ih = self._parameter([width, input_size], attrs[0])
        self.weight_hh = self._parameter([width, output_size], attrs[1])
        self.bias_ih = self._parameter([width], attrs[2])
        self.bias_hh = self._parameter([width], attrs[3])

    def _parameter(self, shape: list[int], attr: AttrLike | bool) -> Any:
        """As in Paddle, `False` gives a frozen weight of ones or bias of zeros."""
        is_bias, bound = len(shape) == 1, 1 / math.sqrt(self.hidden_size)
        if attr is not False:
            return self.create_parameter(shape, attr, None, is_bias, Uniform(-bound, bound))
        parameter = self.create_parameter(shape, None, None, is_bias, Constant(float(not is_bias)))
        parameter.trainable = False
        return parameter

    @property
    def state_shape(self) -> Any:
        return (self.hidden_size,)

    def runs_whole(self) -> bool:
        """Whether nothing would miss the calls of `forward`, as a subclass's own or a hook would."""
        forward = getattr(self.forward, "__func__", None)
        return forward is BuiltInCell.forward and not (self._pre_hooks or self._post_hooks)

    def _options(self) -> dict[str, Any]:
        """The bias, and what else the op takes for this kind of cell."""
        raise NotImplementedError

    def scan(
        self, inputs: Tensor, states: Any = None, active: Tensor | None = None, reverse: bool = False
    ) -> tuple[Tensor, Any]:
        """All steps of `[length, batch, input_size]`. Where a row is not `active`, its outputs are zeros."""
        size, is_pair = inputs.spec.shape[2], len(self._gates) == 4
        if isinstance(size, int) and size != self.input_size:
            raise ValueError(
                f"this layer's input_size is {self.input_size}, but its input has {size} features"
            )
        shapes = self.state_shape if is_pair else [self.state_shape]
        initial: list[Tensor | None] = [None] * len(shapes)
        if states is not None:
            if is_pair and not (isinstance(states, list | tuple) and len(states) == 2):
                raise TypeError("an LSTM's states are a pair (h, c)")
            pairs = zip(states if is_pair else [states], shapes, strict=True)
            initial = [require_state(one, (inputs.spec.shape[1], *shape)) for one, shape in pairs]
        projected, options = oarlock.matmul(inputs, self.weight_ih, transpose_y=True), self._options()
        outputs, *last = recurrence(
            projected,
            self.weight_hh,
            options.pop("bias"),
            *initial,
            gates=self._gates,
            reverse=reverse,
            active=active,
            **options,
        )
        return outputs, tuple(last) if is_pair else last[0]

    def forward(self, inputs: Tensor, states: Any = None) -> tuple[Tensor, Any]:
        """One step of `[batch, input_size]`: the output, and the new states."""
        if first_tensor(inputs).ndim != 2:
            raise ValueError(f"a cell takes [batch, input_size], not {inputs.shape}; nn.RNN runs a sequence")
        _, states = self.scan(inputs.unsqueeze(0), states)
        return states[0] if isinstance(states, tuple) else states, states

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}"


class SimpleRNNCell(BuiltInCell):
    """`h' = activation(x @ weight_ihᵀ + bias_ih + h @ weight_hhᵀ + bias_hh)`, with "tanh" or "relu"."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        activation: str = "tanh",
        weight_ih_attr: AttrLike | bool = None,
        weight_hh_attr: AttrLike | bool = None,
        bias_ih_attr: AttrLike | bool = None,
        bias_hh_attr: AttrLike | bool = None,
        name: str | None = None,
    ) -> None:
        require_choice("activation", activation, "tanh", "relu")
        attrs = (weight_ih_attr, weight_hh_attr, bias_ih_attr, bias_hh_attr)
        super().__init__("h", input_size, hidden_size, hidden_size, attrs)
        self.activation = activation

    def _options(self) -> dict[str, Any]:
        return {"bias": self.bias_ih + self.bias_hh, "activations": [(self.activation, 0.0, 0.0)]}

    def extra_repr(self) -> str:
        return super().extra_repr() + f", activation={self.activation}" * (self.activation != "tanh")


class GRUCell(BuiltInCell):
    """The weights hold the reset gate, the update gate and the candidate. The reset scales the product."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        weight_ih_attr: AttrLike | bool = None,
        weight_hh_attr: AttrLike | bool = None,
        bias_ih_attr: AttrLike | bool = None,
        bias_hh_attr: AttrLike | bool = None,
        name: str | None = None,
    ) -> None:
        attrs = (weight_ih_attr, weight_hh_attr, bias_ih_attr, bias_hh_attr)
        super().__init__("rzc", input_size, hidden_size, hidden_size, attrs)

    def _options(self) -> dict[str, Any]:
        of_gates, of_candidate = self.bias_hh.split([2 * self.hidden_size, self.hidden_size])
        bias = self.bias_ih + oarlock.concat([of_gates, oarlock.zeros_like(of_candidate)])
        return {"bias": bias, "candidate_bias": of_candidate}


class LSTMCell(BuiltInCell):
    """The weights hold the input gate, the forget gate, the candidate and the output gate.

    Its states are `(h, c)`. With a `proj_size`, `h` is multiplied by `weight_ho`, and has that many features.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        weight_ih_attr: AttrLike | bool = None,
        weight_hh_attr: AttrLike | bool = None,
        bias_ih_attr: AttrLike | bool = None,
        bias_hh_attr: AttrLike | bool = None,
        proj_size: int = 0,
        name: str | None = None,
    ) -> None:
        if proj_size and not 0 < proj_size < hidden_size:
            raise ValueError(f"proj_size must be from 0 to hidden_size - 1, not {proj_size}")
        attrs = (weight_ih_attr, weight_hh_attr, bias_ih_attr, bias_hh_attr)
        super().__init__("ifco", input_size, hidden_size, proj_size or hidden_size, attrs)
        self.proj_size = proj_size
        if proj_size:
            self.weight_ho = self._parameter([hidden_size, proj_size], weight_hh_attr)

    @property
    def state_shape(self) -> Any:
        return (self.proj_size or self.hidden_size,), (self.hidden_size,)

    def _options(self) -> dict[str, Any]:
        return {"bias": self.bias_ih + self.bias_hh, "projection": self.weight_ho if self.proj_size else None}
