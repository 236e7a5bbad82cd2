import numpy as np
import onnx
import pytest
from oarlock.onnx import UnsupportedModelError, load

import oarlock
from helpers import assert_close, normal, python
from onnx_helpers import EXPORTED, exported, feed_for, run_onnxruntime, write_graph


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("name", EXPORTED)
def test_torch_exports_agree_with_onnxruntime_at_any_size(name, tmp_path):
    model = load(exported(name))
    oarlock.jit.save(model, tmp_path / "model")
    saved = oarlock.jit.load(tmp_path / "model")
    for batch, length in ((1, 5), (3, 24)):
        feed = feed_for(name, batch, length)
        (expected,) = run_onnxruntime(exported(name), feed)
        result = model(*feed.values())
        assert isinstance(result, oarlock.Tensor)
        assert_close(result, expected)
        assert_close(saved(**feed), expected)
        assert_close(model.train()(**feed), expected)
        model.eval()
    assert saved.output_names == ["logits"]


@pytest.mark.parametrize("name", EXPORTED)
def test_gradients_reach_every_parameter_and_match_finite_differences(name):
    model, feed = load(exported(name)).train(), feed_for(name, 2)
    model(**feed).square().mean().backward()
    steps = [(one, one.numpy(), one.grad.numpy()) for one in model.parameters()]
    slope = sum((grad**2).sum() for _, _, grad in steps)
    losses, step = [], 1e-3 / slope**0.5
    for sign in (1, -1):
        for parameter, values, grad in steps:
            parameter.set_value(values + np.float32(sign * step) * grad)
        losses.append(model(**feed).square().mean().item())
    assert (losses[0] - losses[1]) / (2 * step) == pytest.approx(slope, rel=2e-2)


@pytest.mark.parametrize("name", EXPORTED)
def test_weights_are_named_after_their_modules(name):
    names = [path for path, _ in load(exported(name)).named_parameters()]
    assert [one for one in names if "::" in one or one.startswith("val_") or "." not in one] == []
    wanted = {
        "bert": "bert.encoder.layer.1.attention.self.query.weight",
        "gpt2": "transformer.h.0.mlp.c_fc.weight",
        "vit": "classifier.weight",
        "resnet": "resnet.encoder.stages.1.layers.0.shortcut.convolution.weight",
    }
    assert wanted[name.partition("-")[0]] in names


def test_shape_arithmetic_leaves_nothing_to_run(path):
    text = """g (float[b, s, 6] x) => (float[] y) {
        shape = Shape(x)
        one = Constant<value_ints = [1]>()
        two = Constant<value_ints = [2]>()
        rest = Constant<value_ints = [-1]>()
        leading = Slice(shape, one, two)
        doubled = Mul(leading, two)
        is_open = Equal(doubled, rest)
        chosen = Where(is_open, one, doubled)
        target = Concat<axis = 0>(rest, chosen)
        y = Reshape(x, target)
    }"""
    model = load(write_graph(path, text))
    assert [node.op.name for node in model.program().nodes] == ["reshape"]
    assert model(normal(2, 5, 6)).shape == [6, 10]


@pytest.mark.parametrize("length", [1, 2, 3, 6, 7])
def test_a_size_is_divided_towards_zero(path, length):
    text = """g (float[s] x) => (int64[1] y) {
        shape = Shape(x)
        four = Constant<value_ints = [4]>()
        two = Constant<value_ints = [2]>()
        less = Sub(shape, four)
        y = Div(less, two)
    }"""
    assert load(write_graph(path, text))(normal(length)).item() == int((length - 4) / 2)


def test_every_unsupported_op_is_in_one_error(path):
    text = """g (float[2, 2] x, bool c) => (float[] y) {
        a = Det(x)
        b = Det(x)
        d = other.Relu(x)
        e = Relu<leak = 1>(x)
        y = If(c) <then_branch = t () => (float[] u) { u = Acosh(x) },
                   else_branch = f () => (float[] v) { v = Abs(x) }>
    }"""
    with pytest.raises(UnsupportedModelError) as caught:
        load(write_graph(path, text))
    listed = [line.strip() for line in str(caught.value).splitlines()[1:-1]]
    assert listed == ["Det (2 times)", "other.Relu", "Relu with the attribute leak", "Acosh"]


def test_axes_that_depend_on_the_data_are_refused_by_name(path):
    with pytest.raises(UnsupportedModelError, match="Unsqueeze with its input 'axes' depending on the data"):
        load(write_graph(path, "g (float[4] x, int64[2] s) => (float[] y) { y = Unsqueeze(x, s) }"))


def test_an_older_opset_is_converted_and_a_newer_one_refused(path):
    text, x = "g (float[2, 3, 4] x) => (float[2, 3, 4] y) { y = Softmax<axis = 1>(x) }", normal(2, 3, 4)
    assert_close(load(write_graph(path, text, opset=11))(x).sum([1, 2]), [1, 1])  # it used to flatten
    with pytest.raises(UnsupportedModelError, match=r"opset 999.*upgrade onnx"):
        load(write_graph(path, text, opset=999))


