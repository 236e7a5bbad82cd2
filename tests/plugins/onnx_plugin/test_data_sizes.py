"""Sizes that a graph computes from its data, and random numbers."""

import numpy as np
import pytest
from oarlock.onnx import load

import oarlock
from helpers import assert_close, normal
from onnx_helpers import run_onnxruntime, write_graph

CONSTANTS = {"zero": np.array(0), "two": np.array(2), "first": np.array([0]), "one": np.array([1])}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.mark.parametrize(
    ("nodes", "values"),
    [
        ("m = ReduceMax<keepdims = 0>(n) r = Range(zero, m, two) y = Cast<to = 1>(r)", [[5, 2], [-1, 0]]),
        (
            "f = Cast<to = 1>(n) a, b, c = Split<num_outputs = 3>(f) y = Range(a, b, c)",
            [[7, 0, -2], [1, 3, 1]],
        ),
        ("y = Reshape(x, n)", [[2, 12], [0, -1], [-1, 3]]),
        ("s = Concat<axis = 0>(first, n, one) y = Reshape(x, s)", [[2, 3], [-1, 2]]),
        ("y = ConstantOfShape(n)", [[2, 3], [0, 1]]),
        ("u = Unsqueeze(x, first) y = Expand(u, n)", [[3, 1, 6], [1, 4, 1]]),
        ("y = Tile(x, n)", [[1, 2], [3, 1]]),
        (
            "a, b = Split<num_outputs = 2>(n) y = Slice(x, a, b, one)",
            [[1, 4], [-4, -1], [2, 2**63 - 1], [5, 2]],
        ),
        ("y = Pad(x, n)", [[1, 0, 0, 2], [0, -2, 1, 1]]),
        ("y, z = Split(x, n)", [[1, 3], [4, 0]]),
        ("y, z = TopK(x, n)", [[1], [4]]),
        ('y = Resize<mode = "linear">(x, , , n)', [[8, 3], [2, 7]]),
        ('f = Cast<to = 1>(n) y = Resize<mode = "linear">(x, , f)', [[2, 3], [1, 2]]),
    ],
)
def test_a_size_from_the_data_in_a_plan_and_in_files(nodes, values, path, tmp_path):
    text = f"g (float[rows, 6] x, int64[{len(values[0])}] n) => (float[] y) {{ {nodes} }}"
    model = load(write_graph(path, text, **CONSTANTS))
    oarlock.jit.save(model, tmp_path / "saved")
    oarlock.onnx.export(model, tmp_path / "again")
    saved = oarlock.jit.load(tmp_path / "saved")
    for numbers in values:
        feed = {"x": normal(4, 6), "n": np.array(numbers)}
        (expected,) = run_onnxruntime(path, feed)
        for actual in (model(**feed), saved(**feed), *run_onnxruntime(tmp_path / "again.onnx", feed)):
            assert_close(actual, expected)


def test_a_shape_that_does_not_fit_is_an_error(path):
    model = load(write_graph(path, "g (float[4] x, int64[2] s) => (float[] y) { y = Reshape(x, s) }"))
    with pytest.raises(ValueError, match="the data makes"):
        model(normal(4), np.array([3, 2]))
    with pytest.raises(ValueError, match="a negative size"):
        model(normal(4), np.array([-2, -2]))


def test_what_one_mask_selects_has_one_size(path):
    text = """g (float[n] x, bool[n] mask) => (float[] y) {
        a = NonZero(mask) b = NonZero(mask) u = Gather(x, a) v = Gather(x, b) y = Add(u, v)
    }"""
    model = load(write_graph(path, text))
    assert model(np.arange(3, dtype="float32"), np.array([False, True, True])).tolist() == [[2, 4]]
    assert [node.op.name for node in model.program().nodes].count("nonzero") == 1


@pytest.mark.parametrize(
    ("node", "mean", "deviation"),
    [
        ("RandomNormal<shape = [20000], mean = 3.0, scale = 2.0>()", 3, 2),
        ("RandomNormalLike(x)", 0, 1),
        ("RandomUniform<shape = [20000], low = -1.0, high = 5.0>()", 2, 3**0.5),
        ("RandomUniformLike(x)", 0.5, 12**-0.5),
        ("Bernoulli(x)", 0.2, 0.4),
    ],
)
def test_random_numbers_are_new_in_each_run_and_follow_the_seed(node, mean, deviation, path, tmp_path):
    model = load(write_graph(path, f"g (float[n] x) => (float[] y) {{ y = {node} }}"))
    oarlock.jit.save(model, tmp_path / "saved")
    x, runs = np.full(20000, 0.2, "float32"), []
    for layer in (model, oarlock.jit.load(tmp_path / "saved")):
        oarlock.seed(5)
        runs.append([layer(x).numpy() for _ in range(2)])
    np.testing.assert_array_equal(*runs)
    assert not np.array_equal(*runs[0])
    assert (runs[0][0].mean(), runs[0][0].std()) == pytest.approx((mean, deviation), abs=0.03 * deviation)


def test_a_nodes_own_seed_takes_the_place_of_the_users(path, tmp_path):
    def draws(node_seed, seed):
        text = f"g (float[4] x) => (float[] y) {{ y = RandomNormal<shape = [4], seed = {node_seed}>() }}"
        oarlock.onnx.export(load(write_graph(path, text)), tmp_path / "again")
        model = load(tmp_path / "again.onnx")
        oarlock.seed(seed)
        return [model(normal(4)).tolist() for _ in range(2)]

    first, second = draws(1.5, 0)
    assert first != second
    assert draws(1.5, 9) == [first, second] != draws(2.5, 0)
