"""The shortcuts for recurring eager ops give the bits, errors and hook calls of the general path."""

import contextlib
import functools
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import api_cases
import oarlock
import op_cases
from helpers import assert_close, leaf, mlp, normal
from oarlock import nn
from oarlock._kernel.autograd import engine
from oarlock._kernel.ir import dispatch
from oarlock._ops.replay.recording import Recorder
from oarlock.extension import isolated
from oarlock.nn import functional as F

CASES = {name: (lambda _, *x, f=f: f(*x), shapes) for name, (f, _, shapes) in op_cases.CASES.items()}
CASES |= {f"api {name}": case for name, case in api_cases.CASES.items()}


def without_shortcuts(function):
    with isolated(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "run_unhooked", engine.Walk.run)
        patch.setattr(dispatch, "replayed_kernel", lambda *call: None)
        patch.setattr(dispatch, "shortcuts", defaultdict(lambda: dispatch.no_shortcut))
        return function()


def bits(arrays):
    return [(one.dtype, one.shape, one.tobytes()) for one in map(np.asarray, arrays)]


def assert_same_bits(function):
    expected = without_shortcuts(function)
    for _ in range(2):  # the first call records
        assert bits(function()) == bits(expected)


def test_every_function_gives_the_same_bits():
    def results():
        return {
            name: bits(op_cases.results_of(oarlock, function, op_cases.inputs_for(shapes, "float32")))
            for name, (function, shapes) in CASES.items()
        }

    expected = without_shortcuts(results)
    for _ in range(2):
        assert [name for name, found in results().items() if found != expected[name]] == []


def tangled(x, weight):
    """A shared weight, a residual, and an op with several results, of which the second time one is unused."""
    h = F.gelu(x @ weight)
    first, second = (h + F.layer_norm(h @ weight, 4).tanh() + x).split(2, -1)
    used, _ = (first * second).split(2, 0)
    return (used.sum() + first.mean() + (h * weight[0]).max()).reshape([1])


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_a_graph_that_branches_sums_in_the_same_order(dtype):
    def gradients():
        x, weight = leaf(normal(6, 4), dtype), leaf(normal(4, 4, seed=1), dtype)
        for _ in range(2):
            tangled(x, weight).backward()
        return x.grad, weight.grad

    assert_same_bits(gradients)


@pytest.mark.parametrize("hooked", range(4))
def test_the_engine_takes_over_at_a_hook(hooked):
    def outcome():
        x, weight, seen = leaf(normal(3, 3)), leaf(normal(3, 3, seed=1)), []
        first = (x @ weight).tanh()
        second = first @ weight + x
        tensor = (x, weight, first, second)[hooked]
        tensor.register_hook(lambda grad: seen.append(grad.numpy()) or grad * 2)
        (second * first).sum().backward()
        return x.grad, weight.grad, *seen

    assert_same_bits(outcome)


def test_a_usual_step_visits_no_op_in_the_engine(monkeypatch):
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU(), nn.Dropout(), nn.Linear(4, 3))

    def step():
        F.cross_entropy(model(oarlock.ones([2, 4])), oarlock.to_tensor([0, 1])).backward()

    step()
    monkeypatch.delattr(engine.Walk, "_visit")
    monkeypatch.delattr(dispatch, "decompose")
    model.clear_gradients(set_to_zero=False)
    step()
    assert all(one.grad is not None for one in model.parameters())


def test_an_edit_of_a_saved_value_is_refused_though_the_rule_has_been_replayed():
    x = leaf([1.0, 2.0])
    for edits in (False, False, True):
        factor = oarlock.to_tensor([3.0, 4.0])
        loss = (x * factor).exp().sum()
        if edits:
            factor.add_(factor)
            with pytest.raises(RuntimeError, match="multiply needs its input 1"):
                loss.backward()
        else:
            loss.backward()


