"""Layers that run a cell along a sequence."""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING, Any

import oarlock
from oarlock.extension.ops import require_choice
from oarlock.extension.recurrent import active_positions
from oarlock.extension.training import Layer
from oarlock.nn import functional
from oarlock.nn._cells import (
    BuiltInCell,
    GRUCell,
    LSTMCell,
    SimpleRNNCell,
    first_tensor,
    mapped,
    require_state,
)
from oarlock.nn._containers import LayerList
from oarlock.nn.functional._basic import check_dropout

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from oarlock import Tensor
    from oarlock.nn.initializer import AttrLike


def _swapped(nest: Any) -> Any:
    return mapped(lambda x: x.transpose([1, 0, *range(2, x.ndim)]), nest)


def _time_first(inputs: Any, time_major: bool, cell: Layer) -> Any:
    first = first_tensor(inputs)
    if first.ndim != 3 if isinstance(cell, BuiltInCell) else first.ndim < 2:
        axes = "length, batch" if time_major else "batch, length"
        raise ValueError(f"this layer takes [{axes}, input_size], not {first.shape}")
    return inputs if time_major else _swapped(inputs)


def _active(lengths: Tensor | None, inputs: Any) -> Tensor | None:
    if lengths is None:
        return None
    if not isinstance(lengths, oarlock.Tensor):
        raise TypeError(
            f"sequence_length must be a Tensor, not {type(lengths).__name__}; use oarlock.to_tensor"
        )
    return active_positions(lengths, first_tensor(inputs), "sequence_length")


def _run(cell: Any, inputs: Any, states: Any, active: Tensor | None, reverse: bool, **options: Any) -> Any:
    """Time first. As in Paddle, a position in the padding has the output of a step from the held states."""
    if options or not (isinstance(cell, BuiltInCell) and cell.runs_whole()):
        return _step_by_step(cell, inputs, states, active, reverse, **options)
    outputs, last = cell.scan(inputs, states, active, reverse)
    if active is None:
        return outputs, last
    length, held = inputs.spec.shape[0], states if reverse else last
    if held is not None:
        held = mapped(lambda one: one.broadcast_to([length, *one.spec.shape]).flatten(0, 1), held)
    idle, _ = cell.scan(inputs.flatten(0, 1).unsqueeze(0), held)
    return oarlock.where(active, outputs, idle.reshape(outputs.spec.shape)), last


def _step_by_step(
    cell: Any, inputs: Any, states: Any, active: Tensor | None, reverse: bool, **options: Any
) -> Any:
    if not isinstance(length := first_tensor(inputs).spec.shape[0], int):
        raise ValueError(
            f"{type(cell).__name__} runs Python at every step, which a Program can record only for a fixed "
            "length. Give the sequence one, use eager mode, or use a built-in cell without hooks"
        )
    if not length:
        raise ValueError(
            f"{type(cell).__name__} cannot run on a sequence without positions; give at least one"
        )
    states = cell.get_initial_states(inputs, batch_dim_idx=1) if states is None else states
    outputs, order = [], slice(None, None, -1 if reverse else 1)
    for position in range(length)[order]:
        output, new = cell(mapped(operator.itemgetter(position), inputs), states, **options)
        states = new if active is None else mapped(functools.partial(_chosen, active[position]), new, states)
        outputs.append(output)
    return mapped(lambda *steps: oarlock.stack(steps), *outputs[order]), states


def _chosen(active: Tensor, new: Tensor, old: Tensor) -> Tensor:
    return oarlock.where(active.reshape([active.spec.shape[0], *[1] * (new.ndim - 1)]), new, old)


class RNN(Layer):
    """Runs any cell along a sequence. A built-in cell's loop is one op, and takes a free length."""

    def __init__(self, cell: Layer, is_reverse: bool = False, time_major: bool = False) -> None:
        super().__init__()
        self.add_sublayer("cell", cell)
        self.is_reverse, self.time_major = is_reverse, time_major

    cell: Any

    def forward(
        self, inputs: Any, initial_states: Any = None, sequence_length: Tensor | None = None, **kwargs: Any
    ) -> tuple[Any, Any]:
        """The outputs at every position, and the states after each row's last. The cell gets `kwargs`."""
        inputs = _time_first(inputs, self.time_major, self.cell)
        active = _active(sequence_length, inputs)
        outputs, states = _run(self.cell, inputs, initial_states, active, bool(self.is_reverse), **kwargs)
        return outputs if self.time_major else _swapped(outputs), states


