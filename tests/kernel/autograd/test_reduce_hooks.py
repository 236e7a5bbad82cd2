"""When reduce hooks fire: as each leaf's gradient is complete, and once, however the backward pass runs."""

import numpy as np
import pytest

import oarlock
from helpers import leaf
from oarlock import hookimpl, nn, static
from oarlock.autograd import PyLayer, register_backward_final_hook
from oarlock.extension.ops import Op
from oarlock.jit import to_static


class Run:
    """Runs the backward pass of `forward(x, a, b, c)` for x = [1, 1], and notes what the reduce hooks see."""

    def __init__(self, mode, forward):
        self.calls, self.mode = [], mode
        main, startup, x = static.Program(), static.Program(), oarlock.ones([2])
        if mode == "program":
            with static.program_guard(main, startup):
                self.leaves = self.parameters()
                forward(static.data("x", [None]), *self.leaves).sum().backward()
            (exe := static.Executor()).run(startup)
            self.backward = lambda: exe.run(main, {"x": x})
        else:
            leaves = self.leaves = self.parameters()

            def loss(x):
                return forward(x, *leaves).sum()

            self.traced = traced = to_static(loss) if mode == "traced forward" else loss
            step = to_static(lambda x: loss(x).backward())
            self.backward = lambda: step(x) if mode == "traced step" else traced(x).backward()
        self.handles = [one.register_reduce_hook(lambda one=one: self.note(one)) for one in self.leaves]

    @staticmethod
    def parameters():
        return [
            oarlock.create_parameter([], name=name, default_initializer=nn.initializer.Constant(value))
            for name, value in zip("abc", [2, 3, 5], strict=True)
        ]

    def note(self, one):
        done = "".join(other.name for other in self.leaves if other.grad is not None)
        self.calls.append((one.name, one.grad.item(), done))

    def __call__(self, clear=True):
        self.calls = []
        for one in self.leaves if clear and self.mode != "program" else ():
            one.clear_grad(False)
        register_backward_final_hook(lambda: self.calls.append("final"))
        self.backward()
        assert self.calls.index("final") == len(self.calls) - 1
        return self.calls[:-1]


@pytest.fixture(params=["eager", "program", "traced forward", "traced step"])
def mode(request):
    return request.param


class Recompute(PyLayer):
    @staticmethod
    def forward(ctx, x, function):
        ctx.save_for_backward(x)
        ctx.function = function
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensor()[0].detach()
        x.stop_gradient = False
        with oarlock.enable_grad():
            ctx.function(x).backward(grad)
        return x.grad


def test_each_fires_before_the_earlier_leaves_have_gradients(mode):
    run = Run(mode, lambda x, a, b, c: x * a * b * c)
    assert run() == run() == run() == [("c", 12, "c"), ("b", 20, "bc"), ("a", 30, "abc")]
    if mode == "traced forward":
        assert "Python runs" not in repr(run.traced.plan())


def test_a_shared_leaf_waits_for_its_first_use_and_an_unused_one_never_fires(mode):
    run = Run(mode, lambda x, a, b, c: x * a * b * a)
    assert run() == [("b", 8, "b"), ("a", 24, "ab")]


def test_a_leaf_without_hooks_gets_its_gradient_at_the_end(mode):
    run = Run(mode, lambda x, a, b, c: x * a * b * c)
    run()
    run.handles[2].remove()
    assert run() == [("b", 20, "b"), ("a", 30, "abc")]


def test_leaves_wait_for_every_py_layer_and_nested_passes_fire_nothing(mode):
    def forward(x, a, b, c):
        return Recompute.apply(Recompute.apply(x * a, lambda h: h * c) * b, lambda h: h * b) * c

    calls = Run(mode, forward)()
    assert sorted(call[:2] for call in calls) == [("a", 450), ("b", 600), ("c", 360)]
    assert [call[2] for call in calls if call[0] != "a"] == ["bc", "bc"]


@pytest.mark.parametrize("mode", ["eager", "traced forward", "traced step"])
def test_they_see_accumulated_gradients(mode):
    run = Run(mode, lambda x, a, b, c: x * a * b * c)
    run()
    assert [call[:2] for call in run(clear=False)] == [("c", 24), ("b", 40), ("a", 60)]


