"""One step of a simple RNN, a GRU and an LSTM, forward and backward. Every backend runs these formulas.

A buffer's history has its name in the plural, and its gradient starts with a "d". `product` is the state
times the recurrent weight. A cell with a second product multiplies `inner` to get `second`.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NamedTuple

from oarlock._ops.creation import zeros_like
from oarlock._ops.elementwise import where
from oarlock._ops.recurrent.activations import Activated, Activation, activate
from oarlock._ops.recurrent.scans import Stage, Step

if TYPE_CHECKING:
    from oarlock._kernel.ir.tensor import Tensor

Stages = tuple[Stage, ...]
_PEEPHOLES = "iof"


class Cell(NamedTuple):
    """The attributes of the op "oarlock.recurrence".

    Attributes:
        gates: Their order in the weights: "h" for a simple RNN, "rzc" or "zrc" for a GRU, and any order of
            "ifco" for an LSTM.
        activations: For the gates, then the candidate, and then an LSTM's memory.
        extras: The names of the optional inputs, in their order.
        clip: The bound on what goes into the activation of a gate or of the candidate.
        coupled: Whether an LSTM's forget gate is one less its input gate.
    """

    gates: str
    activations: tuple[Activation, ...]
    extras: tuple[str, ...] = ()
    reverse: bool = False
    clip: float | None = None
    coupled: bool = False

    @property
    def states(self) -> tuple[str, ...]:
        return ("h", "c") if len(self.gates) == 4 else ("h",)

    def at(self, name: str, gate: str) -> tuple[str, int]:
        return name, self.gates.index(gate)


def stages_of(cell: Cell) -> tuple[Stages, Stages]:
    """Those of a step forward, and those of a step of the backward pass."""
    product = functools.partial(Stage, "product", "h", "weight", True)
    back = functools.partial(Stage, "back", "d_product", "weight", False)
    if "candidate_weight" in cell.extras:
        return (
            (product(_reset, "h"), Stage("second", "inner", "candidate_weight", True, _mix, "h")),
            (back(_mix_back, "h"), Stage("d_inner", "d_second", "candidate_weight", False, _reset_back, "h")),
        )
    if "projection" in cell.extras:
        return (
            (product(_lstm, "c"), Stage("second", "inner", "projection", False, _projected, "h")),
            (back(_projected_back, "h"), Stage("d_inner", "d_second", "projection", True, _lstm_back, "c")),
        )
    by_gates = {1: (_simple, _simple_back), 3: (_gru, _gru_back), 4: (_lstm, _lstm_back)}
    forward, backward = by_gates[len(cell.gates)]
    return (product(forward, "h"),), (back(backward, "h"),)


# Past the end of its sequence, a row keeps its states and gives zeros.


def _if_active(cell: Cell, step: Step, value: Tensor, otherwise: Tensor | float = 0) -> Tensor:
    return where(step["active"] > 0, value, otherwise) if "active" in cell.extras else value


def _finish(cell: Cell, step: Step, h: Tensor) -> None:
    step["hs"] = old = step["h"]
    step["h"], step["y"] = _if_active(cell, step, h, old), _if_active(cell, step, h)


def _finish_back(cell: Cell, step: Step, kept: Tensor | None = None) -> Tensor:
    """The gradient of the new state. A GRU has `kept` that share of the old one."""
    later = step["dh"] + step["back"]
    grad = _if_active(cell, step, later + step["dy"])
    direct = zeros_like(grad) if kept is None else grad * kept
    step["dh"] = _if_active(cell, step, direct, later)
    return grad


def _input(cell: Cell, step: Step, gate: str) -> Tensor:
    return step[cell.at("x", gate)] + step[cell.at("bias", gate)]


def _gate(cell: Cell, step: Step, products: str, gate: str, c: Tensor | None = None) -> Activated:
    total = _input(cell, step, gate) + step[cell.at(products, gate)]
    if c is not None and "peepholes" in cell.extras:
        total = total + c * step["peepholes", _PEEPHOLES.index(gate)]
    return activate(cell.activations[gate == "c"], total, cell.clip)


def _keep_products(cell: Cell, step: Step, gates: str) -> None:
    for gate in gates:
        step[cell.at("products", gate)] = step[cell.at("product", gate)]


def _gate_back(cell: Cell, step: Step, gate: str, grad: Tensor, of_product: Tensor | None = None) -> None:
    step[cell.at("dx", gate)] = grad
    for name in ("d_product", "d_products"):
        step[cell.at(name, gate)] = grad if of_product is None else of_product


def _simple(cell: Cell, step: Step) -> None:
    _keep_products(cell, step, "h")
    _finish(cell, step, _gate(cell, step, "product", "h").value)


def _simple_back(cell: Cell, step: Step) -> None:
    _gate_back(cell, step, "h", _gate(cell, step, "products", "h").back(_finish_back(cell, step)))


# A GRU: h' = z h + (1 - z) candidate


def _candidate(cell: Cell, step: Step, recurrent: Tensor) -> Activated:
    return activate(cell.activations[1], _input(cell, step, "c") + recurrent, cell.clip)


def _gru_gates(cell: Cell, step: Step, products: str) -> tuple[Activated, Activated, Activated, Tensor]:
    r, z = (_gate(cell, step, products, gate) for gate in "rz")
    recurrent = step[cell.at(products, "c")] + step["candidate_bias"]
    return r, z, _candidate(cell, step, r.value * recurrent), recurrent


def _mixed(step: Step, z: Tensor, candidate: Tensor) -> Tensor:
    return (step["h"] - candidate) * z + candidate


def _mixed_back(cell: Cell, step: Step, z: Activated, candidate: Activated) -> Tensor:
    """The gradient of what went into the candidate's activation."""
    grad = _finish_back(cell, step, z.value)
    _gate_back(cell, step, "z", z.back(grad * (step["hs"] - candidate.value)))
    return candidate.back(grad * (1 - z.value))


