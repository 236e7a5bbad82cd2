"""The same code with `oarlock` and with real `paddle`. Run by `make test-peers`."""

import numpy as np
import pytest

import oarlock
from helpers import assert_close, normal

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def compare():
    paddle = pytest.importorskip("paddle")

    def compare(script):
        ours, theirs = script(oarlock), script(paddle)
        for actual, expected in zip(ours, theirs, strict=True):
            assert np.asarray(actual).dtype == np.asarray(expected).dtype
            assert_close(actual, expected)

    return compare


def model_of(p):
    model = p.nn.Sequential(p.nn.Linear(10, 16), p.nn.ReLU(), p.nn.Linear(16, 4))
    for parameter in model.parameters():
        parameter.set_value(normal(*parameter.shape) / 3)
    return model


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"weight_decay": 0.1}),
        ("Momentum", {"weight_decay": 0.1}),
        ("Momentum", {"use_nesterov": True, "momentum": 0.5}),
        ("Adam", {}),
        ("Adam", {"weight_decay": 0.1, "epsilon": 0.01, "beta1": 0.5}),
    ],
)
def test_training(name, options, compare):
    def script(p):
        model = model_of(p)
        optimizer = getattr(p.optimizer, name)(learning_rate=0.01, parameters=model.parameters(), **options)
        for step in range(10):
            logits = model(p.to_tensor(normal(6, 10, seed=step)))
            p.nn.CrossEntropyLoss()(logits, p.to_tensor([0, 3, -100, 1, 2, 2])).backward()
            optimizer.step()
            optimizer.clear_grad()
        return [parameter.numpy() for parameter in model.parameters()]

    compare(script)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_losses(reduction, compare):
    def script(p):
        x, F = p.to_tensor(normal(3, 4)), p.nn.functional
        y = F.softmax(p.to_tensor(normal(3, 4, seed=1)))
        return [
            F.mse_loss(x, y, reduction=reduction),
            F.l1_loss(x, y, reduction=reduction),
            F.binary_cross_entropy_with_logits(x, y, reduction=reduction),
            F.cross_entropy(x, y, soft_label=True, reduction=reduction),
            F.cross_entropy(x, p.to_tensor([0, 3, 1]), reduction=reduction),
            F.cross_entropy(x, p.to_tensor([[0], [3], [1]]), ignore_index=3, reduction=reduction),
        ]

    compare(script)


def test_dtypes_and_shapes(compare):
    def script(p):
        whole, x = p.to_tensor([[1, 2], [4, 3]]), p.to_tensor(normal(2, 3, 4))
        results = [whole / whole, whole * 0.5, whole + 1, (whole > 1).sum(), whole.astype("int32").sum()]
        return [*results, x.argmax(), x.argmax(1, keepdim=True), x.reshape([0, -1]), x.unsqueeze([0, 2]), x.T]

    compare(script)


def test_gradients_at_ties(compare):
    def script(p):
        for function in (p.max, p.abs, p.nn.functional.relu, lambda x: p.maximum(x, p.ones([3]))):
            x = p.to_tensor([0.0, 1.0, 1.0], stop_gradient=False)
            function(x).backward()
            yield x.grad.numpy()

    compare(script)


def test_hooks(compare):
    def script(p):
        seen, x = [], p.to_tensor([1.0, 2.0], stop_gradient=False)
        h = x * x
        used, unused = h.split(2)
        h.register_hook(lambda grad: grad * 2)
        h.retain_grads()
        h.register_hook(lambda grad: grad + 1)
        for tensor in (unused, h, x):
            tensor.register_hook(lambda grad: seen.append(grad.numpy().copy()))
        for factor in (3, 5):
            (used * factor + h.sum()).backward(retain_graph=True)
            seen += [h.grad.numpy().copy(), x.grad.numpy().copy()]
        return [*seen, p.grad((h * h).sum(), x)[0], *seen[-1:], h.grad, x.grad]

    compare(script)


@pytest.mark.parametrize("algorithm", ["mask_1d", "mask_2d_greedy"])
def test_masks(algorithm, compare):
    """Paddle's `mask_2d_best` maximises the signed sum, so ours is checked by exhaustive search instead."""

    def script(p):
        model = model_of(p)
        p.incubate.asp.prune_model(model, mask_algo=algorithm, with_mask=False)
        return [parameter.numpy() for parameter in model.parameters()]

    compare(script)
