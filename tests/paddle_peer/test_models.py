"""Layers, optimizers, hooks and masks."""

import numpy as np
import pytest

import oarlock
from helpers import normal

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]


def model_of(p):
    return with_values(p.nn.Sequential(p.nn.Linear(10, 16), p.nn.ReLU(), p.nn.Linear(16, 4)))


def with_values(model):
    for index, parameter in enumerate(model.parameters()):
        if not parameter.stop_gradient:
            parameter.set_value(normal(*parameter.shape, seed=index) / 3)
    return model


def train(p, model, optimizer, inputs=lambda step: normal(6, 10, seed=step), after_step=lambda: None):
    for step in range(10):
        logits = model(p.to_tensor(inputs(step)))
        p.nn.CrossEntropyLoss()(logits, p.to_tensor([0, 3, -100, 1, 2, 2])).backward()
        optimizer.step()
        optimizer.clear_grad()
        after_step()
    return model.parameters()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", lambda p: {"weight_decay": 0.1}),
        (
            "SGD",
            lambda p: {"weight_decay": p.regularizer.L1Decay(0.1), "grad_clip": p.nn.ClipGradByValue(0.02)},
        ),
        ("SGD", lambda p: {"grad_clip": p.nn.ClipGradByNorm(0.3)}),
        ("Momentum", lambda p: {"weight_decay": 0.1, "grad_clip": p.nn.ClipGradByGlobalNorm(0.5)}),
        ("Momentum", lambda p: {"use_nesterov": True, "momentum": 0.5}),
        ("Adagrad", lambda p: {"initial_accumulator_value": 0.1, "epsilon": 0.01}),
        ("RMSProp", lambda p: {}),
        ("RMSProp", lambda p: {"centered": True, "momentum": 0.5, "rho": 0.8, "epsilon": 0.01}),
        ("Adam", lambda p: {}),
        ("Adam", lambda p: {"weight_decay": 0.1, "epsilon": 0.01, "beta1": 0.5}),
        ("Adam", lambda p: {"amsgrad": True, "beta2": 0.5}),
        ("AdamW", lambda p: {"weight_decay": 0.5, "apply_decay_param_fun": lambda name: ".w" in name}),
    ],
)
def test_optimizers(name, options, compare):
    def script(p):
        model = model_of(p)
        return train(p, model, getattr(p.optimizer, name)(0.01, parameters=model.parameters(), **options(p)))

    compare(script)


@pytest.mark.parametrize(
    ("name", "own"),
    [("SGD", {}), ("Momentum", {"momentum": 0.3}), ("Adam", {"beta1": 0.5}), ("AdamW", {"beta2": 0.8})],
)
def test_groups(name, own, compare):
    def script(p):
        model = model_of(p)
        groups = [
            {"params": model[0].parameters()},
            {"params": model[2].parameters(), "learning_rate": 0.2, "weight_decay": 0.3, **own},
        ]
        schedule, clip = p.optimizer.lr.StepDecay(0.05, 3, 0.5), p.nn.ClipGradByGlobalNorm(0.4)
        optimizer = getattr(p.optimizer, name)(schedule, parameters=groups, weight_decay=0.1, grad_clip=clip)
        return train(p, model, optimizer, after_step=schedule.step)

    compare(script)


def test_param_attr(compare):
    def script(p):
        first = p.nn.initializer.Assign(normal(10, 4))
        weight = p.ParamAttr(initializer=first, learning_rate=0.5, regularizer=p.regularizer.L1Decay(0.2))
        model = p.nn.Linear(10, 4, weight, p.ParamAttr(need_clip=False))
        return train(p, model, p.optimizer.SGD(0.1, model.parameters(), 0.3, p.nn.ClipGradByGlobalNorm(0.1)))

    compare(script)


@pytest.mark.parametrize("name", ["SGD", "Momentum", "Adagrad", "RMSProp", "Adam"])
@pytest.mark.parametrize("clips", [False, True])
def test_row_sparse_embeddings(name, clips, compare):
    """Three of Paddle's row-sparse rules disagree with its dense ones, and oarlock follows the dense."""

    def script(p):
        model = with_values(p.nn.Embedding(12, 4, sparse=p is oarlock or name in ("SGD", "Adagrad")))
        clip = p.nn.ClipGradByGlobalNorm(0.1) if clips else None
        optimizer = getattr(p.optimizer, name)(0.05, parameters=model.parameters(), grad_clip=clip)
        return train(p, model, optimizer, lambda step: np.random.default_rng(step).integers(0, 12, 6))

    compare(script)


