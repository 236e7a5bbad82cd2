"""Dropout's generator: its statistics, and the same bits however it runs."""

from pathlib import Path

import numpy as np
import pytest

import oarlock
from helpers import assert_close, kernels, leaf, normal, prepare, without_plugin
from oarlock import nn, static
from oarlock._kernel.plugins.backends import open_device
from oarlock.nn import functional as F


def mask(shape, p, seed=0):
    oarlock.seed(seed)
    return F.dropout(oarlock.ones(shape), p).numpy() != 0


def standardised(shape, p, seed=0):
    return (mask(shape, p, seed) - np.float32(1 - p)) / np.float32((p * (1 - p)) ** 0.5)


def assert_standard_normal(scores):
    scores = np.ravel(scores).astype("float64")
    assert abs(scores.mean()) < 4.5 / scores.size**0.5
    assert abs(scores.var() - 1) < 4.5 * (2 / scores.size) ** 0.5 + 0.01
    assert abs(scores).max() < 6.5


@pytest.mark.parametrize("p", [0.5, *(pytest.param(p, marks=pytest.mark.slow) for p in (0.1, 0.9))])
def test_the_elements_are_independent(p):
    """Each of these is a sum of 1024 products, which is normal only if their factors are independent."""
    z, upper = standardised([1024, 1024], p), np.triu_indices(256, 1)
    for lines in (z, z.T):
        assert_standard_normal(lines.sum(1) / 32)
        assert_standard_normal((lines[:256] @ lines[:256].T)[upper] / 32)
        assert_standard_normal((lines[:, 1:] * lines[:, :-1]).sum(1) / 32)
    corners = z[::2, ::2] * z[1::2, ::2] * z[::2, 1::2] * z[1::2, 1::2]  # of rectangles, whose words cancel
    assert abs(corners.sum(dtype="float64")) / 512 < 4.5
    assert_standard_normal((z * z.T)[:512, 512:].sum(1) / 512**0.5)


def test_draws_and_seeds_are_independent():
    first = standardised([512, 1024], 0.5)
    following = np.where(F.dropout(oarlock.ones([512, 1024]), 0.5).numpy(), 1, -1)
    for other in (following, standardised([512, 1024], 0.5, 1), standardised([512, 1024], 0.5, 2**63)):
        assert_standard_normal((first * other).sum(1) / 32)
        assert_standard_normal((first * other).sum(0) / 512**0.5)


@pytest.mark.parametrize("shape", [[1 << 20], [1 << 20, 1]])
@pytest.mark.parametrize("p", [1e-4, 0.3, 1 - 1e-4])
def test_the_share_that_is_dropped(shape, p):
    assert abs(standardised(shape, p).sum(dtype="float64")) / 1024 < 4.5


@pytest.mark.slow
def test_no_two_rows_have_the_same_mask():
    assert len(np.unique(np.packbits(mask([1 << 18, 64], 0.5), 1).view("uint64"))) == 1 << 18


def dropping(x):
    x.stop_gradient = False
    y = F.dropout(x, 0.3)
    drawn = oarlock.rand([2])  # on NumPy, between two compiled segments
    z = F.dropout(y, 0.6, axis=[0] if x.ndim else None, mode="downscale_in_infer")
    return [y, drawn, z, *oarlock.grad(z, [x], [x.detach()])]


@pytest.mark.parametrize(
    "dtype",
    ["float32", *(pytest.param(one, marks=pytest.mark.slow) for one in ("bfloat16", "float16", "float64"))],
)
@pytest.mark.parametrize("shape", [(), (37,), (3, 0), (5, 3, 21), (130, 257)])
def test_every_way_to_run_gives_the_same_bits(shape, dtype):
    x = oarlock.to_tensor(normal(*shape), dtype).numpy()

    def results(run):
        oarlock.seed(2**64 - 5)
        return [np.asarray(one).tobytes() for _ in range(2) for one in run()], oarlock.get_rng_state()

    def eagerly(function=dropping):
        return results(lambda: function(oarlock.to_tensor(x)))

    plan, feed = prepare(dropping, x)
    ways = [eagerly(), results(lambda: plan(feed)), eagerly(oarlock.jit.to_static(dropping))]
    with without_plugin("native"):
        assert ways == [eagerly()] * 3


