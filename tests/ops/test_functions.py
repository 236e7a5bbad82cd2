"""Every function against Paddle's recorded results and finite differences; eagerly, in plans and in files."""

from pathlib import Path

import numpy as np
import pytest

import oarlock
import op_cases
from api_cases import CASES, free_sizes
from helpers import assert_close, finite_differences, leaf, paddle_results
from oarlock import nn, static
from oarlock._kernel.plugins.backends import BUILT_IN
from op_cases import direction, inputs_for, results_of

each_case = pytest.mark.parametrize("name", CASES)


def flat(arrays):
    return np.concatenate([np.ravel(array) for array in arrays])


def record(function, specs):
    """A program with the value and the gradients."""
    with static.program_guard(main := static.Program()):
        inputs = [static.data(f"x{index}", *spec) for index, spec in enumerate(specs)]
        for tensor in inputs:
            tensor.stop_gradient = False
        result = function(oarlock, *inputs)
        if not result.stop_gradient:
            (result.flatten() * static.data("direction", [None], result.dtype)).sum().backward()
        gradients = [oarlock.zeros_like(tensor) if tensor.grad is None else tensor.grad for tensor in inputs]
    return main, [result, *gradients]


@each_case
def test_agrees_with_paddle(name):
    function, shapes = CASES[name]
    assert_close(flat(results_of(oarlock, function, inputs_for(shapes, "float32"))), paddle_results()[name])


@each_case
def test_gradient(name):
    function, shapes = CASES[name]
    arrays = inputs_for(shapes, "float64")
    _, *gradients = results_of(oarlock, function, arrays)

    def value(*moved):
        return function(oarlock, *map(oarlock.to_tensor, moved)).numpy()

    for index, gradient in enumerate(gradients):
        assert_close(gradient, finite_differences(value, arrays, index, direction), 1e-6)


@each_case
def test_second_derivative_along_a_direction(name):
    function, shapes = CASES[name]
    arrays = inputs_for(shapes, "float64")

    def squared_gradient(step):
        tensors = [leaf(array + step * direction(array.shape)) for array in arrays]
        total = (function(oarlock, *tensors) ** 2).sum() + sum((tensor**2).sum() for tensor in tensors)
        return tensors, sum((one**2).sum() for one in oarlock.grad(total, tensors, create_graph=True))

    tensors, total = squared_gradient(0)
    slope = sum((one.numpy() * direction(one.shape)).sum() for one in oarlock.grad(total, tensors))
    assert slope == pytest.approx(
        (squared_gradient(1e-6)[1] - squared_gradient(-1e-6)[1]).item() / 2e-6, 1e-5
    )


@each_case
@pytest.mark.parametrize("free", [False, True], ids=["fixed", "free"])
def test_plan_agrees_with_eager(name, free, engine):
    """With `free`, the first input's sizes are all `None`, as far as Python need not read them."""
    function, shapes = CASES[name]
    arrays = inputs_for(shapes, "float32")
    expected = results_of(oarlock, function, arrays)
    declared = [free_sizes(name, shapes[0]) if free else shapes[0], *shapes[1:]]
    main, fetches = record(function, [(shape, "float32") for shape in declared])
    feed = {f"x{index}": array for index, array in enumerate(arrays)}
    feed["direction"] = direction(expected[0].shape).astype("float32").ravel()
    for got, want in zip(static.Executor().run(main, feed, fetches), expected, strict=True):
        assert got.dtype == want.dtype
        assert_close(got, want)


@each_case
def test_survives_saving_with_free_sizes(name, tmp_path):
    function, shapes = CASES[name]
    arrays = inputs_for(shapes, "float32")

    class Model(nn.Layer):
        def forward(self, *inputs):
            return function(oarlock, *inputs)

    specs = [static.InputSpec(shape) for shape in [free_sizes(name, shapes[0]), *shapes[1:]]]
    oarlock.jit.save(Model(), tmp_path / "model", specs)
    loaded = oarlock.jit.load(tmp_path / "model")
    expected = results_of(oarlock, function, arrays)
    assert_close(loaded(*arrays), expected[0])
    assert_close(flat(results_of(oarlock, lambda p, *inputs: loaded(*inputs), arrays)), flat(expected))


@each_case
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sixteen_bits_stay_sixteen_bits(name, dtype):
    function, shapes = CASES[name]
    result, *gradients = results_of(oarlock, function, inputs_for(shapes, dtype))
    assert {array.dtype.name for array in gradients} == {dtype}
    assert result.dtype == ("float32" if name.startswith("binary_cross_entropy-") else dtype)


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("conv", "max_pool"))])
def test_a_backend_needs_no_kernels_for_composites(name):
    device = oarlock._kernel.plugins.backends.open_device("cpu")
    for op in BUILT_IN.values():
        if op.decomposition is not None:
            device.kernels.pop(op.name, None)
    function, shapes = CASES[name]
    assert_close(flat(results_of(oarlock, function, inputs_for(shapes, "float32"))), paddle_results()[name])


def test_the_cases_cover_every_op():
    older = [(lambda p, *x, f=f: f(*x), shapes) for f, _, shapes in op_cases.CASES.values()]
    seen = set()
    for function, shapes in [*CASES.values(), *older]:
        main, _ = record(function, [(shape, "float32") for shape in shapes])
        seen.update(node.op.name for node in main.nodes)
        results_of(oarlock, function, inputs_for(shapes, "float32"))  # only eager mode has the inlined ops
        called = {op for op, *_ in oarlock._kernel.plugins.backends.open_device("cpu").calls}
        seen.update(op.name for op in called if "inlined" in op.traits)
    with static.program_guard(main := static.Program()):  # differentiating it records its parts
        nn.functional.scaled_dot_product_attention(*[oarlock.ones([1, 1, 1, 1])] * 3)
        free = static.data("free", [None])
        free.stop_gradient = False
        static.gradients(free + oarlock.ones([2]), free)  # only a free size needs a sum that may be idle
    elsewhere = {"uniform", "normal", "oarlock.unpack", "oarlock.packed_linear", "oarlock.packed_conv2d"}
    elsewhere |= {"oarlock.sizes", "oarlock.random_words", "oarlock.hash_words", "oarlock.dropout"}
    elsewhere |= {"oarlock.dropped_attention", "fold"}
    assert BUILT_IN.keys() - seen - {node.op.name for node in main.nodes} == elsewhere


def test_a_version_1_model_with_every_forward_op_opens():
    """It holds some of the cases, each as one result. It must never be made again."""
    model = oarlock.jit.load(Path(__file__).parents[1] / "data" / "model-v1-every-op.oarlock")
    wanted = [spec.name.rpartition("/") for spec in model.input_spec]
    results = model(*[inputs_for(CASES[name][1], "float32")[int(index)] for name, _, index in wanted])
    assert len(results) > 20
    for name, result in results.items():
        assert_close(result.flatten(), paddle_results()[name][: result.size])
