"""When a trace stands for a `to_static` function, and what happens when its Python runs instead."""

import argparse
import collections
import dataclasses
import enum
import functools
import logging
import math
import os
import pathlib
import threading
import time

import numpy as np
import pytest

import oarlock
from helpers import assert_close, leaf, mlp, normal
from oarlock import nn, optimizer
from oarlock._model.jit.batch import Batch
from oarlock.incubate import asp
from oarlock.jit import to_static
from oarlock.static import InputSpec

F = nn.functional


def rows(seed=0, count=6):
    return oarlock.to_tensor(normal(count, 8, seed=seed))


class Mode(enum.Enum):
    SUM, MEAN = range(2)


@dataclasses.dataclass(frozen=True)
class Config:
    scale: float = 0.5
    mode: Mode = Mode.MEAN
    folder: pathlib.Path = pathlib.Path("runs")


Pair = collections.namedtuple("Pair", "loss hidden")


class Ordinary(nn.Layer):
    """A model as people write them, with attributes that its forward has no use for."""

    def __init__(self):
        super().__init__()
        self.config, self.logger, self.history = Config(), logging.getLogger("model"), []
        self.blocks, self.norm = nn.LayerList([nn.Linear(8, 8) for _ in range(3)]), nn.BatchNorm1D(8)
        self.register_buffer("offset", oarlock.arange(8).astype("float32").unsqueeze(0))

    def report(self):
        self.logger.info("%s", time.time())

    def forward(self, x):
        if x.ndim != 2:
            raise ValueError(f"expected rows, not {x.shape}")
        outputs = []
        for index, block in enumerate(self.blocks[1:]):
            x = nn.ReLU()(block(x)) / math.sqrt(index + 1) + self.offset * np.sqrt(self.config.scale)
            outputs.append(x)
        x = self.norm(oarlock.concat(outputs)) if hasattr(self, "norm") else x
        return x.mean() if self.config.mode is Mode.MEAN else x.sum(), x


def test_an_ordinary_step_is_traced_once_and_its_python_does_not_run_again(monkeypatch):
    model, args = Ordinary(), argparse.Namespace(weight=2.0, output=pathlib.Path("out"), epoch=0)

    class Halving(optimizer.lr.LRScheduler):
        def get_lr(self):
            return self.base_lr * 0.5**self.last_epoch

    schedule, scaler = Halving(0.1), oarlock.amp.GradScaler()
    own = asp.decorate(optimizer.AdamW(schedule, parameters=model.parameters()))

    @to_static
    def step(batch):
        with oarlock.amp.auto_cast(dtype="bfloat16"):
            loss, hidden = model(batch["x"])
        scaler.scale(loss * args.weight).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.minimize(own)
        own.clear_grad()
        schedule.step()
        return Pair(loss, hidden)

    step({"x": rows()})
    assert step.rerun_reason is None
    monkeypatch.setattr("oarlock._kernel.ir.dispatch._record", None)
    for args.epoch in range(5):
        model.history.append(step({"x": rows(args.epoch)}).loss.item())
        assert (step.rerun_reason, step.trace_count) == (None, 1)
    assert schedule.last_epoch == 6


@functools.lru_cache
def cached(size):
    return oarlock.ones([size])


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * np.random.default_rng(0).random(), "uses np.random.default_rng"),
        (lambda x: print(end="") or x * 2, "uses print"),
        (lambda x: x * bool(time.time()), "uses time.time"),
        (lambda x: x * cached(8), "uses cached"),
        (lambda x: x * oarlock.in_dynamic_mode(), "uses oarlock.in_dynamic_mode"),
        (lambda x: nn.Linear(8, 2)(x), "makes a parameter"),
        (lambda x: x * x.max().item(), r"reads the values of max_0 \(test_python_state.py:\d+\)"),
    ],
)
def test_the_plan_says_why_the_python_runs(function, reason):
    static = to_static(function)
    for seed in range(2):
        oarlock.seed(seed)
        expected = function(rows())
        oarlock.seed(seed)
        assert_close(static(rows()), expected)
    assert static.rerun_reason in str(static.plan())
    with pytest.raises(LookupError, match=reason):
        raise LookupError(static.rerun_reason)


