"""Each op as (oarlock function, the same in NumPy, input shapes). Inputs lie between 0.2 and 2 in size."""

import math

import ml_dtypes  # noqa: F401  # which teaches NumPy "bfloat16"
import numpy as np

import oarlock as o
from oarlock.extension.recurrent import recurrence
from oarlock.nn import functional as F

LABELS = np.array([2, 0, -100, 3])


def _softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def _picked(x):
    return np.where(LABELS < 0, 0, -np.log(_softmax(x))[np.arange(4), LABELS.clip(0)])


def _bce(x, y):
    p = 1 / (1 + np.exp(-x))
    return (-y * np.log(p) - (1 - y) * np.log(1 - p)).mean()


def _simple_rnn(x, weight, bias, h):
    return np.stack([h := np.tanh(step + bias + h @ weight.T) for step in x])


def _layer_norm(x, weight, bias):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * weight + bias


def _spread(x, weight):
    """A transposed convolution along the last axis, with a stride of 2."""
    result = np.zeros((len(x), weight.shape[1], 2 * x.shape[2] + 1))
    for tap in range(3):
        result[:, :, tap : tap + 2 * x.shape[2] : 2] += weight[:, :, tap].T @ x
    return result


def _same(function, *shapes):
    return function, function, shapes


CASES = {
    "add": _same(lambda x, y: x + y, (3, 1, 4), (2, 4)),
    "subtract": _same(lambda x, y: x - y, (4,), (3, 1)),
    "multiply": _same(lambda x, y: x * y, (3, 4), ()),
    "divide": _same(lambda x, y: x / y, (3, 4), (4,)),
    "numbers": _same(lambda x: (2 - x) * 3 + 1 / x - x / 4, (5,)),
    "neg": _same(lambda x: -x, (5,)),
    "abs": _same(abs, (3, 4)),
    "pow": _same(lambda x: x**3 + x**2 + x**0 + abs(x) ** -0.5, (5,)),
    "maximum": (o.maximum, np.maximum, [(3, 4), (4,)]),
    "minimum": (o.minimum, np.minimum, [(3, 1), (3, 4)]),
    "where": (lambda x, y: o.where(x > y, x, y * 2), lambda x, y: np.where(x > y, x, y * 2), [(3, 4), (4,)]),
    "comparisons": _same(
        lambda x, y: x * y * ((x <= y).astype(x.dtype) + (x != y).astype(x.dtype)), (9,), (9,)
    ),
    "exp": (o.exp, np.exp, [(3, 4)]),
    "log": (lambda x: o.log(abs(x)), lambda x: np.log(abs(x)), [(3, 4)]),
    "sqrt": (lambda x: o.sqrt(abs(x)), lambda x: np.sqrt(abs(x)), [(3, 4)]),
    "tanh": (o.tanh, np.tanh, [(3, 4)]),
    "sigmoid": (F.sigmoid, lambda x: 1 / (1 + np.exp(-x)), [(3, 4)]),
    "relu": (F.relu, lambda x: np.maximum(x, 0), [(3, 4)]),
    "clone": (o.clone, np.copy, [(3,)]),
    "cast": _same(lambda x: x.astype("float64").astype(x.dtype), (3,)),
    "reshape": (lambda x: x.reshape([0, -1]) * 2, lambda x: x.reshape(2, 12) * 2, [(2, 3, 4)]),
    "flatten": (lambda x: x.flatten(0, 1), lambda x: x.reshape(6, 4), [(2, 3, 4)]),
    "squeeze": (lambda x: x.unsqueeze([0, -1]).squeeze(2), lambda x: x.reshape(1, 2, 3, 1), [(2, 1, 3)]),
    "transpose": _same(lambda x: x.transpose([2, 0, 1]) * 2, (2, 3, 4)),
    "broadcast_to": (lambda x: x.broadcast_to([2, 3, 4]), lambda x: np.broadcast_to(x, (2, 3, 4)), [(3, 1)]),
    "index": _same(lambda x: x[1:, None, ::-2, ..., -1], (3, 5, 2, 4)),
    "split": (lambda x: x.split([1, -1, 2], 1)[1], lambda x: x[:, 1:3], [(2, 5)]),
    "concat": (lambda *x: o.concat(x, -1), lambda *x: np.concatenate(x, -1), [(2, 3), (2, 1)]),
    "sum": _same(lambda x: x.sum(), (3, 4)),
    "sum_apart": _same(lambda x: x.sum((0, 2)), (2, 3, 4)),
    "sum_keepdim": (lambda x: x.sum(1, keepdim=True), lambda x: x.sum(1, keepdims=True), [(2, 3, 4)]),
    "mean": _same(lambda x: x.mean(0), (3, 4)),
    "max": _same(lambda x: x.max(1) + x.max(), (3, 4, 2)),
    "softmax": (lambda x: F.softmax(x, 0), lambda x: _softmax(x, 0), [(3, 4)]),
    "log_softmax": (F.log_softmax, lambda x: np.log(_softmax(x)), [(3, 4)]),
    "matmul": _same(lambda x, y: x @ y, (3, 4), (4, 5)),
    "matmul_stacked": _same(lambda x, y: x @ y, (2, 3, 4), (4, 5)),
    "matmul_batched": _same(lambda x, y: x @ y, (2, 1, 3, 4), (3, 4, 5)),
    "matmul_vectors": _same(lambda x, y, z: x @ y @ z, (3,), (3, 4), (4,)),
    "matmul_tx": (lambda x, y: o.matmul(x, y, True), lambda x, y: x.T @ y, [(4, 3), (4, 5)]),
    "matmul_ty": (lambda x, y: o.matmul(x, y, False, True), lambda x, y: x @ y.T, [(2, 3, 4), (5, 4)]),
    "matmul_txy": (lambda x, y: o.matmul(x, y, True, True), lambda x, y: x.T @ y.T, [(4, 3), (5, 4)]),
    "linear": (F.linear, lambda x, w, b: x @ w + b, [(2, 3, 4), (4, 5), (5,)]),
    "linear_of_data": (
        lambda w, b: F.linear(o.to_tensor(direction((3, 4)), w.dtype), w, b),
        lambda w, b: direction((3, 4)) @ w + b,
        [(4, 5), (5,)],
    ),
    "conv1d_transpose": (lambda x, w: F.conv1d_transpose(x, w, stride=2), _spread, [(2, 3, 4), (3, 2, 3)]),
    "interpolate": (
        lambda x: F.interpolate(x, [5], mode="linear", align_corners=True),
        lambda x: x @ np.array([[1, 0.5, 0, 0, 0], [0, 0.5, 1, 0.5, 0], [0, 0, 0, 0.5, 1]]),
        [(2, 2, 3)],
    ),
    "gelu": (F.gelu, lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2, [(3, 4)]),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, [4], w, b), _layer_norm, [(2, 3, 4), (4,), (4,)]),
    "mse_loss": (F.mse_loss, lambda x, y: ((x - y) ** 2).mean(), [(3, 4), (3, 4)]),
    "l1_loss": (lambda x, y: F.l1_loss(x, y, "sum"), lambda x, y: abs(x - y).sum(), [(3, 4), (3, 4)]),
    "bce": (F.binary_cross_entropy_with_logits, _bce, [(3, 4), (3, 4)]),
    "cross_entropy": (
        lambda x: F.cross_entropy(x, o.to_tensor(LABELS)),
        lambda x: _picked(x).mean(),
        [(4, 5)],
    ),
    "cross_entropy_ignoring": (
        lambda x: F.cross_entropy(x, o.to_tensor(np.where(LABELS < 0, 4, LABELS)), ignore_index=4),
        lambda x: _picked(x).sum() / 3,
        [(4, 5)],
    ),
    "cross_entropy_each": (
        lambda x: F.cross_entropy(x, o.to_tensor(LABELS[:, None]), reduction="none"),
        lambda x: _picked(x)[:, None],
        [(4, 5)],
    ),
    "cross_entropy_stacked": (
        lambda x: F.cross_entropy(x.transpose([1, 2, 0]), o.to_tensor(LABELS.reshape(2, 2)), reduction="sum"),
        lambda x: _picked(x.reshape(5, 4).T).sum(),
        [(5, 2, 2)],
    ),
    "recurrence": (
        lambda *inputs: recurrence(*inputs, gates="h")[0],
        _simple_rnn,
        [(3, 2, 4), (4, 4), (4,), (2, 4)],
    ),
    "cross_entropy_soft": (
        lambda x, y: F.cross_entropy(x, y, soft_label=True),
        lambda x, y: -(y * np.log(_softmax(x))).sum(-1).mean(),
        [(4, 5), (4, 5)],
    ),
}


def inputs_for(shapes, dtype):
    random = np.random.default_rng(1)
    return [
        np.asarray(random.uniform(0.2, 2, shape) * random.choice([-1, 1], shape), dtype) for shape in shapes
    ]


def direction(shape):
    return np.random.default_rng(2).standard_normal(shape)


def results_of(library, function, arrays):
    """The value, and then each input's gradient along `direction`, as arrays."""
    tensors = [library.to_tensor(array, stop_gradient=False) for array in arrays]
    result = function(library, *tensors)
    (result * library.to_tensor(direction(result.shape), result.dtype)).sum().backward()
    return [
        result.numpy(),
        *(np.zeros_like(one.numpy()) if one.grad is None else one.grad.numpy() for one in tensors),
    ]
