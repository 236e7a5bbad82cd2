"""ONNX models in and out. Use it as `oarlock.onnx`. The `onnx` package is imported on first use."""

from oarlock_onnx._api import export, load, supported_ops
from oarlock_onnx._errors import UnsupportedModelError

__all__ = ["UnsupportedModelError", "export", "load", "supported_ops"]