def test_a_convolutional_network(compare):
    def script(p):
        nn = p.nn
        with p.utils.unique_name.guard():
            model = nn.Sequential(
                *(
                    nn.Conv2D(2, 4, 3, padding=1, padding_mode="reflect", bias_attr=False),
                    nn.BatchNorm2D(4),
                    nn.PReLU(4),
                ),
                *(
                    nn.MaxPool2D(2),
                    nn.Conv2D(4, 6, 2, groups=2),
                    nn.GroupNorm(2, 6),
                    nn.GELU(),
                    nn.AdaptiveAvgPool2D(2),
                ),
                *(
                    nn.Flatten(2),
                    nn.Conv1D(6, 3, 2),
                    nn.BatchNorm1D(3, 0.5),
                    nn.Flatten(),
                    nn.LayerNorm(9),
                    nn.Linear(9, 4),
                ),
            )
        optimizer = p.optimizer.Momentum(0.01, parameters=with_values(model).parameters())
        yield from train(p, model, optimizer, lambda step: normal(6, 2, 8, 8, seed=step))
        yield str([(key, one.name, one.stop_gradient) for key, one in model.state_dict().items()])
        model.eval()
        yield model(p.to_tensor(normal(3, 2, 8, 8)))
        yield list(p.summary(model, (1, 2, 8, 8)).values())

    compare(script, 1e-4)


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize("mask", [None, np.tri(5, dtype=bool), np.tri(5, dtype="int64"), normal(2, 1, 5, 5)])
def test_a_transformer(before, mask, compare):
    def script(p):
        with p.utils.unique_name.guard():
            layer = p.nn.TransformerEncoderLayer(8, 2, 12, 0.0, "gelu", normalize_before=before)
            model = with_values(p.nn.TransformerEncoder(layer, 2, p.nn.LayerNorm(8)))
        result = model(p.to_tensor(normal(2, 5, 8)), None if mask is None else p.to_tensor(mask))
        (result * p.to_tensor(normal(2, 5, 8, seed=1))).sum().backward()
        gradients = p.concat([one.grad.flatten() for one in model.parameters()])
        return [result, gradients, str([(key, one.name) for key, one in model.state_dict().items()])]

    compare(script, 1e-4)


def test_attention_with_weights_and_caches(compare):
    def script(p):
        attention = with_values(p.nn.MultiHeadAttention(8, 2, kdim=6, vdim=4, need_weights=True))
        query, key, value = (p.to_tensor(normal(2, *shape)) for shape in [(3, 8), (5, 6), (5, 4)])
        for cache in (attention.gen_cache(query), attention.gen_cache(key, value, attention.StaticCache)):
            for _ in range(2):
                result, weights, cache = attention(query, key, value, None, cache)
                yield from (result, weights, *cache)

    compare(script)


def test_py_layer_and_forward_hooks(compare):
    def script(p):
        class Scaled(p.autograd.PyLayer):
            @staticmethod
            def forward(ctx, x, y, factor=1):
                ctx.save_for_backward(x)
                return x * factor, x + y

            @staticmethod
            def backward(ctx, first, second):
                return first * ctx.saved_tensor()[0] + second, second * 7

        model, x = model_of(p), p.to_tensor(normal(2, 10), stop_gradient=False)
        model.register_forward_pre_hook(
            lambda layer, inputs: Scaled.apply(inputs[0], inputs[0] * 2, factor=3)[0]
        )
        model[0].register_forward_post_hook(lambda layer, inputs, output: output + inputs[0].sum())
        model(x).sum().backward()
        return [x.grad, *(one.grad for one in model.parameters())]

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


@pytest.mark.parametrize(("n", "m"), [(2, 4), (1, 4), (5, 8), (1, 3)])
def test_masks_of_convolutions_and_odd_sizes(n, m, compare):
    def script(p):
        layers = [p.nn.Conv2D(inputs, 8, 2) for inputs in (2, 9, 16)] + [
            p.nn.Linear(inputs, 3) for inputs in (5, 14)
        ]
        model = with_values(p.nn.Sequential(*layers))
        p.incubate.asp.prune_model(model, n, m, with_mask=False)
        return model.parameters()

    compare(script)