def test_an_exception_that_only_a_trace_raises_is_not_caught():
    def function(x):
        try:
            return x * float(x.sum())
        except TypeError:
            return x

    assert_close(to_static(function)(rows()), function(rows()))


def test_an_ops_error_is_raised_where_the_function_catches_it():
    def function(index):
        try:
            row = rows()[index]
        except IndexError:
            row = oarlock.zeros([1, 8])
        return (row * 2 + 1).sum()

    static = to_static(function)
    for index in map(oarlock.to_tensor, ([1], [9], [2])):
        assert_close(static(index), function(index))


@pytest.mark.parametrize(
    "read",
    [
        lambda box, x: box.size(),
        lambda box, x: float("{0.rate}".format(box)),  # noqa: UP030, UP032
        lambda box, x: len(f"{box}"),
        lambda box, x: len(x.name),
    ],
)
def test_what_is_read_without_being_named_is_followed(read):
    class Box(argparse.Namespace):
        def size(self):
            return 1

    class Crate(Box):
        def size(self):
            return 2

    box, x = Box(rate=1), oarlock.ones([])
    function = to_static(lambda x: x * read(box, x))
    for owner, name, value in [
        (box, "rate", 20),
        (box, "__class__", Crate),
        (box, "__dict__", {"rate": 300, "size": lambda: 3}),
        (x, "name", "a" * 30),
    ]:
        function(x)
        setattr(owner, name, value)
        assert function(x).item() == read(box, x)


def test_a_scheduler_that_changes_other_state_steps_in_its_turn():
    class Halving(optimizer.lr.LRScheduler):
        def get_lr(self):
            self.factor = 0.5**self.last_epoch
            return self.base_lr * self.factor

    schedule = Halving()
    function = to_static(lambda x: schedule.step() or x * schedule.factor)
    assert [function(oarlock.ones([])).item() for _ in range(3)] == [0.5, 0.25, 0.125]


def test_a_users_object_that_only_oarlock_calls_is_followed():
    class EveryOther:
        def __init__(self, inner):
            self.inner, self.count = inner, 0

        def step(self):
            self.count += 1
            if self.count % 2 == 0:
                self.inner.apply_gradients(self.inner.gradients())

    weight, scaler = leaf([0.0]), oarlock.amp.GradScaler(enable=False)
    wrapper = EveryOther(optimizer.SGD(1.0, [weight]))
    function = to_static(lambda: ((weight * 1).backward(), scaler.minimize(wrapper), weight.clear_grad()))
    for _ in range(4):
        function()
    assert weight.item() == -2


def test_the_environment_and_replaced_methods_are_followed(monkeypatch):
    layer = nn.ReLU()
    function = to_static(lambda x: layer(x) * float(os.environ["SCALE"]))
    for scale, forward in ((1, nn.ReLU.forward), (2, nn.ReLU.forward), (2, lambda self, x: -x)):
        monkeypatch.setenv("SCALE", str(scale))
        monkeypatch.setattr(nn.ReLU, "forward", forward)
        assert_close(function(rows()), layer(rows()) * scale)


def test_a_plugins_step_hook_runs_on_every_step_if_it_has_state():
    class Counting:
        count = 0

        @oarlock.hookimpl
        def oarlock_optimizer_step(self, parameters):
            self.count += 1
            parameters[0].set_value(parameters[0] + self.count)

    weight = leaf([0.0])
    own = optimizer.SGD(0.0, [weight])
    step = to_static(lambda: ((weight * 1).backward(), own.step(), own.clear_grad()))
    with oarlock.use_plugin(Counting()):
        for _ in range(3):
            step()
    assert weight.item() == 1 + 2 + 3


