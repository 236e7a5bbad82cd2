"""Large eager ops run as plans, and give what NumPy's kernels give in float64."""

import numpy as np
import pytest

import oarlock
from helpers import assert_close, leaf, normal, python, without_plugin
from oarlock._kernel.base.state import process
from oarlock._kernel.plugins.backends import open_device
from oarlock._ops import large_ops
from oarlock.extension.devices import storage_of
from oarlock.nn import functional as F


def plans():
    return getattr(process.tables.get(("large ops", "cpu")), "_plans", {})


def planned():
    return [key[0].name for key, plan in plans().items() if plan is not None]


def attention(query, key, value, *mask):
    with oarlock.no_grad():
        whole = F.scaled_dot_product_attention(query, key, value, *mask)
    return whole + F.scaled_dot_product_attention(query, key, value, *mask)


def batch_norm(x, mean, weight, bias):
    return F.batch_norm(x, mean.detach(), mean.detach().exp(), weight, bias) + mean.sum()


CASES = {  # the op that must be planned, a function that uses it, and its inputs' shapes
    "square": ("matmul", oarlock.matmul, [(90, 90), (90, 90)]),
    "flipped": ("matmul", lambda x, y: oarlock.matmul(x, y, True, True), [(101, 77), (93, 101)]),
    "stacked": ("matmul", oarlock.matmul, [(3, 5, 33, 41), (3, 5, 41, 37)]),
    "broadcast": (None, oarlock.matmul, [(3, 1, 33, 41), (5, 41, 37)]),
    "left_matrix": (None, oarlock.matmul, [(33, 41), (15, 41, 37)]),
    "linear": ("linear_grad", F.linear, [(7, 1, 11, 101), (101, 93), (93,)]),
    "convolution": ("conv2d", lambda x, w: F.conv2d(x, w, None, 2, 1), [(5, 8, 31, 29), (9, 8, 3, 3)]),
    "grouped": (None, lambda x, w: F.conv2d(x, w, groups=2), [(5, 8, 31, 29), (6, 4, 3, 3)]),
    "pooling": (None, lambda x: F.max_pool2d(x, 3, 2, 1), [(5, 16, 31, 29)]),
    "relu": ("relu_grad", lambda x: F.relu(x.T), [(301, 223)]),
    "gelu": ("gelu_grad", F.gelu, [(301, 223)]),
    "softmax": ("softmax_grad", lambda x: F.softmax(x, 1), [(43, 7, 223)]),
    "log_softmax": ("log_softmax_grad", F.log_softmax, [(301, 223)]),
    "layer_norm": (
        "layer_norm_grad",
        lambda x, w, b: F.layer_norm(x, [7, 99], w, b),
        [(99, 7, 99)] + [(7, 99)] * 2,
    ),
    "batch_norm": ("batch_norm", batch_norm, [(5, 16, 31, 29)] + [(16,)] * 3),
    "attention": ("attention", attention, [(2, 65, 3, 16), (2, 70, 3, 16), (2, 70, 3, 16), (2, 1, 1, 70)]),
}


def results(function, shapes, dtype):
    inputs = [leaf(normal(*shape, seed=seed), dtype) for seed, shape in enumerate(shapes)]
    result = function(*inputs)
    result.backward(oarlock.to_tensor(normal(*result.shape, seed=9), dtype))
    return [result.numpy(), *(one.grad.numpy() for one in inputs)]


@pytest.mark.parametrize(("op", "function", "shapes"), CASES.values(), ids=CASES)
def test_values_and_gradients(op, function, shapes):
    expected = results(function, shapes, "float64")
    assert not planned()
    first, again = results(function, shapes, "float32"), results(function, shapes, "float32")
    assert op is None or op in planned()
    for got, same, want in zip(first, again, expected, strict=True):
        assert_close(got, want, 1e-4)
        assert np.array_equal(got, same)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_ops_are_planned_and_round_as_on_the_backend(dtype):
    def function(x, weight, bias):
        return (F.relu(F.conv2d(x, weight, bias)) * 0.25).sum([0])

    shapes = [(5, 8, 31, 29), (10, 8, 3, 3), (10,)]
    actual = results(function, shapes, dtype)
    assert {"oarlock.biased_conv2d", "relu", "sum", "cast"} <= set(planned())
    with without_plugin("native"):
        expected = results(function, shapes, dtype)
    for got, want in zip(actual, expected, strict=True):
        assert_close(got.astype("float32"), want.astype("float32"), 2**-7)


