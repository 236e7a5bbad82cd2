"""`Resize` and `ConvTranspose` over free sizes, with onnxruntime as the judge."""

import numpy as np
import pytest
from oarlock.onnx import load

import oarlock
from helpers import assert_close, most_in_a_group, normal
from oarlock.incubate import asp
from onnx_helpers import run_onnxruntime, write_graph

IMAGES = "g (float[b, 2, h, w] x) => (float[] y)"
SHAPES = [(1, 2, 7, 10), (2, 2, 20, 13)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def check(path, text, opset=19, shapes=SHAPES, **initializers):
    model = load(write_graph(path, text, opset, **initializers))
    for shape in shapes:
        assert_close(model(normal(*shape)), run_onnxruntime(path, {"x": normal(*shape)})[0], 2e-5)
    return model


def floats(*numbers):
    return np.array(numbers, "float32")


@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric", "align_corners"]
)
@pytest.mark.parametrize(
    "mode",
    [
        *(f'nearest_mode = "{one}"' for one in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")),
        'mode = "linear"',
        'mode = "linear", antialias = 1',
        'mode = "cubic", cubic_coeff_a = -0.5, exclude_outside = 1',
    ],
)
def test_every_mode_by_scales_and_by_sizes(mode, coordinates, path):
    node = f'Resize<{mode}, coordinate_transformation_mode = "{coordinates}">'
    check(path, f"{IMAGES} {{ y = {node}(x, , s) }}", s=floats(1, 1, 0.7, 1.3))
    check(path, f"{IMAGES} {{ y = {node[:-1]}, axes = [3, 2]>(x, , , s) }}", s=np.array([3, 14]))


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_the_aspect_ratio_of_a_free_image_is_kept(policy, path):
    node = f'Resize<mode = "linear", axes = [2, 3], keep_aspect_ratio_policy = "{policy}">'
    check(path, f"{IMAGES} {{ y = {node}(x, , , s) }}", s=np.array([9, 9]))


def test_a_crop_has_its_own_value_outside(path):
    crop = 'coordinate_transformation_mode = "tf_crop_and_resize"'
    node = f'Resize<mode = "linear", {crop}, extrapolation_value = 7.0>'
    model = check(
        path,
        f"{IMAGES} {{ y = {node}(x, r, s) }}",
        r=floats(0, 0, -0.21, 0.3, 1, 1, 0.83, 1.17),
        s=floats(1, 1, 2, 2),
    )
    assert (model(normal(*SHAPES[0])).numpy() == 7).any()


@pytest.mark.parametrize(
    ("opset", "node", "scales"),
    [
        (7, 'Upsample<mode = "linear", scales = [1.0, 1.0, 2.0, 1.5]>(x)', [1]),
        (9, "Upsample(x, s)", [1, 1, 1.5, 3]),
        (10, "Resize(x, s)", [1, 1, 0.6, 1.5]),
        (
            11,
            'Resize<coordinate_transformation_mode = "tf_half_pixel_for_nn">(x, s, s)',
            [1, 1, 0.6, 1.5],
        ),
    ],
)
def test_old_opsets_keep_their_meaning(opset, node, scales, path):
    check(path, f"{IMAGES} {{ y = {node} }}", opset, s=floats(*scales))


@pytest.mark.parametrize(
    "arithmetic",
    [
        "m = Mul(f, k) n = Floor(m) z = Cast<to = 7>(n) y = Resize(x, , , z)",
        "m = Div(f, k) n = Ceil(m) z = Cast<to = 7>(n) y = Resize(x, , , z)",
        "m = Add(f, f) n = Div(m, f) y = Resize(x, , n)",
    ],
)
def test_sizes_that_pass_through_floats_are_still_folded(arithmetic, path):
    start = "s = Shape(x) f = Cast<to = 1>(s) k = Constant<value_floats = [1.0, 1.0, 1.5, 2.0]>()"
    model = check(path, f"{IMAGES} {{ {start} {arithmetic} }}")
    assert [node.op.name for node in model.program().nodes] == ["oarlock.resize"]


def test_bytes_are_rounded_and_saturated(path):
    text = 'g (uint8[1, 1, 1, 4] x) => (uint8[] y) { y = Resize<mode = "cubic">(x, , s) }'
    result = load(write_graph(path, text, s=floats(1, 1, 1, 2)))(np.array([[[[0, 0, 255, 255]]]], "uint8"))
    assert result.flatten().tolist() == [0, 0, 0, 58, 197, 255, 255, 255]


@pytest.mark.parametrize(
    "options",
    [
        "strides = [2, 3], pads = [1, 0, 2, 1], output_padding = [1, 2], dilations = [2, 1]",
        'strides = [2, 2], auto_pad = "SAME_UPPER"',
        'strides = [2, 1], auto_pad = "SAME_LOWER"',
        "strides = [2, 2], group = 2",
    ],
)
def test_transposed_convolutions(options, path):
    bias = normal(6 if "group" in options else 3)
    check(path, f"{IMAGES} {{ y = ConvTranspose<{options}>(x, w, c) }}", w=normal(2, 3, 3, 4), c=bias)


def test_an_output_shape_decides_the_padding_of_a_free_length(path):
    text = (
        "g (float[1, 2, n] x) => (float[] y) { y = ConvTranspose<strides = [2], output_shape = [10]>(x, w) }"
    )
    check(path, text, shapes=[(1, 2, length) for length in (4, 5, 6)], w=normal(2, 3, 3))


def test_transposed_weights_and_a_resized_table_are_parameters(path, tmp_path):
    text = """g (float[b, 8, h, w] x) => (float[] y) {
        u = ConvTranspose<strides = [2, 2]>(x, weight, bias)
        s = Shape<start = 2>(u)
        t = Resize<mode = "cubic", axes = [2, 3]>(table, , , s)
        y = Add(u, t)
    }"""
    stored = {"weight": normal(8, 4, 2, 2), "bias": normal(4), "table": normal(1, 4, 3, 3)}
    model, x = load(write_graph(path, text, **stored)), normal(2, 8, 3, 5)
    model.train()
    model(x).sum().backward()
    assert {name for name, one in model.named_parameters() if one.grad.numpy().any()} == set(stored)
    model.eval()
    asp.set_excluded_layers(["table"])
    asp.prune_model(model)
    assert most_in_a_group(model.state_dict()["weight"].numpy()) == 2
    oarlock.jit.save(model, tmp_path / "pruned")
    oarlock.onnx.export(model, path)
    saved = oarlock.jit.load(tmp_path / "pruned")
    assert_close(saved(x), run_onnxruntime(path, {"x": x})[0])
    assert "sparse 2:4 transposed convolution" in str(saved.plan())