def training(wrap, factor_of):
    oarlock.seed(0)
    model = mlp(8, 16, 3)
    own = optimizer.Adam(0.01, parameters=model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(1))

    @wrap
    def step(x, number):
        loss = F.cross_entropy(model(x), oarlock.arange(x.shape[0]) % 3) * factor_of(number)
        loss.backward()
        own.step()
        own.clear_grad()
        return loss

    return step


@pytest.fixture
def prepared(monkeypatch):
    """The programs that plans are prepared for."""
    programs, prepare = [], oarlock.static.Executor.prepare
    monkeypatch.setattr(
        oarlock.static.Executor, "prepare", lambda *given: programs.append(given[1]) or prepare(*given)
    )
    return programs


@pytest.mark.parametrize("source", ["counter", "argument"])
def test_a_warm_up_factor_is_an_input_of_one_plan(source, prepared):
    def factors():
        count = 0

        def counted(number):
            nonlocal count
            count += 1
            return count / 50

        return counted if source == "counter" else lambda number: number / 50

    eager, static = training(lambda step: step, factors()), training(to_static, factors())
    for number in range(1, 40):
        assert_close(static(rows(number), number), eager(rows(number), number), 1e-4)
        if number == 8:
            prepared.clear()
    assert not prepared
    assert any("product" in line.kernel for line in static.plan().steps())


@pytest.mark.parametrize("small", [1000, 150, 100, 0])
def test_a_rerun_defers_from_its_first_large_op(small, monkeypatch):
    """The largest inputs have 128 elements in the first layer, and 160 after it."""
    monkeypatch.setattr(Batch, "small", small)
    eager, static = (training(wrap, lambda number: number / 50) for wrap in (lambda step: step, to_static))
    for number in range(1, 9):
        x = oarlock.to_tensor(normal(10, 8, seed=number))
        assert_close(static(x, number), eager(x, number), 1e-4)
    assert static.rerun_reason is not None
    assert bool(static.plan().plans) == (small < 160)


def test_an_update_in_a_reruns_plan_comes_after_every_read_of_the_old_weights():
    def script(wrap):
        oarlock.seed(0)
        model, frozen, calls = mlp(8, 8, 3), nn.Linear(8, 8), []
        own, alias = optimizer.Momentum(0.1, parameters=model.parameters()), model[0].weight.detach()

        @wrap
        def step(x, uses_alias):
            calls.append(0)
            early, old = (x @ alias).sum() if uses_alias else x.sum(), model[0].weight.T * 1
            (model(frozen(x)).square().mean() * len(calls) + early).backward()
            own.step()
            own.clear_grad()
            return early, old, model[0].weight * 1

        for number in range(6):
            yield from (one.numpy() for one in step(rows(number), number > 2))
            frozen.weight.set_value(frozen.weight * 0.9)

    for actual, expected in zip(list(script(to_static)), list(script(lambda step: step)), strict=True):
        assert_close(actual, expected, 1e-4)


def test_a_number_that_settles_gets_its_trace():
    settings = {}
    function = to_static(lambda x: x * settings["factor"])
    for number in range(300):
        settings["factor"] = min(number, 20) / 20
        assert function(oarlock.ones([])).item() == pytest.approx(settings["factor"])
        if number == 15:
            assert "settings has changed" in function.rerun_reason
    assert (function.rerun_reason, function.trace_count) == (None, 5)


def test_shapes_that_never_recur_stop_costing_plans(prepared):
    function = to_static(lambda x: ((x * 2 + 1).tanh() * x).sum())
    for count in range(1, 80):
        x = rows(count=count)
        assert_close(function(x), function.dygraph_function(x))
    assert len(prepared) <= 40
    assert "input_spec" in function.rerun_reason


