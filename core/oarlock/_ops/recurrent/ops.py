"""The op that runs a cell along a sequence, and the two behind its gradient.

The product of the inputs is not part of it. That is one ordinary product for all positions.
"""

from __future__ import annotations

import functools
import itertools
from typing import TYPE_CHECKING, Any

from oarlock._kernel.base.dtypes import is_float
from oarlock._kernel.base.shapes import Spec, same_spec
from oarlock._kernel.base.state import overriding, thread
from oarlock._kernel.ir.op import Op, built_in
from oarlock._ops import gradients
from oarlock._ops.creation import arange, zeros
from oarlock._ops.gathering import GATHER
from oarlock._ops.linalg import matmul
from oarlock._ops.movement import require_shape
from oarlock._ops.precision import in_float32
from oarlock._ops.recurrent.activations import ACTIVATIONS, Activation
from oarlock._ops.recurrent.cells import Cell, stages_of
from oarlock._ops.recurrent.scans import Scan, Stage, unrolled

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from oarlock._kernel.base.shapes import Shape
    from oarlock._kernel.ir.graph import GradientContext
    from oarlock._kernel.ir.program import Node
    from oarlock._kernel.ir.tensor import Tensor

_FORWARD, _HISTORY, _BACKWARD = "oarlock.recurrence", "oarlock.recurrence_history", "oarlock.recurrence_grad"
_SIGMOID, _TANH = ("sigmoid", 0.0, 0.0), ("tanh", 0.0, 0.0)
# By the number of gates: the usual activations, and the choices of optional inputs beside "active".
_KINDS: dict[int, tuple[tuple[Activation, ...], list[set[str]]]] = {
    1: ((_TANH,), [set()]),
    3: ((_SIGMOID, _TANH), [{"candidate_bias"}, {"candidate_weight"}]),
    4: ((_SIGMOID, _TANH, _TANH), [set(), {"peepholes"}, {"projection"}, {"peepholes", "projection"}]),
}
_ORDERS = {"h", "rzc", "zrc", *map("".join, itertools.permutations("ifco"))}


def _require_known(cell: Cell) -> None:
    usual, extras = _KINDS.get(len(cell.gates), ((), []))
    if cell.gates not in _ORDERS or set(cell.extras) - {"active"} not in extras:
        raise ValueError(f"no cell has the gates {cell.gates!r} and the inputs {list(cell.extras)}")
    names = [name for name, _, _ in cell.activations]
    if len(names) != len(usual) or not ACTIVATIONS.keys() >= set(names):
        raise ValueError(f"this cell takes {len(usual)} of the activations {list(ACTIVATIONS)}, not {names}")
    if cell.clip is not None and not cell.clip > 0:
        raise ValueError(f"clip must be above 0, not {cell.clip}")


@functools.lru_cache
def _scan(op_name: str, cell: Cell) -> Scan:
    _require_known(cell)
    (forward, backward), states, extras = stages_of(cell), cell.states, cell.extras
    inputs = ("x", "weight", "bias", *states, *extras)
    has_second = "projection" in extras or "candidate_weight" in extras
    history = ("products", *(f"{name}s" for name in states), *["seconds"] * ("candidate_weight" in extras))
    if op_name == _FORWARD:
        return Scan(cell, inputs, ("y", *states), forward, cell.reverse)
    if op_name == _HISTORY:
        return Scan(cell, inputs, (*history, *["inners"] * has_second), forward, cell.reverse)
    of_states = tuple(f"d{name}" for name in states)
    optional = {
        "d_products": len(cell.gates) == 3,
        "d_seconds": has_second,
        "d_peepholes": "peepholes" in extras,
    }
    outputs = ("dx", "d_product", *of_states, *(name for name, is_needed in optional.items() if is_needed))
    return Scan(cell, (*inputs, *history, "dy", *of_states), outputs, backward, not cell.reverse)


def scan_of(node: Node) -> Scan | None:
    """What a node of one of the three ops computes; `None` for any other."""
    is_scan = node.op.name in (_FORWARD, _HISTORY, _BACKWARD)
    return _scan(node.op.name, Cell(**node.attributes)) if is_scan else None