def test_a_backend_needs_no_kernel_for_it():
    expected = mask([70, 33], 0.4, 7)
    with without_plugin("native"):
        for name in ("random_words", "hash_words", "dropout"):
            open_device("cpu").kernels.pop(f"oarlock.{name}")
        np.testing.assert_array_equal(mask([70, 33], 0.4, 7), expected)
        plan, feed = prepare(lambda x: [F.dropout(x, 0.4) != 0], np.ones([70, 33], "float32"))
        oarlock.seed(7)
        np.testing.assert_array_equal(plan(feed)[0], expected)


@pytest.mark.parametrize("axis", [None, [0, 1]])
def test_images_keep_their_mask_with_their_channels_last(axis):
    first, second = nn.Conv2D(3, 5, 3), nn.Conv2D(5, 2, 3)

    def function(x):
        y = second(F.dropout(first(x), 0.5, axis))
        return [y, *oarlock.grad(y.square().sum(), [first.weight])]

    plan, feed = prepare(function, x := normal(2, 3, 9, 8))
    oarlock.seed(1)
    planned = plan(feed)
    oarlock.seed(1)
    for actual, expected in zip(planned, function(oarlock.to_tensor(x)), strict=True):
        assert_close(actual, expected)


def test_the_second_derivative_and_what_is_not_finite():
    kept = mask([4, 50], 0.5)
    oarlock.seed(0)
    (first,) = oarlock.grad(F.dropout(x := leaf(normal(4, 50))).square().sum(), [x], create_graph=True)
    np.testing.assert_array_equal(oarlock.grad(first.sum(), [x])[0].numpy(), kept * 8)
    oarlock.seed(0)
    np.testing.assert_array_equal(F.dropout(oarlock.full([4, 50], np.inf)).numpy(), np.where(kept, np.inf, 0))


def test_free_sizes_stay_free():
    with static.program_guard(main := static.Program()):
        kept = F.dropout(static.data("x", [None, None]), 0.25) != 0
    for shape in ([3, 70], [1, 1], [40, 2]):
        expected = mask(shape, 0.25)
        oarlock.seed(0)
        (actual,) = static.Executor().run(main, {"x": np.ones(shape, "float32")}, [kept])
        np.testing.assert_array_equal(actual, expected)


def test_a_stored_model_that_drops_out_opens():
    """`F.dropout(x, 0.5)` and attention with dropout, both in training. It must never be made again."""
    model = oarlock.jit.load(Path(__file__).parents[1] / "data" / "model-v2-dropout.oarlock")
    oarlock.seed(0)
    dropped, attended = model(oarlock.ones([1, 4, 1, 4]))
    assert np.packbits(dropped.numpy() != 0).tolist() == [62, 83]
    assert attended.numpy()[0, :, 0, 0].tolist() == [1, 1, 1, 0.5]


def test_it_fuses_and_no_mask_is_stored():
    layers = nn.Sequential(nn.Linear(8, 40), nn.Dropout(0.5), nn.Linear(40, 8))
    plan, _ = prepare(lambda x: oarlock.grad(layers(x).square().sum(), layers.parameters()), normal(5, 8))
    hashing = [s.kernel for s in plan.steps() if any(n.op.name == "oarlock.hash_words" for n in s.nodes)]
    assert hashing == ["native dense product"] * 2
    assert "numpy" not in kernels(plan)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_after_a_relu_the_dropped_values_are_the_mask(dtype):
    def function(x, grad):
        x.stop_gradient = False
        dropped = F.dropout(F.relu(x.astype("float32")), 0.4)
        return [dropped.astype(dtype), *oarlock.grad(dropped, [x], [grad])]

    x = np.resize(np.array([1, -1, 0, 6e-8, 6e4, np.nan, np.inf], dtype), (9, 40))
    grad = np.resize(np.float32([2, -3, np.inf, np.nan, 5]), (9, 40))
    plan, feed = prepare(function, x, grad)
    assert sum(node.op.name == "oarlock.hash_words" for step in plan.steps() for node in step.nodes) == 1
    oarlock.seed(0)
    planned = plan(feed)
    oarlock.seed(0)
    for actual, expected in zip(planned, function(*map(oarlock.to_tensor, (x, grad))), strict=True):
        np.testing.assert_array_equal(actual, expected.numpy())