def test_a_failed_trace_leaves_no_mark_and_what_escapes_has_values():
    model, kept, array = mlp(8, 2), [], np.zeros(2)

    @to_static
    def function(x, fails):
        model.eval()
        array[0] += 1
        kept.append(model(x))
        if fails:
            raise KeyError("stop")
        return kept

    assert function(rows(), False) is kept
    with pytest.raises(KeyError, match="stop"):
        function(rows(1), True)
    assert (len(kept), array[0], model.training) == (2, 2, False)
    assert_close(oarlock.stack(kept), oarlock.stack([model(rows()), model(rows(1))]))


def test_hooks_and_the_functions_own_python_keep_their_order(engine):
    weight, seen = leaf([1.0, 2.0]), {}
    weight.register_hook(lambda grad: seen.update(norm=grad.sum().item()))

    @to_static
    def step(x):
        (weight * x).sum().backward()
        return x * seen["norm"]

    seen["norm"] = 0
    assert [step(oarlock.full([2], value)).tolist()[0] for value in (1, 2, 2)] == [2, 8, 8]


def test_arrays_among_the_arguments_become_tensors_and_keep_their_edits():
    def function(state):
        state["counts"][0] += 1
        state["calls"] += 1
        return state["counts"].sum()

    counts = np.zeros(2, "float32")
    state, static = {"counts": counts, "calls": 0}, to_static(function)
    assert [static(state).tolist() for _ in range(2)] == [1, 2]
    assert state["counts"] is counts
    assert (counts[0], state["calls"]) == (2, 2)


def test_results_that_share_values_go_on_sharing_them(engine):
    buffer = oarlock.zeros([8])

    @to_static(input_spec=[InputSpec([None, 8])])
    def function(x):
        hidden = x * 2
        return x, x[0], hidden, hidden[:, 0], hidden, buffer

    for count in (2, 3):
        x = rows(count=count)
        same, first, hidden, column, again, kept = function(x)
        assert (same is x, again is hidden, kept is buffer) == (True, True, True)
        x.fill_(1), hidden.fill_(3)
        assert (first.tolist(), column.tolist()) == ([1] * 8, [3] * count)
    assert (function.rerun_reason, function.trace_count) == (None, 1)


def test_an_ops_error_is_raised_by_the_call_and_the_next_call_works():
    table, calls = nn.Embedding(4, 2), []
    function = to_static(lambda ids: calls.append(0) or (table(ids) * 2 + 1).tanh())
    with pytest.raises((IndexError, ValueError), match="9"):
        function(oarlock.to_tensor([9]))
    assert_close(function(oarlock.to_tensor([1])), (table.weight[1:2] * 2 + 1).tanh())


@pytest.mark.parametrize("logs", [False, True])
def test_threads_lose_neither_gradients_nor_python_effects(logs):
    weight, log = leaf([1.0]), []

    @to_static
    def accumulate(x):
        if logs:
            log.append(0)
        (weight * x * 2 + 1).sum().backward()

    threads = [
        threading.Thread(target=lambda: [accumulate(oarlock.ones([1])) for _ in range(50)]) for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (weight.grad.item(), len(log)) == (400, 200 * logs)


def test_row_sparse_gradients_and_second_derivatives_pass_through_deferred_ops():
    def script(wrap):
        oarlock.seed(0)
        table, count = nn.Embedding(9, 4, sparse=True), [0]
        own = optimizer.Adam(0.1, parameters=table.parameters(), lazy_mode=True)

        @wrap
        def step(ids, x):
            count[0] += 1
            ((table(ids).tanh() * count[0]).square()).sum().backward()
            assert table.weight.grad.is_selected_rows()
            own.step()
            own.clear_grad()
            return (x * count[0]).sin().exp()

        for number in range(4):
            x = leaf([0.1, 0.2])
            (slope,) = oarlock.grad(step(oarlock.to_tensor([number, 5, 5]), x), x, create_graph=True)
            yield from (table.weight.numpy(), oarlock.grad(slope, x)[0].numpy())

    for actual, expected in zip(list(script(to_static)), list(script(lambda step: step)), strict=True):
        assert_close(actual, expected, 1e-4)
