"""A user's script, for `mypy --strict`. Each `type: ignore` marks a mistake that must be found."""

from typing import assert_type

import numpy as np
import oarlock.static.sparsity
from oarlock.incubate.asp import prune_model
from oarlock.runner import Context, Phase
from oarlock.startup import StartupBase

import oarlock as paddle
from oarlock import Tensor, nn
from oarlock.incubate import asp
from oarlock.static import sparsity
from oarlock_pytest.objects import HookRecorder


class Model(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(("body", nn.Linear(8, 8)), ("relu", nn.ReLU()))

    def forward(self, x: Tensor) -> Tensor:
        return paddle.tanh(self.layers(x), name="features").reshape([x.shape[0], -1]) * 2


class Strategy(StartupBase):
    def load(self, context: Context, phase: Phase) -> None:
        context.warm_start(phase, "checkpoints")


model = assert_type(paddle.jit.to_static(Model()), Model)
optimizer = assert_type(
    asp.decorate(paddle.optimizer.Adam(parameters=model.parameters())), paddle.optimizer.Adam
)
scaler = paddle.amp.GradScaler()


@paddle.jit.to_static
def step(x: Tensor, labels: Tensor) -> Tensor:
    with paddle.amp.auto_cast():
        loss = assert_type(nn.functional.cross_entropy(model(x), labels), Tensor)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    return loss


@paddle.jit.to_static(input_spec=[paddle.static.InputSpec([None, 8])])
@paddle.no_grad()
def predict(x: Tensor) -> Tensor:
    return (x @ x.T + 1).argmax(axis=1)


@paddle.no_grad
def clear(x: Tensor) -> None:
    x.zero_()


@paddle.hookimpl
def oarlock_gradient(grad: Tensor) -> Tensor:
    return grad.clip(-1, 1).astype(paddle.bfloat16)


def test_hooks(hook_recorder: HookRecorder) -> None:
    hook_recorder.assert_called("oarlock_gradient", times=1)


x = paddle.to_tensor(np.ones((2, 8), "float32"), stop_gradient=False)
for batch, labels in paddle.io.DataLoader(paddle.io.TensorDataset([x, x.argmax(1)]), batch_size=2):
    print(step(batch, labels).item(), x.grad.numpy(), x[0, :2].mean().item())
prune_model(model, keep=2, m=4)
assert_type(asp.calculate_density(x), float)
assert_type(sparsity.calculate_density(x), float)
assert_type(paddle.incubate.asp.calculate_density(x), float)
assert_type(oarlock.static.sparsity.calculate_density(x), float)
assert_type(paddle.onnx.load("model.onnx"), paddle.jit.TranslatedLayer)
assert_type(paddle.distributed.get_rank() + paddle.device.cuda.device_count(), int)
sparsity.decorate(paddle.static.amp.decorate(paddle.optimizer.SGD())).minimize(x.sum())
paddle.testing.assert_sparse(paddle.DataParallel(model))
paddle.save(model.layers.body.state_dict(), "state")

paddle.zeroes([1])  # type: ignore[attr-defined]
paddle.amp.GradScalar()  # type: ignore[attr-defined]
paddle.static.sparsity.prune_model(model, keep="2")  # type: ignore[arg-type]
x.sum(axes=1)  # type: ignore[call-overload]