def test_two_passes_in_one_program_fire_them_twice():
    def forward(x, a, b, c):
        (x * a * b).sum().backward()
        return x * a * b

    run = Run("program", forward)
    run.backward()
    assert [call[:2] for call in run.calls] == [("b", 4), ("a", 6), ("b", 8), ("a", 12)]


def test_a_plugin_hook_fires_as_early(mode, oarlock_plugins):
    run = Run(mode, lambda x, a, b, c: x * a * b * c)
    for handle in run.handles:
        handle.remove()

    class Plugin:
        @hookimpl
        def oarlock_reduce(self, tensor):
            run.note(tensor)

    oarlock_plugins.register(Plugin())
    assert run() == [("c", 12, "c"), ("b", 20, "bc"), ("a", 30, "abc")]


def test_one_that_raises_ends_the_pass_and_the_next_starts_clean(mode):
    run = Run(mode, lambda x, a, b, c: x * a * b * c)
    with run.leaves[1].register_reduce_hook(lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        run()
    assert [call[0] for call in run.calls] == ["c", "b"]
    assert run() == [("c", 12, "c"), ("b", 20, "bc"), ("a", 30, "abc")]


def test_a_row_sparse_gradient_stays_so(mode):
    table, seen = leaf([[1.0], [7.0], [1.0]]), []
    run = Run(mode, lambda x, a, b, c: a * b * nn.functional.embedding(x.astype("int64"), table, sparse=True))
    table.register_reduce_hook(
        lambda: seen.append((table.grad.indices().tolist(), table.grad.to_dense().tolist(), run.calls[:]))
    )
    assert [call[:2] for call in run()] == [("a", 42), ("b", 28)]
    assert seen == [([1, 1], [[0], [12], [0]], [])]


@pytest.mark.parametrize("mode", ["eager", "program"])
def test_a_gradient_that_comes_after_the_hooks_is_refused(mode):
    def forward(x, a, b, c):
        hidden = x * a
        hidden.register_hook(lambda grad: (b * 1).backward())
        return hidden * b

    with pytest.raises(RuntimeError, match="nested backward reaches b after its reduce hooks"):
        Run(mode, forward)()


def test_a_reentrant_op_holds_them_back():
    def gradient(context, grad):
        with oarlock.enable_grad():
            (weight * 10).backward()
        return [grad]

    op = Op("test.reenter", lambda x: x, gradient, traits={"reentrant"}, decomposition=lambda x: x * 1)
    weight, seen = leaf(2.0), []
    weight.register_reduce_hook(lambda: seen.append(weight.grad.item()))
    (op(leaf(3.0)) * weight).backward()
    assert seen == [13]


def test_a_reduce_hook_may_add_to_its_own_leaf():
    first, second = leaf(2.0), leaf(3.0)
    second.register_reduce_hook(lambda: (second * 10).backward())
    (first * 1 * second).backward()
    assert (first.grad.item(), second.grad.item()) == (3, 12)


def test_a_traced_backward_in_stages_equals_the_eager_one():
    layers = nn.LayerList([nn.Linear(3, 3), nn.LayerNorm(3), nn.Linear(3, 3), nn.Linear(3, 2)])

    def forward(x):
        hidden = layers[0](x)
        kept = (layers[2](layers[1](hidden)) + hidden).masked_select((x[:, :1] > 0).expand_as(x))
        return layers[0](kept.reshape([-1, 3])), layers[3](hidden)

    def gradients(function, rows, used):
        x = leaf(np.cos(np.arange(rows * 3.0)).reshape(rows, 3).astype("float32"))
        layers.clear_gradients(False)
        loss = sum(function(x)[index].square().sum() for index in used)
        asked = oarlock.grad(loss, layers[0].bias, retain_graph=True)
        loss.backward()
        return [
            None if one is None else one.numpy()
            for one in [*asked, *(p.grad for p in [x, *layers.parameters()])]
        ]

    traced = to_static(forward, input_spec=[static.InputSpec([None, 3])])
    for parameter in layers.parameters():
        parameter.register_reduce_hook(lambda: None)
    for rows, used in [(4, [0, 1]), (7, [0, 1]), (4, [1])]:
        for ours, wanted in zip(gradients(traced, rows, used), gradients(forward, rows, used), strict=True):
            assert ours is wanted or np.allclose(ours, wanted, atol=1e-4)
    assert "Python runs" not in repr(traced.plan())
