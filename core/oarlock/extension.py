"""What plugins build on: defining ops, reading programs, compiling plans, and keeping state."""

from oarlock._kernel.autograd.graph import GradientContext
from oarlock._kernel.introspection import is_symbolic, program_of, storage_of
from oarlock._kernel.layer import Layer
from oarlock._kernel.op import Op
from oarlock._kernel.ops.registry import find_op
from oarlock._kernel.plugins.discovery import PluginRecord
from oarlock._kernel.plugins.manager import notify
from oarlock._kernel.plugins.offers import list_plugins, plugin_commands, startup_strategies
from oarlock._kernel.shapes import Dim, Shape, Size, Spec, broadcast_shapes, resolve, same_size
from oarlock._kernel.sparsity import NMPattern, PackedWeight, find_pattern, product_weight
from oarlock._kernel.state import isolated
from oarlock._kernel.static.fusion import Group, fuse_elementwise
from oarlock._kernel.static.liveness import lifetimes, share_memory
from oarlock._kernel.static.modes import eager_mode, recording_role
from oarlock._kernel.static.program import Node, Value
from oarlock._kernel.static.segment import InterpretedSegment, PlanLine, Segment
from oarlock._kernel.storage import Storage
from oarlock._kernel.variables import create_state

__all__ = [
    "Dim",
    "GradientContext",
    "Group",
    "InterpretedSegment",
    "Layer",
    "NMPattern",
    "Node",
    "Op",
    "PackedWeight",
    "PlanLine",
    "PluginRecord",
    "Segment",
    "Shape",
    "Size",
    "Spec",
    "Storage",
    "Value",
    "broadcast_shapes",
    "create_state",
    "eager_mode",
    "find_op",
    "find_pattern",
    "fuse_elementwise",
    "is_symbolic",
    "isolated",
    "lifetimes",
    "list_plugins",
    "notify",
    "plugin_commands",
    "product_weight",
    "program_of",
    "recording_role",
    "resolve",
    "same_size",
    "share_memory",
    "startup_strategies",
    "storage_of",
]
