"""Free sizes, optional inputs and old opsets, held to onnxruntime."""

import copy
import itertools

import numpy as np
import pytest
from oarlock.onnx import export, load

import oarlock
from helpers import assert_close, normal
from onnx_helpers import EXPORTED, exported, feed_for, run_onnxruntime, write_graph

TEXT = [name for name in EXPORTED if name.startswith(("bert", "gpt2"))]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def agree(model, path, **feed):
    results = model(**feed)
    for result, expected in zip(
        results if isinstance(results, tuple) else [results], run_onnxruntime(path, feed), strict=True
    ):
        assert result.shape == list(expected.shape)
        assert_close(result, expected)


def in_every_form(path):
    """Loaded, op by op, saved, and exported."""
    model = load(path)
    oarlock.jit.save(model, path.with_name("saved"))
    export(model, path.with_name("again"))
    return [
        model,
        load(path).train(),
        oarlock.jit.load(path.with_name("saved")),
        load(path.with_name("again")),
    ]


@pytest.mark.parametrize(
    "body",
    [
        "y = Add(x, z)",
        "s = Shape(z) y = Expand(x, s)",
        "m = Mul(x, z) s = Shape(m) r = Reshape(m, s) n = Size(r) f = Cast<to = 1>(n) y = Div(r, f)",
        "c = Less(x, z) w = Where(c, z, x) y = ReduceMean(w)",
    ],
)
def test_a_free_size_of_1_broadcasts(path, body):
    write_graph(path, f"g (float[a, 3] x, float[b, c] z) => (float[] y) {{ {body} }}")
    for model in in_every_form(path):
        for rows, other in ((2, (2, 3)), (1, (4, 3)), (4, (1, 1)), (0, (1, 3))):
            if rows or "Mean" not in body:
                agree(model, path, x=normal(rows, 3), z=normal(*other, seed=1))


@pytest.mark.parametrize("name", ["None", "-1", "*", "?", "batch"])
def test_a_shared_name_does_not_tie_unrelated_sizes(path, name):
    inputs = f'float["{name}", "{name}", 4] x, float["{name}", 4] z'
    write_graph(path, f"g ({inputs}) => (float[] y) {{ t = Transpose(z) y = MatMul(x, t) }}")
    for model in in_every_form(path):
        agree(model, path, x=normal(2, 3, 4), z=normal(5, 4))


def test_sizes_that_meet_keep_their_name_and_may_still_defy_it(path):
    model = load(write_graph(path, "g (float[n, 3] x, float[n, 3] z) => (float[] y) { y = Add(x, z) }"))
    assert model.input_spec[0].shape == model.input_spec[1].shape
    agree(model, path, x=normal(1, 3), z=normal(4, 3))
    with pytest.raises(ValueError, match="axis 0 is 'n'"):
        model(normal(2, 3), normal(4, 3))


@pytest.mark.parametrize("name", TEXT)
def test_too_long_an_input_is_told_the_models_positions(name):
    model = load(exported(name))
    assert model.input_spec[0].shape == model.input_spec[1].shape
    for mode in (model.eval, model.train):
        with pytest.raises(ValueError, match=r"only 24.*shorten") as caught:
            mode()(**feed_for(name, 1, length=30))
        assert "broadcast" not in str(caught.value)


def test_an_initializer_that_is_an_input_can_be_fed(path):
    text = """g (float[n, 4] x, float[4, m] w, float[1] b, int64[2] s) => (float[] y) {
        p = MatMul(x, w) q = Add(p, b) y = Reshape(q, s)
    }"""
    model, x = load(write_graph(path, text, w=normal(4, 2), b=normal(1), s=np.array([1, -1]))), normal(3, 4)
    for more in ({}, {"w": normal(4, 6)}, {"b": normal(1, seed=1)}, {"s": np.array([2, 3])}, {}):
        agree(model, path, x=x, **more)
    assert model(x, normal(4, 5)).shape == [1, 15]
    with pytest.raises(TypeError, match="needs the inputs"):
        model(w=normal(4, 2))

    twin = copy.deepcopy(model).train()  # whose forms read, and train, its own weights
    twin.state_dict()["w"].set_value(np.zeros((4, 2), "float32"))
    result = twin(x, b=np.ones(1, "float32"))
    result.sum().backward()
    assert_close(result, np.ones((1, 6)))
    assert_close(twin.state_dict()["w"].grad, np.tile(x.sum(0)[:, None], 2))


@pytest.mark.parametrize("step", [1, 2, -1, -2])
def test_slices_of_a_free_axis_clamp_as_specified(path, step):
    bounds = list(itertools.product([-(2**63), -4, -1, 0, 2, 2**63 - 1], [-(2**63), -4, -1, 0, 1, 9]))
    arrays = {
        f"{k}{n}": np.array([one]) for n, pair in enumerate(bounds) for k, one in zip("se", pair, strict=True)
    }
    nodes = " ".join(f"y{n} = Slice(x, s{n}, e{n}, axes, steps)" for n in range(len(bounds)))
    outputs = ", ".join(f"float[] y{n}" for n in range(len(bounds)))
    text = f"g (float[n] x) => ({outputs}) {{ {nodes} }}"
    model = load(write_graph(path, text, axes=np.array([0]), steps=np.array([step]), **arrays))
    for length in (0, 1, 2, 3, 6):
        agree(model, path, x=normal(length))


def test_a_size_is_divided_by_one_of_either_sign(path):
    text = "g (float[s] x) => (int64[1] y) { n = Shape(x) less = Sub(n, four) y = Div(seven, less) }"
    model = load(write_graph(path, text, four=np.array([4]), seven=np.array([7])))
    assert [model(normal(length)).item() for length in (1, 2, 6)] == [-2, -3, 3]


@pytest.mark.parametrize("width", [2, 3])
def test_prelu_is_by_channel_before_opset_7(path, width):
    text = f"g (float[1, 2, 1, {width}] x) => (float[1, 2, 1, {width}] y) {{ y = PRelu(x, s) }}"
    model = load(write_graph(path, text, opset=6, s=np.array([0.25, 0.5], "float32")))
    assert_close(model(-np.ones((1, 2, 1, width), "float32")).flatten(), np.repeat([-0.25, -0.5], width))


def test_arithmetic_is_along_its_axis_before_opset_7(path):
    text = "g (float[2, 2, 2] x) => (float[2, 2, 2] y) { y = Mul<broadcast = 1, axis = 1>(x, s) }"
    model = load(write_graph(path, text, opset=6, s=normal(2)))
    assert_close(model(normal(2, 2, 2)), normal(2, 2, 2) * normal(2)[:, None])


@pytest.mark.parametrize("axis", ["", "<axis = 0>", "<axis = -1>"])
def test_hardmax_flattens_before_opset_13(path, axis):
    write_graph(path, f"g (float[2, 3, 4] x) => (float[2, 3, 4] y) {{ y = Hardmax{axis}(x) }}", opset=11)
    agree(load(path), path, x=normal(2, 3, 4))


def test_the_top_of_too_few_is_an_error(path):
    text = "top (float[n] x) => (float[k] v, int64[k] i) { v, i = TopK(x, count) }"
    model = load(write_graph(path, text, count=np.array([3])))
    assert model(np.arange(5, dtype="float32"))[0].numpy().tolist() == [4, 3, 2]
    with pytest.raises(ValueError, match="the top 3 of fewer"):
        model(np.ones(2, "float32"))
