"""Attention's gradient, dropout and 16-bit operands, against the formula differentiated op by op."""

import numpy as np
import pytest

import oarlock
from helpers import assert_close, computing, kernels, leaf, normal, prepare, without_plugin
from oarlock import nn, static
from oarlock.extension.ops import find_op
from oarlock.nn import functional as F
from oarlock_native._codegen import targets

FUSED = ["native attention", "native attention's gradient"]


def spelled_out(q, k, v, mask=None, dropout_p=0.0, is_causal=False):
    dtype, (q, k, v) = q.dtype, (one.astype("float64").transpose([0, 2, 1, 3]) for one in (q, k, v))
    scores = q.matmul(k, transpose_y=True) * q.shape[-1] ** -0.5
    if is_causal:
        scores = oarlock.where(oarlock.ones(scores.shape[2:]).tril() > 0, scores, -np.inf)
    if mask is not None:  # in float32, where -1e9 swallows a score
        added = oarlock.where(mask, 0.0, -1e9) if mask.dtype == "bool" else mask
        scores = (scores.astype("float32") + added.astype("float32")).astype("float64")
    return (F.dropout(F.softmax(scores), dropout_p) @ v).transpose([0, 2, 1, 3]).astype(dtype)


def training(attend, **options):
    def function(q, k, v, grad, *mask):
        q.stop_gradient = k.stop_gradient = v.stop_gradient = False
        result = attend(q, k, v, *mask, **options)
        return [result, *oarlock.grad(result, [q, k, v], [grad])]

    return function


def operands(batch, queries, keys, depth=12, value_depth=None, groups=3):
    wide = value_depth or depth
    shapes = [(queries, 3, depth), (keys, groups, depth), (keys, groups, wide), (queries, 3, wide)]
    return [normal(batch, *shape, seed=seed) for seed, shape in enumerate(shapes)]


def check(*arrays, tolerance=1e-5, **options):
    """In a plan and eagerly. Returns the plan's kernels."""
    fused = training(F.scaled_dot_product_attention, **options)
    plan, feed = prepare(fused, *arrays)
    with without_plugin("native"):
        oarlock.seed(0)
        expected = training(spelled_out, **options)(*map(oarlock.to_tensor, arrays))
    for run in (lambda: plan(feed), lambda: fused(*map(oarlock.to_tensor, arrays))):
        oarlock.seed(0)
        for actual, wanted in zip(run(), expected, strict=True):
            assert actual.dtype == wanted.dtype
            assert_close(*(np.asarray(one).astype("float32") for one in (actual, wanted)), tolerance)
    return [kernel for kernel in kernels(plan) if "attention" in kernel or "product" in kernel]


@pytest.mark.parametrize(
    "instruction_set",
    [
        pytest.param(name, marks=[] if name == "avx2" else pytest.mark.slow)
        for name in targets.host().instruction_sets
    ],
    indirect=True,
)
def test_every_instruction_set(instruction_set):
    assert check(*operands(2, 70, 150, 21, 70), normal(2, 1, 70, 150), dropout_p=0.2) == FUSED


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (5, 70), (140, 5), (64, 64), (200, 300), (0, 3)])
def test_causal_with_dropout(queries, keys):
    assert check(*operands(2, queries, keys), is_causal=True, dropout_p=0.3) == FUSED


@pytest.mark.parametrize(("depth", "value_depth"), [(1, 1), (32, 48), (64, 64), (300, 17)])
def test_any_head_size(depth, value_depth):
    assert check(*operands(1, 9, 33, depth, value_depth)) == FUSED


def test_heads_that_share_their_keys():
    assert check(*operands(2, 70, 20, groups=1), dropout_p=0.3, is_causal=True) == FUSED


@pytest.mark.parametrize("shape", [(40,), (35, 40), (2, 1, 1, 40), (2, 3, 35, 40), (35, 1)])
def test_masks_that_hide_whole_rows(shape):
    mask = normal(*shape) > 0
    mask[:1] = False
    assert (check(*operands(2, 35, 40), mask) == FUSED) == (shape[-1] == 40)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("spoilt", range(4))
def test_what_is_not_finite_spreads_as_on_numpy(spoilt, causal):
    arrays = operands(1, 70, 80)
    arrays[spoilt][0, 66, 1, 3] = np.inf
    check(*arrays, is_causal=causal)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 2**-8), ("float16", 2**-10)])
