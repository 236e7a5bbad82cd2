"""Work on a GPU while the current device is still the CPU: what oarlock makes follows its operands."""

import numpy as np
import pytest

import oarlock
import op_cases
from api_cases import CASES
from helpers import assert_close, mlp, most_in_a_group, normal, paddle_results, run_as_plan
from oarlock import nn, static
from oarlock.incubate import asp


@pytest.fixture(autouse=True)
def _current_is_the_cpu(gpu):
    oarlock.set_device("cpu")


class OnTheGpu:
    """oarlock, for a script that puts every tensor that it makes itself on the GPU."""

    def __getattr__(self, name):
        member = getattr(oarlock, name)
        if name not in ("to_tensor", "arange", "full", "zeros", "ones", "eye", "linspace"):
            return member

        def make(*arguments, **options):
            with oarlock.device.device_guard("gpu"):
                return member(*arguments, **options)

        return make


def test_every_function_and_its_gradient():
    for name, (function, shapes) in CASES.items():
        results = op_cases.results_of(OnTheGpu(), function, op_cases.inputs_for(shapes, "float32"))
        actual = np.concatenate([one.ravel() for one in results])
        np.testing.assert_allclose(actual, paddle_results()[name], 1e-4, 1e-4, err_msg=name)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.filterwarnings("ignore:this pruned model runs on NumPy")  # a GPU machine may lack llvmlite
def test_a_model_moves_in_the_middle_of_training(traced):
    def train(devices):
        oarlock.seed(0)
        model, scaler = mlp(8, 8, 2), oarlock.amp.GradScaler()
        clip = nn.ClipGradByGlobalNorm(1)
        optimizer = asp.decorate(oarlock.optimizer.Adam(0.1, parameters=model.parameters(), grad_clip=clip))
        asp.prune_model(model)

        def step(x):
            scaler.scale(model(x).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.clear_grad(set_to_zero=False)

        run = oarlock.jit.to_static(step) if traced else step
        for device in devices:
            model.to(device)
            run(oarlock.to_tensor(normal(4, 8), place=device))
        return model.parameters()[0]

    moved = train(["cpu", "gpu", "gpu", "cpu", "gpu"])
    assert_close(moved, train(["cpu"] * 5), 1e-3)
    assert (moved.place.device, most_in_a_group(moved)) == ("gpu:0", 2)


def test_a_traced_layer_follows_its_weights_and_refuses_a_mixture():
    layer, x = oarlock.jit.to_static(nn.Linear(2, 1)), oarlock.ones([1, 2])
    layer(x)
    layer.to("gpu").weight.set_value(np.full((2, 1), 100, "float32"))
    (result := layer(x.cuda())).backward()
    assert (result.item(), result.place, layer.weight.grad.place) == (200, *[oarlock.CUDAPlace(0)] * 2)
    for mixture in (lambda: layer(x), lambda: oarlock.jit.to_static(oarlock.add)(x.cuda(), x)):
        with pytest.raises(ValueError, match="put them on one device"):
            mixture()


def test_a_saved_model_runs_where_it_is_put(tmp_path):
    model, x = mlp(8, 8, 8, 2).to("gpu"), normal(16, 8)
    asp.prune_model(model, mask_algo="wanda", calibration=[[x]], permute=True)
    oarlock.jit.save(model, tmp_path / "model", [static.InputSpec([None, 8])])
    expected, loaded = model(on_gpu := oarlock.to_tensor(x).cuda()), oarlock.jit.load(tmp_path / "model")
    with pytest.raises(ValueError, match="put them on one device"):
        loaded(on_gpu)
    assert_close(loaded.to("gpu")(on_gpu), expected)
    executor = static.Executor(oarlock.CUDAPlace(0))
    program, (name,), fetches = static.load_inference_model(tmp_path / "model", executor)
    assert_close(executor.run(program, {name: x}, fetches)[0], expected)


def test_a_loader_takes_tensors_to_its_place():
    data = oarlock.io.TensorDataset([oarlock.arange(4)])
    batches = [*oarlock.io.DataLoader(data, places=oarlock.CUDAPlace(0), batch_size=4)]
    oarlock.set_device("gpu")
    for (batch,) in [*batches, *oarlock.io.DataLoader(data, batch_size=4)]:
        assert (batch.place.device, batch.tolist()) == ("gpu:0", [0, 1, 2, 3])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_dropout_gives_the_cpus_bits(dtype):
    def dropping(x):
        x.stop_gradient = False
        y = nn.functional.dropout(nn.functional.dropout(x, 0.3), 0.5, axis=[0, 2])
        return [y, *oarlock.grad(y, [x])]

    x, results = oarlock.to_tensor(normal(5, 3, 21), dtype).numpy(), []
    for device in ("cpu", "gpu"):
        oarlock.set_device(device)
        for run in (lambda: dropping(oarlock.to_tensor(x)), lambda: run_as_plan(dropping, x)):
            oarlock.seed(2**64 - 5)
            results.append([np.asarray(one).tobytes() for one in run()])
    assert results == results[:1] * 4
