"""Schedulers, initializers, data, metrics and files."""

import numpy as np
import pytest

import oarlock
from helpers import assert_close, normal
from scheduler_cases import SCHEDULERS, rates

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("make", SCHEDULERS.values(), ids=SCHEDULERS)
def test_schedulers(make, compare):
    compare(lambda p: [rates(make(p.optimizer.lr))], 1e-12)


@pytest.mark.parametrize(
    "options",
    [{}, {"mode": "max", "cooldown": 2}, {"threshold_mode": "abs", "threshold": 0.5, "min_lr": 0.1}],
)
def test_reduce_on_plateau(options, compare):
    def script(p):
        scheduler = p.optimizer.lr.ReduceOnPlateau(1.0, factor=0.5, patience=1, **options)
        return [[scheduler.step(float(metric)) or scheduler() for metric in normal(20)]]

    compare(script, 1e-12)


@pytest.mark.parametrize("shape", [(600, 200), (100, 80, 3, 5)])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("XavierNormal", {}),
        ("XavierUniform", {"gain": 2.0, "fan_in": 5}),
        ("KaimingNormal", {"mode": "fan_out"}),
        ("KaimingUniform", {"nonlinearity": "leaky_relu", "negative_slope": 0.5}),
        ("TruncatedNormal", {"std": 0.02}),
        ("TruncatedNormal", {"mean": 1.0, "std": 2.0, "a": -1.0, "b": 3.0}),
        ("Uniform", {}),
        ("Orthogonal", {}),
    ],
)
def test_initializers_spread_alike(name, options, shape, compare):
    def script(p):
        p.seed(0)
        initializer = getattr(p.nn.initializer, name)(**options)
        values = p.create_parameter(shape, "float32", default_initializer=initializer).numpy()
        return [np.quantile(values, [0.02, 0.25, 0.75, 0.98])]

    compare(script, 0.03)


def test_default_initializers_spread_alike(compare):
    def script(p):
        p.seed(0)
        layers = [
            p.nn.Linear(300, 400),
            p.nn.Embedding(900, 100),
            p.nn.Conv2D(128, 256, 3, groups=2),
            p.nn.Conv1D(128, 256, 3),
        ]
        return [np.quantile(layer.weight.numpy(), [0.02, 0.25, 0.75, 0.98]) for layer in layers]

    compare(script, 0.03)


def test_data_loader(compare):
    def script(p):
        class Samples(p.io.Dataset):
            def __len__(self):
                return 7

            def __getitem__(self, index):
                return normal(3, seed=index), index, {"half": index / 2}

        for options in ({"batch_size": 3}, {"batch_size": 3, "drop_last": True}):
            loader = p.io.DataLoader(Samples(), **options)
            yield len(loader)
            for row, number, extra in loader():
                yield from (row, number, extra["half"])
        for batch in p.io.DataLoader(p.io.TensorDataset([p.arange(5), p.eye(5)]), batch_size=2):
            yield from batch

    compare(script)


def test_metrics(compare):
    def script(p):
        accuracy, others = (
            p.metric.Accuracy(topk=(1, 3)),
            [p.metric.Auc(), p.metric.Precision(), p.metric.Recall()],
        )
        for seed in range(3):
            labels = np.random.default_rng(seed).integers(0, 5, (40, 1))
            scores = 1 / (1 + np.exp(-normal(40, 1, seed=seed) - labels % 2))
            yield np.float64(
                accuracy.update(accuracy.compute(p.to_tensor(normal(40, 5, seed=seed)), p.to_tensor(labels)))
            )
            others[0].update(np.hstack([1 - scores, scores]).astype("float32"), labels % 2)
            for metric in others[1:]:
                metric.update(scores, labels % 2)
        yield from (np.float64(metric.accumulate()) for metric in (accuracy, *others))
        yield str(accuracy.name())

    compare(script)


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_loads_what_paddle_saves(protocol, paddle, tmp_path):
    def build(p):
        return p.nn.Sequential(p.nn.Conv2D(2, 4, 3), p.nn.BatchNorm2D(4), p.nn.Flatten(), p.nn.Linear(16, 3))

    theirs, ours, x, path = (
        build(paddle),
        build(oarlock),
        normal(5, 2, 4, 4),
        str(tmp_path / "model.pdparams"),
    )
    theirs(paddle.to_tensor(x))
    theirs.eval()
    paddle.save(theirs.state_dict(), path, protocol)
    assert ours.eval().set_state_dict(oarlock.load(path)) == ([], [])
    assert_close(ours(oarlock.to_tensor(x)), theirs(paddle.to_tensor(x)).numpy())

    paddle.save(
        {"model": theirs.state_dict(), "epoch": 3, "half": [paddle.to_tensor([1.5], "bfloat16")]},
        path,
        protocol,
    )
    nested = oarlock.load(path)
    assert (nested["epoch"], nested["half"][0].dtype, nested["half"][0].item()) == (3, "bfloat16", 1.5)
    assert ours.set_state_dict(nested["model"]) == ([], [])


def test_shuffles_that_oarlock_has_no_seed_for(compare):
    def script(p):
        np.random.seed(0)  # noqa: NPY002
        yield list(p.io.RandomSampler(range(8)))
        for ranks, drops in ((1, False), (3, False), (3, True)):
            sampler = p.io.DistributedBatchSampler(range(14), 2, ranks, ranks - 1, True, drops)
            yield from (*sampler, *sampler, len(sampler))

    with oarlock.extension.isolated():
        compare(script)


def test_a_global_initializer(compare):
    def script(p):
        p.nn.initializer.set_global_initializer(p.nn.initializer.Constant(2), p.nn.initializer.Constant(3))
        layers = [p.nn.Conv1D(1, 1, 1), p.nn.Embedding(1, 1), p.nn.BatchNorm1D(1), p.nn.LayerNorm(1)]
        p.nn.initializer.set_global_initializer(None)
        return [[parameter.item() for layer in layers for parameter in layer.parameters()]]

    compare(script)
