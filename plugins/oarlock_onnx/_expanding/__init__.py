"""onnxruntime's fused operators, written out as standard nodes before a graph is translated.

Their weights then get the roles, names and kernels that the unfused model's would.
"""

from oarlock_onnx._expanding import attention, fused, quantized
from oarlock_onnx._expanding.writer import MICROSOFT, OWN, REFUSED, RULES, claim_strays, expand

__all__ = [
    "MICROSOFT",
    "OWN",
    "REFUSED",
    "RULES",
    "attention",
    "claim_strays",
    "expand",
    "fused",
    "quantized",
]
