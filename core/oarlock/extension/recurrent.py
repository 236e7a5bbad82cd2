"""Recurrent layers: writing one in ops, and compiling or reading the loop behind it."""

from oarlock._ops.recurrent.activations import Activation
from oarlock._ops.recurrent.cells import Cell
from oarlock._ops.recurrent.ops import (
    active_positions,
    buffer_shapes,
    checked_shape,
    multiplied_states,
    recurrence,
    recurrent_products,
    scan_of,
)
from oarlock._ops.recurrent.scans import Scan, Stage, Step

__all__ = [
    "Activation",
    "Cell",
    "Scan",
    "Stage",
    "Step",
    "active_positions",
    "buffer_shapes",
    "checked_shape",
    "multiplied_states",
    "recurrence",
    "recurrent_products",
    "scan_of",
]