def test_several_outputs_and_inputs_that_are_initializers(path):
    text = (
        "g (float[n, 4] x, float[4, 4] w) => (float[n, 4] y, float[n, 4] z) { y = MatMul(x, w) z = Neg(x) }"
    )
    model, x = load(write_graph(path, text, w=normal(4, 4)).with_suffix("")), normal(3, 4)
    y, z = model(x)
    assert_close(y, x @ normal(4, 4))
    assert_close(z, -x)
    with pytest.raises(TypeError, match=r"needs the inputs \['x'\]"):
        model(y=x)


def test_a_transposed_weight_is_still_the_products_own(path):
    text = "g (float[n, 8] x) => (float[n, 4] y) { t = Transpose(w) y = MatMul(x, t) }"
    model = load(write_graph(path, text, w=normal(4, 8)))
    oarlock.incubate.asp.prune_model(model)
    assert [step.kernel.split()[1] for step in model.plan().steps()] == ["sparse"]


def test_statistics_and_masks_are_not_trained(path):
    text = """g (float[n, 4] x) => (float[n, 4] y) {
        a = BatchNormalization(x, scale, shift, mean, variance)
        y = Add(a, val_3)
    }"""
    arrays = {
        name: abs(normal(4, seed=seed)) for seed, name in enumerate(["scale", "shift", "mean", "variance"])
    }
    model = load(write_graph(path, text, val_3=np.array([0, 0, -1e9, 0], "float32"), **arrays))
    assert [name for name, _ in model.named_parameters()] == ["scale", "shift"]
    assert list(model.state_dict()) == list(arrays)


@pytest.fixture
def external(tmp_path):
    """A function that points the data of a model, in its own folder, at another location."""
    path = tmp_path / "folder" / "model.onnx"
    path.parent.mkdir()
    write_graph(path, "g (float[n, 8] x) => (float[n, 4] y) { y = MatMul(x, w) }", w=normal(8, 4))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights", size_threshold=0)
    (tmp_path / "weights").write_bytes((path.parent / "weights").read_bytes())

    def pointing(**entries):
        model = onnx.load(path, load_external_data=False)
        for entry in model.graph.initializer[0].external_data:
            entry.value = str(entries.get(entry.key, entry.value))
        path.write_bytes(model.SerializeToString())
        return path

    return pointing


def test_external_data(external):
    assert_close(load(external())(normal(3, 8)), normal(3, 8) @ normal(8, 4))


def test_external_data_outside_the_folder_is_refused(external, tmp_path):
    (tmp_path / "folder" / "link").symlink_to(tmp_path / "weights")
    for location in ("../weights", tmp_path / "weights", "link", "a/../../weights"):
        with pytest.raises(ValueError, match="outside the model's folder"):
            load(external(location=location))


def test_a_cache_may_link_both_files_into_one_folder(external, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights"):
        (snapshot / name).symlink_to(external().with_name(name))
    assert load(snapshot / "model.onnx")(normal(3, 8)).shape == [3, 4]


def test_missing_or_short_external_data(external):
    with pytest.raises(ValueError, match="does not hold the 128 bytes of 'w'"):
        load(external(offset=4))
    with pytest.raises(FileNotFoundError, match="keeps its weights in"):
        load(external(location="elsewhere"))


def test_a_damaged_file_is_refused_by_name(path):
    whole = exported("bert-script").read_bytes()
    for content in (b"", b"version https://git-lfs.github.com/spec/v1\n", whole[:5000], whole[:-3]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"model\.onnx is truncated, damaged, or not an ONNX model"):
            load(path)
    with pytest.raises(FileNotFoundError, match="there is no ONNX file"):
        load(path.with_name("other"))
    with pytest.raises(ValueError, match=r"Add fails at the node 'y'.*nothing before it computes 'z'"):
        load(write_graph(path, "g (float[2] x) => (float[2] y) { y = Add(x, z) }"))


def test_without_the_package_the_error_names_the_extra(tmp_path):
    code = """
        import sys
        sys.modules["onnx"] = None
        import oarlock
        try:
            oarlock.onnx.load("model")
        except ImportError as error:
            print(error)
    """
    assert "oarlock[onnx]" in python(code, cwd=tmp_path).stdout


def test_the_length_of_zeros_has_a_gradient(path):
    text = "g (float[4, 4] x) => (float[] y) { a = MatMul(x, w) y = ReduceL2(a) }"
    model = load(write_graph(path, text, w=normal(4, 4))).train()
    model(np.zeros((4, 4), "float32")).sum().backward()
    assert not model.parameters()[0].grad.numpy().any()  # and not NaN


@pytest.mark.parametrize("op", ["AveragePool", "MaxPool"])
def test_a_window_far_larger_than_the_image_costs_no_more_than_the_image(op, path):
    window = "kernel_shape = [100000, 3], strides = [100000, 2], ceil_mode = 1"
    write_graph(path, f"g (float[2, 5, 7, 9] x) => (float[2, 5, 1, 4] y) {{ y = {op} <{window}> (x) }}")
    x, reduce = normal(2, 5, 7, 9), np.mean if op == "AveragePool" else np.max
    expected = [reduce(x[..., left : left + 3], (2, 3), keepdims=True) for left in (0, 2, 4, 6)]
    assert_close(load(path)(x), np.concatenate(expected, 3))
