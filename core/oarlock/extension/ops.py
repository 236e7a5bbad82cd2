"""Defining ops, and writing functions in them."""

from oarlock._kernel.base.choices import require_choice
from oarlock._kernel.base.dims import Dim, Size, larger, smaller
from oarlock._kernel.base.dtypes import DTypeLike, is_float, is_narrow
from oarlock._kernel.base.randomness import host_generator
from oarlock._kernel.base.shapes import Shape, Spec, as_shape, broadcast_shapes, require_at_least, same_size
from oarlock._kernel.ir.dispatch import converting_inputs
from oarlock._kernel.ir.graph import GradientContext
from oarlock._kernel.ir.op import Op
from oarlock._kernel.ir.registry import find_op
from oarlock._ops.arguments import named
from oarlock._ops.dropout import draw_words
from oarlock._ops.elementwise import unbroadcast
from oarlock._ops.gathering import sizes_from
from oarlock._ops.movement import require_shape
from oarlock._ops.precision import in_float32, widened
from oarlock._ops.requirements import require_between
from oarlock._ops.resizing import resize, resize_tables, scaled_size
from oarlock._ops.taps import Resampling, ResizedAxis

__all__ = [
    "DTypeLike",
    "Dim",
    "GradientContext",
    "Op",
    "Resampling",
    "ResizedAxis",
    "Shape",
    "Size",
    "Spec",
    "as_shape",
    "broadcast_shapes",
    "converting_inputs",
    "draw_words",
    "find_op",
    "host_generator",
    "in_float32",
    "is_float",
    "is_narrow",
    "larger",
    "named",
    "require_at_least",
    "require_between",
    "require_choice",
    "require_shape",
    "resize",
    "resize_tables",
    "same_size",
    "scaled_size",
    "sizes_from",
    "smaller",
    "unbroadcast",
    "widened",
]