def test_leaves_do_not_share_the_tensor_of_their_gradient():
    for _ in range(2):
        x, y = leaf(1.0), leaf(2.0)
        (x + y).backward()
        x.grad.scale_(5)
        assert (x.grad.item(), y.grad.item()) == (5, 1)


def test_a_leaf_that_is_frozen_after_the_forward_pass_gets_nothing():
    for frozen in (False, True):
        x, y = leaf(1.0), leaf(2.0)
        loss = x * y
        x.stop_gradient = frozen
        loss.backward()
        assert (x.grad is None, y.grad.item()) == (frozen, 1)


def test_a_table_gets_rows_only_where_it_is_a_leaf():
    table, ids = leaf(normal(5, 2)), oarlock.to_tensor([1, 3])
    for source in (table * 1, table):
        table.clear_grad(set_to_zero=False)
        F.embedding(ids, source, sparse=True).sum().backward()
        assert table.grad.is_selected_rows() == (source is table)


def test_a_kernel_that_is_added_between_the_passes_runs_in_the_backward():
    calls = []

    class Counting:
        @oarlock.hookimpl
        def oarlock_kernels(self, backend):
            @functools.wraps(backend.kernels["multiply"])
            def multiply(x, y):
                calls.append(None)
                return x * y

            return {"multiply": multiply}

    x = leaf([1.0, 2.0])
    x.exp().sum().backward()
    loss = x.exp().sum()
    with oarlock.use_plugin(Counting()):
        loss.backward()
        for _ in range(2):
            x.exp().sum().backward()
    assert len(calls) == 3


def test_a_replay_overflows_without_a_warning():
    for _ in range(2):
        x = leaf([0.0, 1e30])
        (x.log() + F.gelu(x * x)).sum().backward()
        assert not np.isfinite(x.grad.numpy()).any()


def test_a_known_call_still_refuses_what_is_no_tensor():
    x = oarlock.ones([2, 2])
    F.linear(x, x, x[0])
    with pytest.raises(TypeError, match="linear takes Tensors, not ndarray"):
        F.linear(x, x.numpy(), x[0])


def test_threads_share_replays():
    def gradient(seed):
        x = leaf(normal(5, 8, seed=seed))
        F.cross_entropy(model(x), oarlock.to_tensor([0, 1, 2, 0, seed % 3])).backward()
        return x.grad.numpy()

    model = mlp(8, 8, 3)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(gradient, range(100)))
    for seed, one in enumerate(found):
        assert_close(one, gradient(seed), 0)


def test_a_number_keeps_the_sign_of_its_zero():
    x = oarlock.ones([1])
    assert [np.signbit((x * zero).item()) for zero in (0.0, -0.0, 0, 0.0)] == [False, True, False, False]


@pytest.mark.parametrize(
    "function", [F.mse_loss, F.binary_cross_entropy_with_logits, lambda x, y: F.leaky_relu(x) * y]
)
def test_a_function_that_is_one_op_agrees_with_its_parts(function):
    def gradients(block):
        x, y = leaf([-200.0, -1.0, 0.0, 2.0, 200.0]), leaf([0.0, 1.0, 1.0, 0.25, 1.0])
        with block:
            loss = function(x, y).sum()
        loss.backward()
        return oarlock.concat([loss.reshape([1]), x.grad, y.grad])

    in_parts = oarlock.extension.converting_inputs(lambda op, inputs: inputs)
    np.testing.assert_allclose(gradients(contextlib.nullcontext()), gradients(in_parts), 1e-5, 1e-7)


@pytest.mark.parametrize(("name", "is_recorded"), [("plain", True), ("a=print(), b", False), ("if", False)])
def test_an_attributes_name_never_becomes_code(name, is_recorded):
    x, op = oarlock.ones([2]), oarlock.extension.ops.find_op("relu_grad")
    assert (Recorder("cpu").record(lambda: [op(x, x, **{name: 1})]) is not None) == is_recorded
