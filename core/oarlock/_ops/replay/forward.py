"""`dispatch.apply` for a call that has been checked before, with its loops over the inputs written out."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock._kernel.base.state import process, stamps, thread
from oarlock._kernel.base.storage import Storage
from oarlock._kernel.ir import dispatch
from oarlock._kernel.ir.graph import GradientContext
from oarlock._kernel.ir.tensor import Tensor
from oarlock._kernel.plugins.backends import BUILT_IN
from oarlock._ops.replay.source import generated

if TYPE_CHECKING:
    from oarlock._kernel.ir.op import Op

_MOST_INPUTS = 6

# The i-th input is the tensor `t<i>`, with the storage `s<i>` and the array `a<i>`.
_COMPUTING = """\
def run(inputs, attributes):
    if thread.converter is not None or thread.records or process.static_mode:
        return None
    if (batch := thread.batch) is not None and batch.is_active:
        return None
    {tensors}, = inputs
    try:
        {storages}
        place = s0.device
        key = (op, {specs}, *attributes.items()) if attributes else (op, {specs})
        call = process.tables["device", place].calls[key]
    except (AttributeError, KeyError, TypeError):  # no tensor, a new call, or an attribute without a hash
        return None
    if batch is not None and call.largest_input > batch.small:
        return None
    {arrays}
    if {unusual} or not call.is_plain:
        return None
    differentiable = not ({stopped}) and thread.grad_enabled
    {without_rule}
    output = new(Tensor)
    array = call.kernel({operands}, **attributes) if attributes else call.kernel({operands})
    output._storage = result = Storage(call.output_specs[0], array, place)
    if differentiable and call.gives_float:
        node = GradientContext()
        node.attributes = attributes
        node._op = op
        node._order = next(stamps)
        node._call = call
        node.input_specs = call.input_specs
        node._output_specs = call.output_specs
        node._edges = ({edges},)
        {saving}
        output._origin = node, 0
        output.stop_gradient = False
    return output"""
_SAVED_INPUT = {
    "inputs": "(s#, s#.version)",
    "both": "(s#, s#.version)",
    "copies": "(Storage(s#.spec, s#.share(), place), 0)",
}
_NAMES = {"new": object.__new__, "process": process, "stamps": stamps, "thread": thread} | {
    one.__name__: one for one in (GradientContext, Storage, Tensor)
}


def _shortcut(op: Op, count: int) -> dispatch.Shortcut:
    def each(part: str, separator: str = ", ") -> str:
        return separator.join(part.replace("#", str(index)) for index in range(count))

    saving = [f"node._saved_inputs = ({each(_SAVED_INPUT[op.saves])},)"] if op.saves in _SAVED_INPUT else []
    saving += ["node._saved_outputs = ((result, 0),)"] if op.saves in ("outputs", "both") else []
    source = _COMPUTING.format(
        tensors=each("t#"),
        storages=each("s# = t#._storage", "; "),
        specs=each("s#.spec"),
        arrays=each("a# = s#.share()" if "view" in op.traits else "a# = s#.array", "; "),
        # A symbolic tensor has no array.
        unusual=each("a# is None or s#.device != place", " or ").replace(" or s0.device != place", ""),
        stopped=each("t#.stop_gradient", " and "),
        without_rule="if differentiable: return None" if op.gradient is None and op.decomposition else "",
        operands=each("a#"),
        edges=each("None if t#.stop_gradient else t#._origin or t#"),
        saving="; ".join(saving),
    )
    return generated(source, {"op": op, **_NAMES})


class _Shortcuts(dict[tuple["Op", int], "dispatch.Shortcut"]):
    def __missing__(self, key: tuple[Op, int]) -> dispatch.Shortcut:
        op, count = key
        if BUILT_IN.get(op.name) is not op or count > _MOST_INPUTS:
            return dispatch.no_shortcut
        is_usual = count and op.traits.isdisjoint(("random", "data_sized"))
        return self.setdefault(key, _shortcut(op, count) if is_usual else dispatch.no_shortcut)


dispatch.shortcuts = _Shortcuts()