class BiRNN(Layer):
    """Runs one cell forward and another backward, and joins their outputs. The states are a pair."""

    cell_fw: Any
    cell_bw: Any

    def __init__(self, cell_fw: Layer, cell_bw: Layer, time_major: bool = False) -> None:
        super().__init__()
        self.add_sublayer("cell_fw", cell_fw)
        self.add_sublayer("cell_bw", cell_bw)
        sizes = [getattr(cell, "input_size", None) for cell in (cell_fw, cell_bw)]
        if sizes[0] != sizes[1]:
            raise ValueError(f"both cells must have the same input_size, not {sizes[0]} and {sizes[1]}")
        self.time_major = time_major

    def forward(
        self, inputs: Any, initial_states: Any = None, sequence_length: Tensor | None = None, **kwargs: Any
    ) -> tuple[Any, Any]:
        states = (None, None) if initial_states is None else initial_states
        if not isinstance(states, list | tuple) or len(states) != 2:
            raise ValueError("initial_states must be a pair: those of the forward and of the backward cell")
        inputs = _time_first(inputs, self.time_major, self.cell_fw)
        active = _active(sequence_length, inputs)
        forward, first = _run(self.cell_fw, inputs, states[0], active, False, **kwargs)
        backward, second = _run(self.cell_bw, inputs, states[1], active, True, **kwargs)
        outputs = mapped(lambda *both: oarlock.concat(both, -1), forward, backward)
        return outputs if self.time_major else _swapped(outputs), (first, second)