def test_small_ops_and_vectors_stay_on_the_backend():
    for shapes in ([(32, 128), (128, 32)], [(1, 1024), (1024, 1024)], [(0, 1024), (1024, 1024)]):
        oarlock.matmul(*map(oarlock.ones, shapes))
    assert not plans()


@pytest.mark.parametrize(("rows", "expected"), [(15, []), (16, ["layer_norm", "gelu"])])
def test_ops_of_many_passes_are_planned_from_a_few_hundred_elements(rows, expected):
    x = oarlock.to_tensor(normal(rows, 32))
    assert_close(F.gelu(F.layer_norm(x, 32)), F.gelu(F.layer_norm(x.astype("float64"), 32)))
    assert planned() == expected


def test_without_a_compiler_the_bits_are_numpys():
    x, y = normal(100, 101), normal(101, 102)
    with without_plugin("native"):
        assert np.array_equal(oarlock.to_tensor(x) @ oarlock.to_tensor(y), x @ y)


def test_without_llvmlite_eager_training_works_and_does_not_warn():
    code = """
        import sys, warnings
        sys.modules["llvmlite"] = None
        warnings.simplefilter("error")
        import oarlock
        layer = oarlock.nn.Linear(200, 300, oarlock.nn.initializer.Constant(0))
        rule = oarlock.incubate.asp.decorate(oarlock.optimizer.SGD(0.5, layer.parameters()))
        layer(oarlock.ones([20, 200])).sum().backward()
        rule.step()
        oarlock.incubate.asp.prune_model(layer)
        print(layer(oarlock.ones([20, 200])).mean().item())
    """
    assert python(code).stdout == "-1010.0\n"


def test_new_sizes_share_a_plan_and_the_caches_are_bounded(monkeypatch):
    open_device("cpu").calls.maxsize = 5
    monkeypatch.setattr(large_ops, "_PLANS_KEPT", 2)
    weight, device = normal(200, 300), open_device("cpu")
    for rows in range(10, 30):
        assert_close(oarlock.to_tensor(normal(rows, 200)) @ weight, normal(rows, 200) @ weight)
    assert planned() == ["matmul"]
    for function in (F.softmax, F.log_softmax, F.gelu):
        function(oarlock.ones([300, 301]))
        assert len(plans()) <= 2
        assert len(device.calls) <= 5


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("matmul", lambda x: x @ x),
        ("erf", F.gelu),
        ("log_softmax", lambda x: F.cross_entropy(x, oarlock.zeros([300], "int64"))),
    ],
)
def test_a_plugins_kernel_wins(name, call):
    calls, kernel = [], open_device("cpu").kernels[name]

    class Counting:
        @oarlock.hookimpl
        def oarlock_kernels(self):
            return {name: lambda *arrays, **attributes: calls.append(name) or kernel(*arrays, **attributes)}

    x = oarlock.to_tensor(normal(300, 300))
    before = call(x)
    with oarlock.use_plugin(Counting()):
        assert_close(call(x), before)
    assert calls == [name]


def test_a_product_leaves_its_weight_free_to_be_updated_in_place():
    layer = oarlock.nn.Linear(200, 300)
    rule, arrays = oarlock.optimizer.SGD(0.1, layer.parameters()), []
    for _ in range(2):
        layer(leaf(normal(20, 200))).sum().backward()
        rule.step()
        arrays.append(storage_of(layer.weight).array)
    assert arrays[0] is arrays[1]
