import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from oarlock.onnx import UnsupportedModelError, export, load

import oarlock
import op_cases
from api_cases import CASES, free_sizes
from helpers import assert_close, mlp, most_in_a_group, normal
from oarlock import nn
from oarlock.extension.ops import Op
from oarlock.incubate import asp
from oarlock.static import InputSpec
from onnx_helpers import EXPORTED, exported, feed_for, run_onnxruntime

OLDER = {f"op-{name}": (lambda p, *x, f=f: f(*x), shapes) for name, (f, _, shapes) in op_cases.CASES.items()}


class Calling(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("name", [*CASES, *OLDER])
def test_every_function_runs_in_onnxruntime_and_loads_again(name, path):
    function, shapes = (CASES | OLDER)[name]
    arrays, model = (
        op_cases.inputs_for(shapes, "float32"),
        Calling(lambda *inputs: function(oarlock, *inputs)),
    )
    specs = [
        InputSpec(shape)
        for shape in [free_sizes(name, shapes[0]) if name in CASES else shapes[0], *shapes[1:]]
    ]
    if name.startswith(("cumprod", "prod")):
        with pytest.raises(UnsupportedModelError, match="ONNX has no form of cumprod"):
            export(model, path, specs)
        return
    export(model, path, specs)
    onnx.checker.check_model(path, full_check=True)
    expected = model(*map(oarlock.to_tensor, arrays)).numpy()
    (result,) = run_onnxruntime(path, {f"input_{index}": array for index, array in enumerate(arrays)})
    assert result.dtype == expected.dtype
    assert_close(result, expected)
    assert_close(load(path)(*arrays), expected)


@pytest.mark.parametrize("name", EXPORTED)
def test_a_pruned_import_is_a_drop_in_replacement(name, path):
    model = load(exported(name))
    with warnings.catch_warnings(action="ignore"):  # of tied, narrow and unmultiplied weights
        masks = asp.prune_model(model)
    export(model, path)
    feed, graph = feed_for(name, 3), onnx.load(path).graph
    assert_close(run_onnxruntime(path, feed)[0], model(**feed))
    assert [value.name for value in (*graph.input, *graph.output)] == [*feed, "logits"]
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    assert masks
    assert all(np.array_equal(stored[key] != 0, mask) for key, mask in masks.items())
    again = load(path)
    assert_close(again(**feed), model(**feed))
    assert again.state_dict().keys() == model.state_dict().keys()


def test_a_layer_is_exported_in_eval_mode_with_its_pattern(tmp_path):
    model = nn.Sequential(mlp(8, 16, 4), nn.Dropout(0.5))
    asp.prune_model(model)
    export(model, tmp_path / "new" / "mlp", [InputSpec([None, 8], name="x")], opset_version=21)
    assert model.training
    assert_close(
        run_onnxruntime(tmp_path / "new" / "mlp.onnx", {"x": normal(5, 8)})[0],
        model.eval()(oarlock.to_tensor(normal(5, 8))),
    )

    loaded = load(tmp_path / "new" / "mlp").train()
    loaded(normal(5, 8)).sum().backward()
    oarlock.optimizer.SGD(0.1, parameters=loaded.parameters()).step()
    assert most_in_a_group(loaded.state_dict()["0.0.weight"]) == 2


def test_a_broken_pattern_is_not_exported(path):
    model = mlp(8, 4)
    asp.prune_model(model)
    model[0].weight.set_value(normal(8, 4))
    with pytest.raises(ValueError, match="was pruned to 2:4"):
        export(model, path, [InputSpec([None, 8])])
    assert not path.exists()


def test_large_weights_go_into_a_second_file(path, monkeypatch):
    monkeypatch.setattr("oarlock_onnx._files._LARGEST_INLINE_BYTES", 1000)
    model, x = mlp(32, 64, 16), normal(2, 32)
    export(model, path, [InputSpec([None, 32])])
    assert path.with_suffix(".onnx.data").stat().st_size == 4 * (32 * 64 + 64 * 16)
    assert_close(run_onnxruntime(path, {"input_0": x})[0], model(oarlock.to_tensor(x)))
    assert_close(load(path)(x), model(oarlock.to_tensor(x)))


def test_a_plugins_op_is_exported_as_its_parts(path, oarlock_plugins):
    halve = Op("halve", lambda x: x, decomposition=lambda x: x * oarlock.to_tensor([0.5]))
    opaque = Op("opaque", lambda x: x)

    class Plugin:
        @oarlock.hookimpl
        def oarlock_ops(self):
            return [halve, opaque]

        @oarlock.hookimpl
        def oarlock_kernels(self):
            return {"opaque": np.copy}

    oarlock_plugins.register(Plugin())
    export(Calling(lambda x: halve(x.flatten())), path, [InputSpec([None, None])])
    assert_close(run_onnxruntime(path, {"input_0": normal(2, 3)})[0], normal(2, 3).ravel() / 2)
    with pytest.raises(UnsupportedModelError, match="no form of opaque"):
        export(Calling(opaque), path, [InputSpec([None])])


@pytest.mark.parametrize(
    ("options", "message"), [({"opset_version": 11}, "from 18"), ({"fold": True}, "no config 'fold'")]
)
def test_bad_options(path, options, message):
    with pytest.raises(ValueError, match=message):
        export(mlp(4, 4), path, [InputSpec([None, 4])], **options)


def test_what_is_trained_survives(path):
    model = Calling(lambda x: model.body(x) * model.factor + oarlock.to_tensor([1.0, 2, 3, 4]))
    model.body = nn.Linear(4, 4, bias_attr=oarlock.ParamAttr(trainable=False))
    model.register_buffer("factor", oarlock.randn([4]))
    export(model, path, [InputSpec([None, 4])])
    state = {name: tensor.stop_gradient for name, tensor in load(path).state_dict().items()}
    assert state == {"body.weight": False, "body.bias": True, "factor": True}


def test_a_model_that_always_drops_out_is_exported(path):
    model = oarlock.jit.load(Path(__file__).parents[2] / "data" / "model-v2-dropout.oarlock")
    export(model, path)
    dropped, attended = run_onnxruntime(path, {"x": np.ones([100, 40, 1, 4], "float32")})
    assert set(np.unique(dropped)) == {0, 2}
    assert abs(dropped.mean() - 1) < 0.06
    assert abs(attended.mean() - 1) < 0.03 < attended.std()
