"""Values and gradients. Run as a script, this records Paddle's for the tests that run without it."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import oarlock
from api_cases import CASES
from helpers import assert_close, normal
from op_cases import inputs_for, results_of
from scheduler_cases import SCHEDULERS, rates

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize(("function", "shapes"), CASES.values(), ids=CASES)
def test_value_and_gradients(function, shapes, compare):
    compare(lambda p: results_of(p, function, inputs_for(shapes, "float32")))


@pytest.mark.parametrize(
    "expression",
    """
    i // 2; -i // 2; i % 3; i**2; 2**i; i**0.5; i.sqrt(); i.floor(); i.sign(); i.clip(2, 3); i.prod()
    i.cumsum(0); i.astype("int32").cumsum(); i.min(); i.argmin(0); b * b; b + b; b + 1; b * 1.0; b.any(0)
    b.all(); x + p.to_tensor(2); i + p.to_tensor(0.5); x * p.to_tensor(2.0, "float64"); x + np.ones(4)
    x + x.astype("float16"); p.arange(5); p.arange(1, 8, 3, "int32"); p.arange(0, 1, 0.3)
    p.arange(5, 0, -2); p.linspace(0, 1, 5); p.eye(2, 3); p.full([2], True); p.full([2], 3)
    p.full_like(i, 7); p.where(b, 1, 0); p.shape(x); p.numel(x); p.count_nonzero(i - 1)
    p.round(p.to_tensor([0.5, 1.5, 2.5, -0.5, -1.5])); p.round(x, 1); x // 0.7
    p.isfinite(x / (i[0, 0] - 1)); p.isclose(x, x + 1e-7); p.allclose(x, x + 1); p.equal_all(i, i)
    p.logical_xor(i - 1, i - 2); p.isnan(x.sqrt()); x.argsort(0); i.argsort(descending=True, stable=True)
    x.topk(2, 0)[1]; p.nonzero(b); p.where(b)[1]; x.argmax(0, dtype="int32")
    p.concat(p.unique(p.to_tensor([3, 1, 3, 2, 1]), True, True, True))
    p.repeat_interleave(x, p.to_tensor([2, 0, 1]), 0); p.nn.functional.one_hot(i, 5)
    p.metric.accuracy(x, p.to_tensor([[0], [1], [3]]), 2); x[p.to_tensor(1)]
    x[:, p.to_tensor([True, False] * 2)]; p.uniform([2000]).min() >= 0; p.randint(3, 4, [2])
    p.randperm(4).sort(); p.bernoulli(p.ones([2])); p.multinomial(p.eye(3))
    p.to_tensor([np.ones(3)] * 2); p.to_tensor([np.int32(1)]); p.Tensor([1, 2]); np.mean(x); x.to("float64")
    f"{i.sum() / 2} {x.shape == (3, 4)} {list((1,) + x.shape[1:])} {x.shape.numel()}"
    p.nn.functional.one_hot(i); p.nn.functional.sequence_mask(i); x[p.to_tensor(1), [0, 2]]
    p.to_tensor([np.ones(2, "int32")]); p.to_tensor([x[0].astype("float64")] * 2)
    """.replace("\n", ";").strip("; ").split(";"),
)  # fmt: skip
def test_dtypes_and_whole_numbers(expression, compare):
    def script(p):
        i, x = p.to_tensor([[1, 2], [4, 2]]), p.to_tensor(normal(3, 4))
        return [eval(expression.strip(), {"p": p, "np": np, "i": i, "x": x, "b": i > 1})]

    compare(script)


def test_gradients_at_ties(compare):
    def script(p):
        F = p.nn.functional
        functions = [p.max, p.min, p.abs, F.relu, F.leaky_relu, F.hardtanh, F.softplus, F.elu]
        functions += [
            lambda x: p.cumprod(x, 0),
            lambda x: p.maximum(x, p.ones([4])),
            lambda x: p.clip(x, 0, 1),
        ]
        functions += [lambda x: F.max_pool2d(x.reshape([1, 1, 2, 2]), 2), lambda x: (x * 0).norm()]
        for function in functions:
            x = p.to_tensor([0.5, 0.0, 1.0, 1.0], stop_gradient=False)
            function(x).backward()
            yield x.grad

    compare(script)


def test_edits_reach_through_views(compare):
    def script(p):
        x = p.zeros([2, 3])
        x[0][1] = 5
        x.reshape([6])[4:].fill_(2)
        x.transpose([1, 0])[0].add_(p.ones([2]))
        x[[1]].fill_(9)
        return [x]

    compare(script)


def test_dlpack_both_ways(paddle):
    values = normal(2, 3)
    assert_close(oarlock.from_dlpack(paddle.to_tensor(values)), values, 0)
    assert_close(paddle.from_dlpack(oarlock.to_tensor(values)).numpy(), values, 0)


if __name__ == "__main__":
    import paddle as real

    recorded = {
        name: np.concatenate(
            [one.ravel() for one in results_of(real, function, inputs_for(shapes, "float32"))]
        )
        for name, (function, shapes) in CASES.items()
    }
    for name, make in SCHEDULERS.items():
        recorded[f"scheduler {name}"] = np.array(rates(make(real.optimizer.lr)))
    safetensors.numpy.save_file(recorded, Path(__file__).parents[1] / "data" / "paddle-results.safetensors")
