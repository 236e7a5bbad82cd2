"""Fitting recipes to a model's layers, for a tool that chooses each one's, as `oarlock compress` does."""

from oarlock_quant._fitter import Fit, FittingRequest
from oarlock_quant._forms import float_product
from oarlock_quant._layers import Layers, Rewritten
from oarlock_quant._sites import Matrix, Site
from oarlock_quant._stored import Int8Weight, int8_operand, int8_weights, require_floats

__all__ = [
    "Fit",
    "FittingRequest",
    "Int8Weight",
    "Layers",
    "Matrix",
    "Rewritten",
    "Site",
    "float_product",
    "int8_operand",
    "int8_weights",
    "require_floats",
]