def buffer_shapes(scan: Scan, inputs: Sequence[Shape]) -> dict[str, Shape]:
    """The shape of each buffer that a cell may have, from those of the inputs."""
    given, cell = dict(zip(scan.inputs, inputs, strict=True)), scan.cell
    (length, batch, _), output = given["x"], given["h"][-1]
    hidden = given["c"][-1] if "projection" in cell.extras else output
    every = len(cell.gates) * hidden
    recurrent = 2 * hidden if "candidate_weight" in cell.extras else every
    shapes: dict[str, Shape] = {
        "weight": (recurrent, output),
        "bias": (every,),
        "candidate_bias": (hidden,),
        "candidate_weight": (hidden, hidden),
        "peepholes": (3 * hidden,),
        "d_peepholes": (batch, 3 * hidden),
        "projection": (hidden, output),
        "active": (length, batch, 1),
    }
    for width, states, sequences in (
        (every, "", "x dx"),
        (recurrent, "product d_product", "products d_products"),
        (hidden, "c dc inner d_inner", "cs inners"),
        (output, "h dh back second d_second", "y dy hs seconds d_seconds"),
    ):
        shapes |= dict.fromkeys(states.split(), (batch, width))
        shapes |= dict.fromkeys(sequences.split(), (length, batch, width))
    return shapes


def _infer(op_name: str, *inputs: Spec, **attributes: Any) -> list[Spec]:
    scan = _scan(op_name, Cell(**attributes))
    if len(inputs) != len(scan.inputs) or [len(one.shape) for one in inputs[:4]] != [3, 2, 1, 2]:
        raise ValueError(f"{op_name} takes {list(scan.inputs)}, time first, but got {list(inputs)}")
    if not is_float(dtype := inputs[0].dtype) or any(one.dtype != dtype for one in inputs):
        found = ", ".join(f"{name} is {one.dtype}" for name, one in zip(scan.inputs, inputs, strict=True))
        raise TypeError(f"a recurrent layer needs one floating-point dtype, but {found}; use .astype()")
    shapes = buffer_shapes(scan, [one.shape for one in inputs])
    for name, spec in zip(scan.inputs, inputs, strict=True):
        if not same_spec(spec, wanted := Spec(shapes[name], dtype)):
            raise ValueError(f"a recurrent layer's {name} must be {wanted} here, but it is {spec}")
    return [Spec(shapes[name], dtype) for name in scan.outputs]


@in_float32(like=_FORWARD)
def _decompose(op_name: str, *inputs: Tensor, **attributes: Any) -> list[Tensor]:
    scan = _scan(op_name, Cell(**attributes))
    return unrolled(scan, inputs, buffer_shapes(scan, [one.spec.shape for one in inputs]))


def _step_by_step(op_name: str, context: GradientContext, *grads: Tensor) -> list[Tensor | None]:
    """A second derivative. Without a rule, a first one that might be differentiated would be unrolled too."""
    creates_graph = thread.grad_enabled
    with overriding(thread, grad_enabled=True):
        inputs = [context.input(index).clone() for index in range(len(context.input_specs))]
        outputs = _decompose(op_name, *inputs, **context.attributes)
    return [*gradients.grad(outputs, inputs, grads, create_graph=creates_graph, allow_unused=True)]


def _define(name: str, gradient: Any = None) -> Op:
    gradient = gradient or functools.partial(_step_by_step, name)
    infer, parts = functools.partial(_infer, name), functools.partial(_decompose, name)
    return built_in(Op(name, infer, gradient, traits={"unrolled"}, decomposition=parts))


def _named(op: Op, known: Mapping[str, Tensor], cell: Cell) -> dict[str, Tensor]:
    scan = _scan(op.name, cell)
    results = op.apply(*[known[name] for name in scan.inputs], **cell._asdict())
    return dict(zip(scan.outputs, results, strict=True))


def _gradient(context: GradientContext, *grads: Tensor) -> list[Tensor | None]:
    """The steps run again for their history, so that inference never pays for one."""
    scan = _scan(_FORWARD, cell := Cell(**context.attributes))
    known = {name: context.input(index) for index, name in enumerate(scan.inputs)}
    known |= _named(_HISTORY_OP, known, cell)
    known |= {f"d{name}": grad for name, grad in zip(scan.outputs, grads, strict=True)}
    known |= _named(_BACKWARD_OP, known, cell)
    known.setdefault("d_products", known["dx"])
    products = {stage.weight: stage for stage in scan.stages}

    def gradient_of(name: str) -> Tensor:
        if (product := products.get(name)) is not None:
            sides = [known[one].flatten(0, 1) for one in (f"{product.source}s", f"d_{product.result}s")]
            first, second = sides[::-1] if product.is_transposed else sides
            return matmul(first, second, transpose_x=True)
        if name in ("bias", "candidate_bias"):
            total = known["dx" if name == "bias" else "d_products"].sum([0, 1])
            return total if name == "bias" else total[2 * known[name].spec.shape[0] :]
        if name == "peepholes":
            return known["d_peepholes"].sum(0)
        return known["dh"] + matmul(known["d_product"], known["weight"]) if name == "h" else known[f"d{name}"]

    return [
        gradient_of(name) if context.needs(index) and name != "active" else None
        for index, name in enumerate(scan.inputs)
    ]


