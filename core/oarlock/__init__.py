"""oarlock: a small deep-learning kernel, shaped like PaddlePaddle, in which 2:4 models beat dense ones."""

from oarlock._kernel.autograd.engine import grad
from oarlock._kernel.autograd.graph import no_grad
from oarlock._kernel.dtypes import bool_ as bool
from oarlock._kernel.dtypes import float16, float32, float64, int8, int16, int32, int64, uint8
from oarlock._kernel.ops.creation import (
    full,
    ones,
    ones_like,
    rand,
    randn,
    to_tensor,
    uniform,
    zeros,
    zeros_like,
)
from oarlock._kernel.ops.elementwise import (
    abs,
    add,
    cast,
    clone,
    divide,
    equal,
    exp,
    greater_equal,
    greater_than,
    less_equal,
    less_than,
    log,
    maximum,
    minimum,
    multiply,
    neg,
    not_equal,
    pow,
    sqrt,
    square,
    subtract,
    tanh,
    where,
)
from oarlock._kernel.ops.indexing import concat, split
from oarlock._kernel.ops.inplace import assign
from oarlock._kernel.ops.linalg import matmul
from oarlock._kernel.ops.movement import broadcast_to, flatten, reshape, squeeze, transpose, unsqueeze
from oarlock._kernel.ops.reduction import argmax, max, mean, sum
from oarlock._kernel.plugins.backends import CPUPlace, get_device, set_device
from oarlock._kernel.plugins.manager import get_plugin_manager, use_plugin
from oarlock._kernel.plugins.namespaces import mounted_attributes as _mounted_attributes
from oarlock._kernel.state import seed
from oarlock._kernel.static.modes import disable_static, enable_static, in_dynamic_mode
from oarlock._kernel.tensor import Parameter, Tensor
from oarlock._kernel.variables import ParamAttr, create_parameter
from oarlock_hookspecs import hookimpl

# isort: split
# These are built on the names above.
from oarlock import autograd, device, extension, incubate, jit, nn, optimizer, static, utils

__version__ = "0.1.0"

__all__ = [
    "CPUPlace",
    "ParamAttr",
    "Parameter",
    "Tensor",
    "abs",
    "add",
    "argmax",
    "assign",
    "autograd",
    "bool",
    "broadcast_to",
    "cast",
    "clone",
    "concat",
    "create_parameter",
    "device",
    "disable_static",
    "divide",
    "enable_static",
    "equal",
    "exp",
    "extension",
    "flatten",
    "float16",
    "float32",
    "float64",
    "full",
    "get_device",
    "get_plugin_manager",
    "grad",
    "greater_equal",
    "greater_than",
    "hookimpl",
    "in_dynamic_mode",
    "incubate",
    "int8",
    "int16",
    "int32",
    "int64",
    "jit",
    "less_equal",
    "less_than",
    "log",
    "matmul",
    "max",
    "maximum",
    "mean",
    "minimum",
    "multiply",
    "neg",
    "nn",
    "no_grad",
    "not_equal",
    "ones",
    "ones_like",
    "optimizer",
    "pow",
    "rand",
    "randn",
    "reshape",
    "seed",
    "set_device",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "static",
    "subtract",
    "sum",
    "tanh",
    "to_tensor",
    "transpose",
    "uint8",
    "uniform",
    "unsqueeze",
    "use_plugin",
    "utils",
    "where",
    "zeros",
    "zeros_like",
]

__getattr__ = _mounted_attributes(__name__)
