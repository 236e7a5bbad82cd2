"""Interpolation and transposed convolution mean the same in every mode, over free sizes."""

import numpy as np
import onnx
import pytest

import oarlock
from helpers import assert_close, leaf, normal
from oarlock import nn, static
from oarlock.nn import functional as F
from onnx_helpers import run_onnxruntime
from op_cases import inputs_for
from resampling_cases import CASES


class Calling(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(oarlock, *inputs)


def specs_for(name, shapes):
    """The first input's batch and spatial axes are free. Pooling to a size needs them fixed."""
    channels = len(shapes[0]) - 1 if "data_format" in name else 1
    free = [size if axis == channels or "area" in name else None for axis, size in enumerate(shapes[0])]
    return [static.InputSpec(shape, name=f"x{at}") for at, shape in enumerate([free, *shapes[1:]])]


def with_gradients(function, tensors):
    for tensor in tensors:
        tensor.stop_gradient = False
    result = function(oarlock, *tensors)
    return [result, *oarlock.grad((result * result).sum(), tensors)]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_plan_over_free_sizes_agrees_with_eager_mode(name):
    function, shapes = CASES[name]
    arrays, specs = inputs_for(shapes, "float32"), specs_for(name, shapes)
    with static.program_guard(main := static.Program()):
        fetches = with_gradients(function, [static.data(one.name, one.shape) for one in specs])
    results = static.Executor().run(main, {f"x{at}": one for at, one in enumerate(arrays)}, fetches)
    for actual, expected in zip(results, with_gradients(function, list(map(leaf, arrays))), strict=True):
        assert_close(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("is_free", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_files_agree_with_eager_mode(name, is_free, tmp_path):
    function, shapes = CASES[name]
    specs = specs_for(name if is_free else "area", shapes)
    oarlock.jit.save(Calling(function), tmp_path / "model", specs)
    oarlock.onnx.export(Calling(function), tmp_path / "model", specs)
    grown = [
        size if isinstance(own, int) and own > 0 else size + 83
        for own, size in zip(specs[0].shape, shapes[0], strict=True)
    ]
    for first in (
        shapes[0],
        (1, *grown[1:]) if is_free and len(grown) < 5 and "area" not in name else shapes[0],
    ):
        arrays = inputs_for([first, *shapes[1:]], "float32")
        expected = function(oarlock, *map(oarlock.to_tensor, arrays))
        feed = {f"x{at}": one for at, one in enumerate(arrays)}
        assert_close(oarlock.jit.load(tmp_path / "model")(*arrays), expected)
        assert_close(run_onnxruntime(tmp_path / "model.onnx", feed)[0], expected, 1e-4)
        assert_close(oarlock.onnx.load(tmp_path / "model.onnx")(*arrays), expected, 1e-4)


def test_values_worked_by_hand():
    x = oarlock.to_tensor([[[[0.0, 4.0]]]])
    assert F.interpolate(x, [1, 4]).flatten().tolist() == [0, 0, 4, 4]
    assert F.interpolate(x, [1, 4], mode="bilinear").flatten().tolist() == [0, 1, 3, 4]
    assert F.interpolate(x, [1, 4], mode="bilinear", align_mode=1).flatten().tolist() == [0, 2, 4, 4]
    assert nn.UpsamplingBilinear2D([1, 5])(x).flatten().tolist() == [0, 1, 2, 3, 4]
    weight = oarlock.to_tensor([[[[1.0, 2.0, 3.0]]]])
    spread = F.conv2d_transpose(x + 1, weight, stride=[1, 2], output_padding=[0, 1])
    assert spread.flatten().tolist() == [1, 2, 8, 10, 15, 0]


class UNet(nn.Layer):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2D(4, 8, 3, 2, 1), nn.Conv2DTranspose(8, 4, 3, 2, 1)
        self.grow = nn.Upsample(scale_factor=2, mode="bilinear")

    def forward(self, x):
        return self.grow(self.up(F.relu(self.down(x)), output_size=x.shape[2:]) + x)


def test_a_u_net_takes_odd_and_even_sizes_in_every_form(tmp_path, capsys):
    net, spec = UNet(), [static.InputSpec([None, 4, None, None], name="x")]
    oarlock.jit.save(net, tmp_path / "net", spec)
    oarlock.onnx.export(net, tmp_path / "net", spec)
    assert {"ConvTranspose", "Resize"} <= {
        node.op_type for node in onnx.load(tmp_path / "net.onnx").graph.node
    }
    traced, saved = oarlock.jit.to_static(net.forward, spec), oarlock.jit.load(tmp_path / "net")
    for x in (normal(2, 4, 7, 6), normal(1, 4, 4, 9)):
        expected = net(oarlock.to_tensor(x))
        for actual in (
            traced(oarlock.to_tensor(x)),
            saved(x),
            *run_onnxruntime(tmp_path / "net.onnx", {"x": x}),
        ):
            assert_close(actual, expected)
    assert oarlock.summary(net, (1, 4, 6, 6))["total_params"] == 2 * 4 * 8 * 9 + 8 + 4
    assert "Conv2DTranspose" in capsys.readouterr().out


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_mixed_precision_narrows_a_transposed_convolution(dtype):
    net, x = UNet(), oarlock.to_tensor(normal(2, 4, 7, 6))
    (expected,) = oarlock.grad(net(x).sum(), [net.up.weight])
    with oarlock.amp.auto_cast(dtype=dtype):
        narrow = net.up(net.down(x))
        assert narrow.dtype == net.grow(narrow).dtype == dtype
        loss = net(x).sum()
    loss.backward()
    assert_close(net.up.weight.grad, expected, 0.03)


def test_a_free_output_size_is_checked_in_each_run(tmp_path):
    layer = Calling(
        lambda p, x, like: F.conv1d_transpose(x, p.ones([1, 1, 2]), stride=2, output_size=like.shape[2:])
    )
    oarlock.jit.save(layer, tmp_path / "model", [static.InputSpec([1, 1, None])] * 2)
    model = oarlock.jit.load(tmp_path / "model")
    assert model(np.ones((1, 1, 2), "float32"), normal(1, 1, 5)).tolist() == [[[1, 1, 1, 1, 0]]]
    with pytest.raises(ValueError, match="output_size must be"):
        model(normal(1, 1, 2), normal(1, 1, 6))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: F.interpolate(x), "either size"),
        (lambda x: F.interpolate(x, [2, 2], 2), "either size"),
        (lambda x: F.interpolate(x, [2]), "one number or 2"),
        (lambda x: F.interpolate(x, scale_factor=0.1), r"the sizes \[0, 0\]"),
        (lambda x: F.interpolate(x, scale_factor=-1), "above 0"),
        (lambda x: F.interpolate(x, [2, 2], mode="linear"), "a tensor of 3 axes"),
        (lambda x: F.interpolate(x, [2, 2], align_corners=True), "not for 'nearest'"),
        (lambda x: F.interpolate(x[:, :, :0], [2, 2]), "axis 2 is empty"),
        (lambda x: F.conv2d_transpose(x, oarlock.ones([3, 2, 1, 1])), r"\[channels, outputs / groups"),
        (lambda x: F.conv2d_transpose(x, oarlock.ones([2, 2, 1, 1]), padding=2), "cuts away all"),
        (lambda x: nn.Conv2DTranspose(2, 2, 2, 2, output_padding=2)(x), "less than the stride"),
        (lambda x: nn.Conv2DTranspose(2, 2, 2, 2)(x, [8, 10]), r"output_size must be \[8, 8\]"),
        (lambda x: nn.Conv2DTranspose(2, 3, 2, groups=2), "must divide"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(oarlock.ones([1, 2, 4, 4]))