RECURRENCE = _define(_FORWARD, _gradient)
"""The outputs at every position, and the last states. Its attributes are the fields of `Cell`."""
_HISTORY_OP = _define(_HISTORY)
_BACKWARD_OP = _define(_BACKWARD)


def recurrent_products(node: Node) -> list[tuple[int, Stage]]:
    """If `node` is a recurrence: each product in its loop, after the place of its weight among the inputs."""
    scan = scan_of(node)
    if scan is None or node.op is not RECURRENCE:
        return []
    return [(scan.inputs.index(one.weight), one) for one in scan.stages]


def multiplied_states(node: Node, inputs: Sequence[Tensor], place: int) -> Tensor:
    """What a recurrence multiplies by its input at `place`, at every position. The padding has zeros."""
    cell = Cell(**node.attributes)
    known = dict(zip(_scan(_FORWARD, cell).inputs, inputs, strict=True))
    states = _named(_HISTORY_OP, known, cell)[f"{dict(recurrent_products(node))[place].source}s"]
    return states * known["active"] if "active" in known else states


def checked_shape(x: Tensor, shape: Shape, name: str) -> Tensor:
    """`x`, which must have `shape`. Its free sizes are checked in each run."""
    problem, pairs = (
        f"{name} must have the shape {list(shape)} here, not {x.shape}",
        zip(shape, x.spec.shape, strict=False),
    )
    if x.ndim != len(shape) or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
        raise ValueError(problem)
    return require_shape(x, shape, problem)


def active_positions(lengths: Tensor, sequence: Tensor, name: str) -> Tensor:
    """`[length, batch, 1]`: whether each position of a sequence, time first, is within its row's length."""
    length, batch, *_ = sequence.spec.shape
    if lengths.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, not {lengths.dtype}; use .astype('int64')")
    lengths = checked_shape(lengths, (batch,), name)
    problem = f"{name} must be from 0 to the length of the padded sequences"
    checked = GATHER(arange(length + 1), lengths.astype("int64"), axis=0, wraps=False, problem=problem)
    return (arange(length).unsqueeze(1) < checked).unsqueeze(2)


@in_float32(like=_FORWARD)
def recurrence(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    *states: Tensor | None,
    gates: str,
    activations: Sequence[Activation] | None = None,
    reverse: bool = False,
    clip: float | None = None,
    coupled: bool = False,
    **extras: Tensor | None,
) -> list[Tensor]:
    """Run a cell along a sequence. Returns the outputs `[length, batch, features]`, and each last state.

    Args:
        x: The inputs times their weight, as `[length, batch, gates × hidden]`.
        weight: The recurrent one, `[gates × hidden, features]`.
        bias: What is added to `x`.
        states: `h`, and for an LSTM `c`. `None` stands for zeros.
        gates: As in `Cell`, like `activations`, `clip` and `coupled`.
        reverse: Whether to go from the last position to the first.
        extras: `active`, from `active_positions`. An LSTM may have `peepholes`, in the order i, o, f, and a
            `projection` `[hidden, features]`. A GRU has either `candidate_bias`, which is added to the
            candidate's product before the reset gate scales that, or else `candidate_weight`, which
            multiplies the reset state and is then no part of `weight`.
    """
    given = {name: one for name, one in extras.items() if one is not None}
    if "active" in given:
        given["active"] = given["active"].astype(x.dtype)
    usual = _KINDS[len(gates)][0] if activations is None else tuple(activations)
    cell = Cell(gates, usual, tuple(given), reverse, clip, coupled)
    widths = (weight.spec.shape[1], bias.spec.shape[0] // len(gates))
    initial = [
        zeros([x.spec.shape[1], width], x.dtype) if state is None else state
        for state, width in zip(states, widths, strict=False)
    ]
    return RECURRENCE.apply(x, weight, bias, *initial, *given.values(), **cell._asdict())
