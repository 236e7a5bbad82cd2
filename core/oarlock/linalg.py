"""Linear algebra."""

from oarlock._kernel.functions.statistics import norm
from oarlock._kernel.ops.linalg import matmul

__all__ = ["matmul", "norm"]
