"""Attention's gradient, dropout and 16-bit operands, against the formula differentiated op by op."""

from pathlib import Path

import numpy as np
import pytest

import oarlock
from helpers import (
    assert_as_on_numpy,
    assert_close,
    computing,
    kernels,
    leaf,
    normal,
    prepare,
    without_plugin,
)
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
    targets.host().instruction_sets,
    indirect=True,
)
@pytest.mark.slow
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
@pytest.mark.slow
def test_masks_that_hide_whole_rows(shape):
    mask = normal(*shape) > 0
    mask[:1] = False
    assert (check(*operands(2, 35, 40), mask) == FUSED) == (shape[-1] == 40)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("spoilt", range(4))
@pytest.mark.slow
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


@pytest.mark.parametrize(
    "how", [*(pytest.param(one, marks=pytest.mark.slow) for one in ("float32", "auto_cast")), "decorate"]
)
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
@pytest.mark.slow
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


SPELLINGS = {
    "plain": lambda q, k, mask: F.softmax(q @ k),
    "both scaled": lambda q, k, mask: F.softmax(mask + (q * 0.5) @ (k / 3)),
    "a factor first": lambda q, k, mask: F.softmax(
        0.3 * (0.5 * q).matmul(k.transpose([0, 1, 3, 2]), False, True)
    ),
    "filled and kept": lambda q, k, mask: F.softmax(
        oarlock.where(mask < 1, oarlock.where(mask > 0, -2.0, q @ k / 3), -3.0)
    ),
    "without NaN": lambda q, k, mask: oarlock.where((w := F.softmax(q @ k + mask)) != w, 0.0, w),
}


def check_spelled(weigh, mask, trained="qkv", also=lambda weights, mask: []):
    def function(q, k, v, grad, mask):
        named = {"q": q, "k": k, "v": v, "m": mask}
        for name in trained:
            named[name].stop_gradient = False
        weights = weigh(q.transpose([0, 2, 1, 3]), k.transpose([0, 2, 3, 1]), mask)
        result = (weights @ v.transpose([0, 2, 1, 3])).transpose([0, 2, 1, 3])
        return [
            result,
            *oarlock.grad(result, [named[name] for name in trained], [grad]),
            *also(weights, mask),
        ]

    plan = assert_as_on_numpy(function, *operands(2, 35, 40), mask)
    return [kernel for kernel in kernels(plan) if "attention" in kernel or "transp" in kernel]


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.slow
def test_a_gradient_that_is_spelled_out_is_found(spelling):
    assert check_spelled(SPELLINGS[spelling], normal(2, 1, 35, 40)) == FUSED


@pytest.mark.parametrize("trained", ["q", "kv"])
def test_only_some_of_its_operands_are_trained(trained):
    assert check_spelled(SPELLINGS["both scaled"], normal(40), trained) == FUSED


@pytest.mark.slow
def test_a_spelled_out_row_that_sees_nothing():
    mask = normal(2, 1, 35, 40)
    mask[1, 0, 3] = -np.inf
    assert check_spelled(SPELLINGS["without NaN"], mask) == FUSED


def test_it_is_left_alone_where_more_is_needed_of_the_scores():
    weigh, mask = SPELLINGS["both scaled"], normal(2, 3, 35, 40)
    assert FUSED[1] not in check_spelled(weigh, mask, "qkvm")
    assert FUSED[1] not in check_spelled(weigh, mask, also=lambda weights, mask: [weights])


@pytest.mark.parametrize("name", ["bert-dynamo", "bert-script", "gpt2-dynamo", "gpt2-script"])
@pytest.mark.slow
def test_an_imported_model_trains_on_the_fused_kernels(name):
    model = oarlock.onnx.load(Path(__file__).parents[2] / "data" / "onnx" / f"{name}.onnx").train()
    trained = [one for one in model.parameters() if not one.stop_gradient]

    def gradients(ids, mask):
        results = model(ids, mask)
        first = results if isinstance(results, oarlock.Tensor) else results[0]
        found = oarlock.grad((first * first.detach().sin()).sum(), trained, allow_unused=True)
        return [oarlock.concat([one.flatten() for one in found if one is not None])]

    ids = np.arange(18).reshape(2, 9)
    found = kernels(assert_as_on_numpy(gradients, ids, (ids < 15).astype("int64"), tolerance=1e-4))
    assert (found.count(FUSED[0]), found.count(FUSED[1]), found.count("native stacked product")) == (2, 2, 0)