def test_16_bits_need_no_pass_of_their_own(dtype, tolerance):
    arrays = [oarlock.to_tensor(one, dtype).numpy() for one in operands(2, 37, 21, 19)]
    assert check(*arrays, tolerance=tolerance) == FUSED
    plan, _ = prepare(training(F.scaled_dot_product_attention), *arrays)
    assert [kernel for kernel in kernels(plan) if "attention" in kernel or "transp" in kernel] == FUSED
    assert all(node.op.name != "cast" for step in plan.steps() for node in step.nodes)


@pytest.mark.parametrize("how", ["float32", "auto_cast", "decorate"])
def test_a_transformer_trains_on_the_fused_kernels(how):
    """One row of the mask hides everything, which must not become NaN in float16."""
    with static.program_guard(main := static.Program(), startup := static.Program()):
        layer, optimizer = nn.TransformerEncoderLayer(16, 2, 8), oarlock.optimizer.SGD(0.1)
        x, mask = static.data("x", [None, None, 16]), static.data("mask", [None, 1, 1, None], "bool")
        with oarlock.amp.auto_cast(how == "auto_cast"):
            loss = (layer(x, mask) * x).mean()
        (static.amp.decorate(optimizer) if how == "decorate" else optimizer).minimize(loss)
    static.Executor().run(startup)
    feed = {"x": normal(2, 5, 16), "mask": np.arange(10).reshape(2, 1, 1, 5) > 5}
    plan = static.Executor().prepare(main, feed, [loss])
    assert [
        one for one in kernels(plan) if "attention" in one or "stacked" in one or "transp" in one
    ] == FUSED
    assert np.isfinite([plan(feed)[0] for _ in range(2)]).all()
    testing = static.Executor().prepare(main.clone(for_test=True), feed, [loss])
    assert FUSED[0] in computing(testing)
    assert testing(feed) == testing(feed)


def test_no_value_has_a_size_for_queries_and_one_for_keys():
    with static.program_guard(main := static.Program()):
        q, k = static.data("q", [1, None, 1, 8]), static.data("k", [1, None, 1, 8])
        results = training(F.scaled_dot_product_attention, dropout_p=0.1, is_causal=True)(q, k, k * 3, q * 2)
    plan = static.Executor().prepare(main, ["q", "k"], results)
    shapes = [value.spec.shape for step in plan.steps() for node in step.nodes for value in node.outputs]
    assert max(sum(not isinstance(size, int) for size in shape) for shape in shapes) == 1


def test_a_trained_mask_and_the_second_derivative():
    def function(attend):
        q, k, v, _ = map(leaf, operands(2, 5, 7))
        mask = leaf(normal(3, 1, 7))
        oarlock.seed(0)
        found = []
        for own in (mask, mask.detach()):
            inputs = [q, k, v, own][: 3 + (own is mask)]
            first = oarlock.grad(attend(q, k, v, own, 0.2).square().sum(), inputs, create_graph=True)
            found += [*first, *oarlock.grad(sum(one.square().sum() for one in first), inputs)]
        return found

    for actual, expected in zip(function(F.scaled_dot_product_attention), function(spelled_out), strict=True):
        assert_close(actual, expected, 1e-4)


@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 5, 4), (7, 4), (3, 1, 7, 6)],
        [(1, 4), (7, 4), (7, 6), (2, 5, 7)],
        [(5, 4), (1, 4), (7, 6), (5, 7)],
    ],
)
def test_the_gradient_of_operands_that_broadcast(shapes):
    arrays = [normal(*shape).astype("float64") for shape in shapes]
    oarlock.testing.gradcheck(lambda *given: find_op("attention")(*given, scale=0.7), arrays, order=2)


def test_hooks_see_and_change_the_gradients_around_it():
    def function(q, k, v, grad, attend):
        q.stop_gradient = False
        (result := attend(inner := q * 2, k, v)).register_hook(lambda grad: grad * 3)
        inner.register_hook(lambda grad: grad + 1)
        return oarlock.grad(result, [q], [grad])

    arrays = operands(2, 9, 11)
    plan, feed = prepare(lambda *given: function(*given, F.scaled_dot_product_attention), *arrays)
    assert FUSED[1] in kernels(plan)
    assert_close(plan(feed)[0], function(*map(oarlock.to_tensor, arrays), spelled_out)[0])