def _gru(cell: Cell, step: Step) -> None:
    _, z, candidate, _ = _gru_gates(cell, step, "product")
    _keep_products(cell, step, "rzc")
    _finish(cell, step, _mixed(step, z.value, candidate.value))


def _gru_back(cell: Cell, step: Step) -> None:
    r, z, candidate, recurrent = _gru_gates(cell, step, "products")
    grad = _mixed_back(cell, step, z, candidate)
    _gate_back(cell, step, "c", grad, grad * r.value)
    _gate_back(cell, step, "r", r.back(grad * recurrent))


# A GRU that resets its state before the candidate's product


def _reset(cell: Cell, step: Step) -> None:
    _keep_products(cell, step, "rz")
    step["inner"] = step["inners"] = _gate(cell, step, "product", "r").value * step["h"]


def _mix(cell: Cell, step: Step) -> None:
    step["seconds"] = second = step["second"]
    z, candidate = _gate(cell, step, "product", "z"), _candidate(cell, step, second)
    _finish(cell, step, _mixed(step, z.value, candidate.value))


def _mix_back(cell: Cell, step: Step) -> None:
    grad = _mixed_back(
        cell, step, _gate(cell, step, "products", "z"), _candidate(cell, step, step["seconds"])
    )
    step[cell.at("dx", "c")] = step["d_second"] = step["d_seconds"] = grad


def _reset_back(cell: Cell, step: Step) -> None:
    r, grad = _gate(cell, step, "products", "r"), step["d_inner"]
    _gate_back(cell, step, "r", r.back(grad * step["hs"]))
    step["dh"] = step["dh"] + grad * r.value


# An LSTM: c' = f c + i candidate, and h' = o tanh(c'), perhaps times a projection


def _lstm_gates(cell: Cell, step: Step, products: str, old: Tensor) -> tuple[list[Activated], Tensor]:
    """The gates i, f and o, the candidate and the activated memory; and the new memory."""
    i, candidate = _gate(cell, step, products, "i", old), _gate(cell, step, products, "c")
    f = Activated(1 - i.value, zeros_like) if cell.coupled else _gate(cell, step, products, "f", old)
    c = f.value * old + i.value * candidate.value
    return [i, f, _gate(cell, step, products, "o", c), candidate, activate(cell.activations[2], c)], c


def _lstm(cell: Cell, step: Step) -> None:
    step["cs"] = old = step["c"]
    (_, _, o, _, memory), c = _lstm_gates(cell, step, "product", old)
    _keep_products(cell, step, "ifco")
    step["c"] = _if_active(cell, step, c, old)
    if "projection" in cell.extras:
        step["inner"] = step["inners"] = o.value * memory.value
    else:
        _finish(cell, step, o.value * memory.value)


def _lstm_back(cell: Cell, step: Step) -> None:
    old, later = step["cs"], step["dc"]
    (i, f, o, candidate, memory), c = _lstm_gates(cell, step, "products", old)
    dh = step["d_inner"] if "projection" in cell.extras else _finish_back(cell, step)

    def gate_back(gate: str, grad: Tensor, seen: Tensor, total: Tensor) -> Tensor:
        """`total`, plus the gradient of the memory that this gate has `seen` through its peephole."""
        _gate_back(cell, step, gate, grad)
        if "peepholes" not in cell.extras:
            return total
        block = _PEEPHOLES.index(gate)
        step["d_peepholes", block] = step["d_peepholes", block] + grad * seen
        return total + grad * step["peepholes", block]

    dc = _if_active(cell, step, later) + memory.back(dh * o.value)
    dc = gate_back("o", o.back(dh * memory.value), c, dc)
    _gate_back(cell, step, "c", candidate.back(dc * i.value))
    di = dc * (candidate.value - old if cell.coupled else candidate.value)
    earlier = gate_back("f", f.back(dc * old), old, gate_back("i", i.back(di), old, dc * f.value))
    step["dc"] = _if_active(cell, step, earlier, later)


def _projected(cell: Cell, step: Step) -> None:
    _finish(cell, step, step["second"])


def _projected_back(cell: Cell, step: Step) -> None:
    step["d_second"] = step["d_seconds"] = _finish_back(cell, step)
