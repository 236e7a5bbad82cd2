"""oarlock: a small deep-learning kernel, shaped like PaddlePaddle, in which 2:4 models beat dense ones."""

import typing as _typing
from importlib import import_module as _import_module
from math import inf, nan, pi

from oarlock._kernel.base.dtypes import bfloat16 as _bfloat16
from oarlock._kernel.base.dtypes import bool_ as bool
from oarlock._kernel.base.dtypes import (
    finfo,
    float16,
    float32,
    float64,
    get_default_dtype,
    iinfo,
    int8,
    int16,
    int32,
    int64,
    set_default_dtype,
    uint8,
)
from oarlock._kernel.base.randomness import get_rng_state, seed, set_rng_state
from oarlock._kernel.ir.modes import disable_static, enable_static, in_dynamic_mode
from oarlock._kernel.ir.tensor import Parameter, Tensor
from oarlock._kernel.plugins.backends import get_device, set_device
from oarlock._kernel.plugins.manager import get_plugin_manager, use_plugin
from oarlock._kernel.plugins.namespaces import mounted_attributes as _mounted_attributes
from oarlock._model.introspection import is_tensor
from oarlock._model.variables import ParamAttr, create_parameter
from oarlock._ops.creation import (
    arange,
    eye,
    full,
    full_like,
    linspace,
    ones,
    ones_like,
    to_tensor,
    zeros,
    zeros_like,
)
from oarlock._ops.elementwise import (
    abs,
    add,
    cast,
    clone,
    divide,
    equal,
    floor_divide,
    greater_equal,
    greater_than,
    less_equal,
    less_than,
    maximum,
    minimum,
    multiply,
    neg,
    not_equal,
    remainder,
    square,
    subtract,
    where,
)
from oarlock._ops.exchange import from_dlpack
from oarlock._ops.functions.einsum import einsum
from oarlock._ops.functions.logic import (
    all,
    allclose,
    any,
    equal_all,
    isclose,
    isfinite,
    isinf,
    isnan,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
)
from oarlock._ops.functions.maths import (
    acos,
    add_n,
    asin,
    atan,
    ceil,
    clip,
    cosh,
    lerp,
    log2,
    log10,
    logit,
    nan_to_num,
    reciprocal,
    round,
    rsqrt,
    scale,
    sign,
    sinh,
    tan,
    trunc,
)
from oarlock._ops.functions.products import addmm, bmm, dot, mm, outer, trace
from oarlock._ops.functions.selecting import (
    gather,
    gather_nd,
    index_add,
    index_sample,
    index_select,
    masked_fill,
    masked_select,
    nonzero,
    put_along_axis,
    scatter,
    scatter_nd,
    scatter_nd_add,
    take_along_axis,
)
from oarlock._ops.functions.shaping import (
    chunk,
    diag,
    diagonal,
    expand_as,
    meshgrid,
    moveaxis,
    numel,
    repeat_interleave,
    roll,
    shape,
    stack,
    strided_slice,
    t,
    tile,
    tril,
    triu,
    unbind,
    unstack,
)
from oarlock._ops.functions.shaping import slice_axes as slice
from oarlock._ops.functions.sorting import argsort, sort, topk, unique
from oarlock._ops.functions.statistics import (
    argmin,
    count_nonzero,
    logsumexp,
    median,
    min,
    norm,
    prod,
    std,
    var,
)
from oarlock._ops.grad_modes import enable_grad, is_grad_enabled, no_grad, set_grad_enabled
from oarlock._ops.gradients import grad
from oarlock._ops.inplace import assign
from oarlock._ops.linalg import matmul
from oarlock._ops.maths import atan2, cos, erf, exp, expm1, floor, log, log1p, pow, sigmoid, sin, sqrt, tanh
from oarlock._ops.movement import broadcast_to, flatten, reshape, squeeze, transpose, unsqueeze
from oarlock._ops.places import CPUPlace, CUDAPlace, is_compiled_with_cuda
from oarlock._ops.random import bernoulli, multinomial, normal, rand, randint, randn, randperm, uniform
from oarlock._ops.reduction import argmax, cumprod, cumsum, max, mean, sum
from oarlock._ops.slicing import concat, flip, split
from oarlock_hookspecs import hookimpl

# These are imported on first use, which keeps `import oarlock` quick.
if _typing.TYPE_CHECKING:
    from oarlock import (
        autograd,
        device,
        extension,
        incubate,
        io,
        jit,
        linalg,
        metric,
        nn,
        optimizer,
        profiler,
        regularizer,
        static,
        testing,
        utils,
    )
    from oarlock._model.checkpoints.nested import load, save
    from oarlock._mounted import *
    from oarlock._summary import summary

    bfloat16 = _bfloat16()

