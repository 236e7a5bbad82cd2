"""An eager step that runs as a plan does what the op-by-op step does, whatever changes between steps."""

import copy
import gc
import itertools
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import oarlock
from helpers import assert_close, mlp, normal, without_plugin
from oarlock import nn, optimizer
from oarlock._kernel.executor import eager_plans
from oarlock.extension.devices import storage_of
from oarlock.extension.training import only_if

RULES = {
    "sgd": lambda **options: optimizer.SGD(0.1, weight_decay=oarlock.regularizer.L1Decay(0.01), **options),
    "momentum": lambda **options: optimizer.Momentum(0.1, use_nesterov=True, weight_decay=0.1, **options),
    "adagrad": lambda **options: optimizer.Adagrad(0.1, **options),
    "rmsprop": lambda **options: optimizer.RMSProp(0.01, centered=True, momentum=0.5, **options),
    "adam": lambda **options: optimizer.Adam(0.01, amsgrad=True, **options),
    "adamw": lambda **options: optimizer.AdamW(0.01, grad_clip=nn.ClipGradByGlobalNorm(0.1), **options),
}


@pytest.fixture
def plans(monkeypatch):
    """Every plan that has been asked for, with `None` for a refusal."""
    made, compile_function = [], eager_plans._compile
    monkeypatch.setattr(
        eager_plans, "_compile", lambda *request: made.append(compile_function(*request)) or made[-1]
    )
    return made


def loss_of(model):
    return model(oarlock.to_tensor(normal(5, 8), model[0].weight.dtype)).square().mean()


def train(model, rule, steps=2):
    for _ in range(steps):
        loss_of(model).backward()
        rule.step()
        rule.clear_grad()


def assert_as_unplanned(scenario, make=RULES["adam"]):
    def outcome():
        oarlock.seed(0)
        model = mlp(8, 8, 3)
        rule = make(parameters=model.parameters())
        train(model, rule)
        model, rule = scenario(model, rule) or (model, rule)
        train(model, rule)
        state = [one for one in rule.state_dict().values() if isinstance(one, oarlock.Tensor)]
        return [one.numpy() for one in model.parameters() + state]

    with without_plugin("native"):
        expected = outcome()
    for got, want in zip(outcome(), expected, strict=True):
        assert_close(got, want)


@pytest.mark.parametrize("make", RULES.values(), ids=RULES)
def test_each_rule_is_planned_once(make, plans):
    assert_as_unplanned(lambda model, rule: rule.set_lr(0.03), make)
    assert [plan is not None for plan in plans] == [False, True]


def test_each_of_many_groups_is_planned_once(plans):
    model = mlp(*[8] * 8)
    train(model, optimizer.Adam(parameters=[{"params": [one]} for one in model.parameters()]), steps=40)
    assert [plan is not None for plan in plans] == [True] * 14


def test_a_dropped_model_is_freed_without_the_cycle_collector():
    model = mlp(8, 8, 3)
    gc.disable()
    try:
        train(model, optimizer.Adam(parameters=model.parameters()))
        weight = weakref.ref(storage_of(model[0].weight))
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_an_update_that_a_built_in_rule_reaches_through_super_is_not_frozen():
    class Scaled(optimizer.Adam):
        scale = 0.0

        def update(self, parameter, grad, rate, state, options):
            return super().update(parameter, grad, rate * self.scale, state, options)

    class ScaledW(optimizer.AdamW, Scaled):
        pass

    assert_as_unplanned(lambda model, rule: setattr(rule, "scale", 1.0), ScaledW)


def follow_scheduler(model, rule):
    rule.set_lr_scheduler(scheduler := optimizer.lr.ExponentialDecay(0.1, 0.5))
    train(model, rule)
    scheduler.step()


def go_back(model, rule):
    weights, state = copy.deepcopy((model.state_dict(), rule.state_dict()))
    train(model, rule)
    model.set_state_dict(weights)
    rule.set_state_dict(state)


def freeze(model, rule):
    model[0].weight.trainable = False
    train(model, rule)
    model[0].weight.trainable, model[2].bias.trainable = True, False


def change_options(model, rule):
    model[0].weight.optimize_attr["learning_rate"] = 3.0
    train(model, rule)
    model[2].weight.regularizer = oarlock.regularizer.L2Decay(0.5)
    train(model, rule)
    model[2].weight.regularizer = oarlock.regularizer.L1Decay(0.5)


def regularize_with_state(model, rule):
    counter = itertools.count()
    model[0].weight.regularizer = lambda weight: weight * next(counter)


