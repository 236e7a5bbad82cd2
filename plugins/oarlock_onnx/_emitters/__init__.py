"""oarlock's ops in terms of ONNX's. Each module registers one family."""

from oarlock_onnx._emitters import elementwise, indexing, movement, neural, quantization, resizing
from oarlock_onnx._emitters.builder import Builder
from oarlock_onnx._emitters.registry import emit_nodes, unknown_ops

__all__ = [
    "Builder",
    "elementwise",
    "emit_nodes",
    "indexing",
    "movement",
    "neural",
    "quantization",
    "resizing",
    "unknown_ops",
]