_LATE_FUNCTIONS = {
    "load": "_model.checkpoints.nested",
    "save": "_model.checkpoints.nested",
    "summary": "_summary",
}

__version__ = "0.1.0"

# Paddle's other names for the same.
amax = max
amin = min
empty = zeros
empty_like = zeros_like
expand = broadcast_to
mod = remainder
standard_normal = randn

# fmt: off
__all__ = [  # noqa: RUF022
    "CPUPlace", "CUDAPlace", "ParamAttr", "Parameter", "Tensor",
    "abs", "acos", "add", "add_n", "addmm", "all", "allclose",
    "amax", "amin", "any", "arange", "argmax", "argmin", "argsort", "asin", "assign", "atan", "atan2",
    "autograd", "bernoulli", "bfloat16", "bmm", "bool", "broadcast_to", "cast", "ceil", "chunk", "clip",
    "clone", "concat", "cos", "cosh", "count_nonzero", "create_parameter", "cumprod", "cumsum", "device",
    "diag", "diagonal", "disable_static", "divide", "dot", "einsum", "empty", "empty_like", "enable_grad",
    "enable_static", "equal", "equal_all", "erf", "exp", "expand", "expand_as", "expm1", "extension", "eye",
    "finfo", "flatten", "flip", "float16", "float32", "float64", "floor", "floor_divide", "from_dlpack",
    "full", "full_like", "gather", "gather_nd", "get_default_dtype", "get_device", "get_plugin_manager",
    "get_rng_state", "grad", "greater_equal", "greater_than", "hookimpl", "iinfo", "in_dynamic_mode",
    "incubate", "inf", "index_add", "index_sample", "index_select", "int16", "int32", "int64", "int8", "io",
    "is_compiled_with_cuda", "is_grad_enabled", "is_tensor", "isclose", "isfinite", "isinf", "isnan", "jit",
    "lerp", "less_equal", "less_than", "linalg", "linspace", "load", "log", "log10", "log1p", "log2",
    "logical_and", "logical_not", "logical_or", "logical_xor", "logit", "logsumexp", "masked_fill",
    "masked_select", "matmul", "max", "maximum", "mean", "median", "meshgrid", "metric", "min", "minimum",
    "mm", "mod", "moveaxis", "multinomial", "multiply", "nan", "nan_to_num", "neg", "nn", "no_grad",
    "nonzero", "norm", "normal", "not_equal", "numel", "ones", "ones_like", "optimizer", "outer", "pi", "pow",
    "prod", "profiler", "put_along_axis", "rand", "randint", "randn", "randperm", "reciprocal", "regularizer",
    "remainder", "repeat_interleave", "reshape", "roll", "round", "rsqrt", "save", "scale", "scatter",
    "scatter_nd", "scatter_nd_add", "seed", "set_default_dtype", "set_device", "set_grad_enabled",
    "set_rng_state", "shape", "sigmoid", "sign", "sin", "sinh", "slice", "sort", "split", "sqrt", "square",
    "squeeze", "stack", "standard_normal", "static", "std", "strided_slice", "subtract", "sum", "summary",
    "t", "take_along_axis", "tan", "tanh", "testing", "tile", "to_tensor", "topk", "trace", "transpose",
    "tril", "triu", "trunc", "uint8", "unbind", "uniform", "unique", "unsqueeze", "unstack", "use_plugin",
    "utils", "var", "where", "zeros", "zeros_like",
]
# fmt: on

if _typing.TYPE_CHECKING:
    from oarlock import _mounted

    __all__ += _mounted.__all__  # type: ignore[has-type]  # for pyright


def _late(name: str) -> _typing.Any:
    if name == "bfloat16":
        return _bfloat16()
    if name in _LATE_FUNCTIONS:
        function = getattr(_import_module(f"oarlock.{_LATE_FUNCTIONS[name]}"), name)
        return globals().setdefault(name, function)
    if name in __all__:  # the public names that are left are modules
        return _import_module(f"oarlock.{name}")
    return _mounted_attributes(__name__)(name)


if not _typing.TYPE_CHECKING:  # so that a misspelt name is a type error
    __getattr__ = _late


def __dir__() -> list[str]:
    return sorted(
        {*globals(), *__all__} - {"bfloat16"}
    )  # tools that walk the names should not import ml_dtypes