def prune(model, rule):
    oarlock.incubate.asp.decorate(rule)
    oarlock.incubate.asp.prune_model(model)


def scale_losses(model, rule):
    scaler = oarlock.amp.GradScaler(init_loss_scaling=8.0)
    for factor in (1, np.inf, 1):
        scaler.scale(loss_of(model) * factor).backward()
        scaler.step(rule)
        scaler.update()
        rule.clear_grad()


def skip(model, rule):
    with only_if(oarlock.to_tensor(False)):
        train(model, rule)


def copied(model, rule):
    twins = copy.deepcopy((model, rule))
    train(model, rule)
    return twins


def step_in_threads(model, rule):
    twins = [copy.deepcopy((model, rule)) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda twin: train(*twin, steps=10), twins))
        pool.submit(train, model, rule).result()
    assert all(np.array_equal(twin[0].weight, twins[0][0][0].weight) for twin, _ in twins)
    return twins[0]


def pickled(model, rule):
    return pickle.loads(pickle.dumps((model, rule)))


CHANGES = [follow_scheduler, go_back, freeze, change_options, regularize_with_state, prune, scale_losses]


@pytest.mark.parametrize("scenario", [*CHANGES, skip, copied, pickled, step_in_threads])
def test_a_plan_is_never_stale(scenario):
    assert_as_unplanned(scenario)


def test_a_function_that_chooses_options_is_asked_on_every_step():
    ratios = {"now": 1.0}

    def make(**options):
        ratios["now"] = 1.0
        return optimizer.AdamW(0.01, lr_ratio=lambda _: ratios["now"], **options)

    def stop(model, rule):
        ratios["now"], before = 0.0, model[0].weight.numpy()
        train(model, rule)
        assert np.array_equal(model[0].weight, before)

    assert_as_unplanned(stop, make)


def test_a_step_follows_options_that_change_between_steps():
    model = mlp(8, 3)
    train(model, rule := optimizer.SGD(0.1, model.parameters()), 3)
    weight, before = model[0].weight, model[0].weight.numpy()
    weight.optimize_attr["learning_rate"] = 0.0
    train(model, rule)
    assert np.array_equal(weight, before)
    weight.optimize_attr["learning_rate"], weight.regularizer = 1.0, oarlock.regularizer.L2Decay(5.0)
    rule.step()  # with gradients of zero
    assert_close(weight, before / 2)


def test_a_parameter_may_change_its_dtype():
    assert_as_unplanned(lambda model, rule: (model.to(dtype="float64"), rule), RULES["sgd"])


def test_a_subclass_runs_its_own_rule_on_every_step(plans):
    class Counting(optimizer.SGD):
        calls = 0

        def update(self, parameter, grad, rate, state, options):
            self.calls += 1
            return super().update(parameter, grad, rate, state, options)

    model = mlp(8, 3)
    train(model, rule := Counting(parameters=model.parameters()), 3)
    assert (rule.calls, plans) == (6, [])


def test_a_plugins_kernel_takes_effect_at_once():
    class Stuck:
        @oarlock.hookimpl
        def oarlock_kernels(self):
            return {"subtract": lambda x, y: x + 0 * y}

    model = mlp(8, 3)
    train(model, rule := optimizer.SGD(0.1, model.parameters()))
    before = model[0].weight.numpy()
    with oarlock.use_plugin(Stuck()):
        train(model, rule)
    assert np.array_equal(model[0].weight, before)


def test_what_shares_the_old_values_keeps_them():
    model = mlp(8, 3)
    train(model, rule := optimizer.SGD(0.1, model.parameters()))
    weight, loss = model[0].weight, (model[0].weight * model[0].weight).sum()
    before, version = weight.numpy(), storage_of(weight).version
    sharers = [
        copy.deepcopy(weight),
        weight.broadcast_to([8, 3]),
        oarlock.assign(weight.detach(), oarlock.ones([8, 3])),
    ]
    train(model, rule)
    assert not np.array_equal(weight, before)
    assert all(np.array_equal(one, before) for one in sharers)
    assert storage_of(weight).version > version
    with pytest.raises(RuntimeError, match="edited in place"):
        loss.backward()


def test_options_that_keep_changing_stop_being_planned(plans):
    def drift(model, rule):
        for step in range(30):
            model[0].weight.optimize_attr["learning_rate"] = 1 / (step + 2)
            train(model, rule, 1)
        assert len(plans) == 4
        train(model, rule, 20)
        assert len(plans) == 5
        plans.clear()

    assert_as_unplanned(drift, RULES["momentum"])