class _Stack(LayerList):
    """Layers of built-in cells. A parameter has two names, like `weight_ih_l0` and `0.cell.weight_ih`."""

    def __init__(
        self,
        cell: Callable[..., BuiltInCell],
        input_size: int,
        hidden_size: int,
        num_layers: int,
        direction: str,
        time_major: bool,
        dropout: float,
        attrs: Sequence[AttrLike | bool],
        proj_size: int = 0,
    ) -> None:
        super().__init__()
        require_choice("direction", direction, "forward", "bidirect", "bidirectional")
        check_dropout(dropout, "upscale_in_train")
        if num_layers < 1:
            raise ValueError(f"num_layers must be at least 1, not {num_layers}")
        self.input_size, self.hidden_size, self.proj_size = input_size, hidden_size, proj_size
        self.num_layers, self.time_major, self.dropout = num_layers, time_major, dropout
        self.num_directions = count = 1 if direction == "forward" else 2
        kinds = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        options = {f"{kind}_attr": attr for kind, attr in zip(kinds, attrs, strict=True)}
        for size in [input_size, *[count * (proj_size or hidden_size)] * (num_layers - 1)]:
            cells = [cell(size, hidden_size, **options) for _ in range(count)]
            self.append(
                BiRNN(cells[0], cells[1], time_major) if cells[1:] else RNN(cells[0], False, time_major)
            )
        # Paddle deals these names out in order, even where a projection or a missing bias shifts them. Its
        # checkpoints have them so.
        names = [
            f"{kind}_l{layer}{suffix}"
            for layer in range(num_layers)
            for suffix in ("", "_reverse")[:count]
            for kind in kinds
            if kind.startswith("weight") or options[f"{kind}_attr"] is not False
        ]
        for name, parameter in zip(names, self.parameters(), strict=False):
            setattr(self, name, parameter)

    def flatten_parameters(self) -> None:
        """Does nothing, since no kernel needs the weights in one block of memory."""

    def _initial_states(self, given: Any, cells: Sequence[BuiltInCell], batch: Any) -> list[Any]:
        """For each cell."""
        if given is None:
            return [None] * len(cells)
        is_pair = isinstance(cells[0], LSTMCell)
        shapes = cells[0].state_shape if is_pair else [cells[0].state_shape]
        listed = given if isinstance(given, list | tuple) else [given]
        if len(listed) != len(shapes):
            raise ValueError(f"initial_states must be {'a pair (h, c)' if is_pair else 'one Tensor'} here")
        parts = [
            require_state(one, (len(cells), batch, *shape)).unbind()
            for one, shape in zip(listed, shapes, strict=True)
        ]
        return list(zip(*parts, strict=True)) if is_pair else parts[0]

    def forward(
        self, inputs: Tensor, initial_states: Any = None, sequence_length: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        """The last layer's outputs, and the last states as `[layers × directions, batch, features]`.

        Args:
            inputs: `[batch, length, input_size]`, or with `time_major`, `[length, batch, input_size]`.
            initial_states: Like the last ones; zeros by default.
            sequence_length: Each row's. Past it, the row keeps its states and its outputs are zeros.
        """
        cells: list[Any] = [cell for layer in self for cell in layer.children()]
        x = _time_first(inputs, self.time_major, cells[0])
        active, count = _active(sequence_length, x), self.num_directions
        states = self._initial_states(initial_states, cells, x.spec.shape[1])
        for first in range(0, len(cells), count):
            x = functional.dropout(x, self.dropout, training=self.training) if first else x
            outputs = []
            for index in range(first, first + count):
                # With a projection, Paddle runs the cells as nn.RNN does, and leaves no zeros in the padding.
                run = functools.partial(_run, cells[index]) if self.proj_size else cells[index].scan
                output, states[index] = run(x, states[index], active, index > first)
                outputs.append(output)
            x = oarlock.concat(outputs, 2) if count > 1 else outputs[0]
        return x if self.time_major else _swapped(x), mapped(lambda *each: oarlock.stack(each), *states)

    def extra_repr(self) -> str:
        usual = {"num_layers": 1, "time_major": False, "dropout": 0}
        changed = (
            f"{name}={getattr(self, name)}" for name, one in usual.items() if getattr(self, name) != one
        )
        return ", ".join([str(self.input_size), str(self.hidden_size), *changed])


class SimpleRNN(_Stack):
    """Layers of `SimpleRNNCell`, with `dropout` between them. `direction` is "forward" or "bidirect"."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        direction: str = "forward",
        time_major: bool = False,
        dropout: float = 0.0,
        activation: str = "tanh",
        weight_ih_attr: AttrLike | bool = None,
        weight_hh_attr: AttrLike | bool = None,
        bias_ih_attr: AttrLike | bool = None,
        bias_hh_attr: AttrLike | bool = None,
        name: str | None = None,
    ) -> None:
        cell = functools.partial(SimpleRNNCell, activation=activation)
        attrs = (weight_ih_attr, weight_hh_attr, bias_ih_attr, bias_hh_attr)
        super().__init__(cell, input_size, hidden_size, num_layers, direction, time_major, dropout, attrs)
        self.activation = activation


class GRU(_Stack):
    """Layers of `GRUCell`, with `dropout` between them. `direction` is "forward" or "bidirect"."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        direction: str = "forward",
        time_major: bool = False,
        dropout: float = 0.0,
        weight_ih_attr: AttrLike | bool = None,
        weight_hh_attr: AttrLike | bool = None,
        bias_ih_attr: AttrLike | bool = None,
        bias_hh_attr: AttrLike | bool = None,
        name: str | None = None,
    ) -> None:
        attrs = (weight_ih_attr, weight_hh_attr, bias_ih_attr, bias_hh_attr)
        super().__init__(GRUCell, input_size, hidden_size, num_layers, direction, time_major, dropout, attrs)


class LSTM(_Stack):
    """Layers of `LSTMCell`, with `dropout` between them. Its states are a pair `(h, c)`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        direction: str = "forward",
        time_major: bool = False,
        dropout: float = 0.0,
        weight_ih_attr: AttrLike | bool = None,
        weight_hh_attr: AttrLike | bool = None,
        bias_ih_attr: AttrLike | bool = None,
        bias_hh_attr: AttrLike | bool = None,
        proj_size: int = 0,
        name: str | None = None,
    ) -> None:
        cell = functools.partial(LSTMCell, proj_size=proj_size)
        attrs = (weight_ih_attr, weight_hh_attr, bias_ih_attr, bias_hh_attr)
        sizes = (input_size, hidden_size, num_layers)
        super().__init__(cell, *sizes, direction, time_major, dropout, attrs, proj_size)
