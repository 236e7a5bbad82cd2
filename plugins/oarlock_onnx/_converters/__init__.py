"""ONNX's ops in terms of oarlock's. Each module registers one family."""

from oarlock_onnx._converters import (
    elementwise,
    indexing,
    microsoft,
    microsoft_quantized,
    movement,
    neural,
    quantization,
    random,
    recurrent,
    reductions,
    resizing,
    windows,
)
from oarlock_onnx._converters.registry import CONVERTERS

__all__ = [
    "CONVERTERS",
    "elementwise",
    "indexing",
    "microsoft",
    "microsoft_quantized",
    "movement",
    "neural",
    "quantization",
    "random",
    "recurrent",
    "reductions",
    "resizing",
    "windows",
]
