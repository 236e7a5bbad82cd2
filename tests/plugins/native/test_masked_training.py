"""Training under masks, with the variables in tiles. Each script must do the same on NumPy's kernels."""

import copy
import itertools
import pickle

import numpy as np
import pytest

import oarlock
from helpers import assert_close, kernels, normal, prepare, without_plugin
from oarlock import nn, static
from oarlock.extension.devices import storage_of
from oarlock.incubate import asp
from oarlock.nn import functional as F
from oarlock.optimizer import SGD, Adagrad, Adam, AdamW, Momentum, RMSProp
from oarlock_native import _compiler
from oarlock_native._codegen import targets
from oarlock_native._codegen.executable import ExecutableMemoryError
from oarlock_native._gemm.tiling import Tiling

PRODUCT, GRADIENT = "native sparse 2:4 product", "native sparse 2:4 weight gradient"
slow = pytest.mark.slow


def adam(**options):
    return Adam(0.01, epsilon=1e-3, **options)  # a larger epsilon does not magnify rounding


def two_layers():
    return nn.Sequential(nn.Linear(70, 45), nn.Tanh(), nn.Linear(45, 37))


class Training:
    """A Program that is pruned after it is recorded, in a scope of its own."""

    def __init__(self, model=two_layers, optimizer=adam, sample=(70,), wrap=asp.decorate, **pruning):
        self.main, startup, self.scope = static.Program(), static.Program(), static.Scope()
        self.sample, self.executor, self.steps = sample, static.Executor(), 0
        with static.program_guard(self.main, startup), oarlock.utils.unique_name.guard():
            self.model = model()
            self.loss = (self.model(static.data("x", [None, *sample])) - 0.5).square().mean() * 10
            self.test = self.main.clone(for_test=True)
            self.gradients = [grad for _, grad in wrap(optimizer()).minimize(self.loss)[1]]
        self.weight = self.model.parameters()[0]
        oarlock.seed(0)
        self.executor.run(startup, scope=self.scope)
        self.prune(**pruning)

    def prune(self, mask_algo="mask_2d_greedy", **options):
        with static.scope_guard(self.scope):
            return asp.prune_model(self.main, mask_algo=mask_algo, **options)

    def step(self, rows=5, fetch=(), x=None):
        self.steps += 1
        x = normal(rows, *self.sample, seed=self.steps) if x is None else x
        return self.executor.run(self.main, {"x": x}, [self.loss, *fetch], scope=self.scope)

    def kernels(self, fetch=()):
        with static.scope_guard(self.scope):
            return kernels(self.executor.prepare(self.main, ["x"], [self.loss, *fetch]))

    def variable(self, name):
        return self.scope.find_var(name).get_tensor()

    def variables(self):
        names = {value.name for node in self.main.nodes for value in node.inputs if value.kind == "state"}
        found = [self.variable(name).numpy() for name in sorted(names) if self.scope.find_var(name)]
        return [one.astype("float32") for one in found]


def checked(script, *arguments, tolerance=1e-4, **options):
    """The compiled training, after `script(training)` has yielded the same as on NumPy and left the same."""

    def run():
        training = Training(*arguments, **options)
        return training, [*(one for results in script(training) for one in results), *training.variables()]

    with without_plugin("native"):
        _, expected = run()
    training, actual = run()
    for first, second in zip(actual, expected, strict=True):
        finite = np.isfinite(second)
        assert np.array_equal(np.isfinite(first), finite)
        assert_close(np.where(finite, first, 0), np.where(finite, second, 0), tolerance)
    return training


def steps(*row_counts):
    return lambda training: map(training.step, row_counts or (5, 5))


def test_all_three_products_are_sparse_and_nothing_is_packed_again(monkeypatch):
    gathered, calls = Tiling.gathered, []
    monkeypatch.setattr(Tiling, "gathered", lambda *arguments: calls.append(1) or gathered(*arguments))
    found = checked(steps(5, 200, 2100)).kernels()
    assert (found.count(PRODUCT), found.count(GRADIENT)) == (3, 2)
    assert not [kernel for kernel in found if "packing" in kernel or "dense" in kernel]
    assert len(calls) == 6  # two weights, with two moments each


@slow
@pytest.mark.parametrize("pattern", [(2, 4), (1, 4), (4, 8), (2, 8), (2, 6)], ids=str)
def test_patterns_and_row_counts(instruction_set, pattern):
    training = checked(steps(1, 13, 33, 64, 65, 129, 700, 2500), keep=pattern[0], m=pattern[1])
    is_tiled = "native sparse {}:{} weight gradient".format(*pattern) in training.kernels()
    assert is_tiled == (pattern != (2, 6))


def test_a_1d_mask_leaves_only_the_input_gradient_dense():
    found = checked(steps(), mask_algo="mask_1d").kernels()
    assert [found.count(one) for one in (PRODUCT, GRADIENT, "native dense product")] == [2, 2, 1]


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: SGD(0.1, weight_decay=0.1),
        pytest.param(lambda: Momentum(0.1, use_nesterov=True), marks=slow),
        pytest.param(lambda: Adagrad(0.1, initial_accumulator_value=0.1), marks=slow),
        pytest.param(lambda: RMSProp(0.01, epsilon=1e-3, centered=True), marks=slow),
        pytest.param(lambda: AdamW(0.01, epsilon=1e-3, amsgrad=True), marks=slow),
        pytest.param(lambda: adam(grad_clip=nn.ClipGradByValue(0.01)), marks=slow),
    ],
)
def test_elementwise_rules(optimizer):
    assert checked(steps(5, 5, 5), optimizer=optimizer).kernels().count(GRADIENT) == 2


class Layerwise(Momentum):
    def update(self, parameter, grad, rate, state, options):
        state["velocity"] = state["velocity"] * 0.9 + grad
        return parameter - rate * state["velocity"] / state["velocity"].square().sum().sqrt()


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": lambda: adam(grad_clip=nn.ClipGradByGlobalNorm(0.01))},
        {"optimizer": lambda: Layerwise(0.1)},
        pytest.param(
            {"wrap": lambda one: asp.decorate(one, sr_ste=True), "mask_algo": "mask_1d"}, marks=slow
        ),
    ],
    ids=["clipping", "norm", "sr_ste"],
)
def test_what_sees_the_pruned_positions_gets_the_whole_gradient(options):
    found = checked(steps(), **options).kernels()
    assert PRODUCT in found
    assert GRADIENT not in found


def test_another_rule_keeps_its_moments_at_pruned_positions():
    training = Training(optimizer=lambda: Layerwise(0.1))
    training.step()
    assert training.variable(f"{training.weight.name}_velocity_0").numpy().all()


def test_a_fetched_gradient_is_whole():
    def script(training):
        yield training.step()
        yield (results := training.step(fetch=[training.gradients[0], training.weight]))
        assert results[1].all()
        yield training.step()

    training = checked(script)
    assert training.kernels(training.gradients[:1]).count(GRADIENT) == 1


@slow
def test_a_hook_sees_the_whole_gradient():
    def script(training):
        seen = []
        yield training.step()
        with training.weight.register_hook(lambda grad: seen.append(grad.numpy())):
            yield training.step()
            yield training.step()
        yield training.step()
        assert [one.all() for one in seen] == [True, True]
        yield seen

    checked(script)


def test_edits_and_reads_between_steps():
    def script(training):
        weight = training.variable(training.weight.name)
        yield training.step()
        held, twin = weight.detach().clone(), copy.deepcopy(weight)
        yield training.step()
        yield training.executor.run(
            training.test, {"x": normal(5, 70)}, [training.loss], scope=training.scope
        )
        yield training.step()
        yield held.numpy(), twin.numpy(), pickle.loads(pickle.dumps(weight)).numpy()
        weight.set_value(np.where(np.arange(45) % 3, weight.numpy(), 0))  # zeros that the mask keeps
        yield training.step()
        weight.set_value(normal(70, 45) / 8)  # dense for one step
        yield training.step()
        yield training.step()
        training.prune("mask_1d", keep=1)
        yield training.step()
        with static.scope_guard(training.scope):
            asp.remove_masks(training.main)
        yield training.step()
        training.prune()
        yield training.step()
        yield training.step()

    assert GRADIENT in checked(script).kernels()


def test_a_resumed_run_has_the_same_bits(tmp_path):
    whole, resumed = Training(), Training()
    whole.step()
    with static.scope_guard(whole.scope):
        static.save(whole.main, tmp_path / "run")
    with static.scope_guard(resumed.scope):
        static.load(resumed.main, tmp_path / "run")
    resumed.steps = whole.steps
    for training in (whole, resumed, whole, resumed):
        training.step()
    assert [one.tobytes() for one in whole.variables()] == [one.tobytes() for one in resumed.variables()]


@pytest.mark.parametrize("rows", [0, 5, pytest.param(200, marks=slow)])
def test_no_rows_and_infinity(rows):
    def script(training):
        x = normal(rows, 70)
        x[:1, 3] = np.inf
        with np.errstate(all="ignore"):
            yield training.step()
            yield training.step(x=x)
            yield training.step()

    training = checked(script)
    weight, mask = (training.variable(training.weight.name + end).numpy() for end in ("", ".asp_mask"))
    assert not weight[~mask].any()


class Shared(nn.Layer):
    """Its weight is multiplied along both axes, twice along the first, and read for a penalty."""

    def __init__(self, is_transposed, penalty):
        super().__init__()
        self.weight, self.is_transposed, self.penalty = (
            self.create_parameter([70, 70]),
            is_transposed,
            penalty,
        )

    def forward(self, x):
        for flipped in (self.is_transposed, not self.is_transposed, self.is_transposed):
            x = oarlock.matmul(x, self.weight, transpose_y=flipped).tanh()
        return x + self.weight.square().mean() if self.penalty else x


@pytest.mark.parametrize(
    ("is_transposed", "penalty", "mask_algo"),
    [
        (True, True, "mask_2d_greedy"),
        pytest.param(True, False, "mask_1d", marks=slow),
        pytest.param(False, True, "mask_1d", marks=slow),
    ],
)
def test_a_shared_weight(is_transposed, penalty, mask_algo):
    training = checked(steps(), lambda: Shared(is_transposed, penalty), mask_algo=mask_algo)
    assert training.kernels().count(GRADIENT) == 3


@slow
def test_a_plugin_that_reads_a_weight_which_is_not_masked_yet(oarlock_plugins):
    class Averaging:
        @oarlock.hookimpl
        def oarlock_optimizer_step(self, parameters):
            total = oarlock.extension.create_state("total", [], "float32", 0)
            oarlock.assign(parameters[0] + 0.01, parameters[0])
            oarlock.assign(total + parameters[0].abs().sum(), total)

    oarlock_plugins.register(Averaging())
    assert checked(steps()).kernels().count(GRADIENT) == 1


@pytest.mark.parametrize("wrap", [lambda step: step, oarlock.jit.to_static], ids=["eager", "traced"])
def test_the_mask_outlasts_a_hook_that_edits_the_weight(oarlock_plugins, wrap):
    class Shifting:
        @oarlock.hookimpl(trylast=True)
        def oarlock_optimizer_step(self, parameters):
            oarlock.assign(parameters[0] + 1, parameters[0])

    layer = nn.Linear(8, 8)
    optimizer = asp.decorate(SGD(parameters=layer.parameters()))
    (mask,) = asp.prune_model(layer).values()
    oarlock_plugins.register(Shifting())
    wrap(lambda x: (layer(x).mean().backward(), optimizer.step()))(oarlock.ones([2, 8]))
    assert np.array_equal(layer.weight.numpy() != 0, mask)
    with pytest.raises(ValueError, match=r"must be bool\[8, 8\]"):
        optimizer.mask_update(layer.weight, oarlock.to_tensor(mask))


@slow
@pytest.mark.parametrize("filling", [0, 0.25])
def test_a_rule_that_masks_for_itself(filling):
    class Masking(SGD):
        def update(self, parameter, grad, rate, state, options):
            if parameter.ndim == 1:
                return parameter
            with oarlock.extension.eager_mode():
                rows, columns = parameter.shape
                mask = oarlock.to_tensor(np.add.outer(np.arange(rows), np.arange(columns)) % 2 == 0)
                by_row, by_column = map(oarlock.to_tensor, (normal(rows, 1), normal(columns)))
            return oarlock.where(mask, parameter - rate * by_column * grad * by_row, filling)

    def unpruned():
        asp.set_excluded_layers(["linear_0", "linear_1"], static.default_main_program())
        return two_layers()

    with pytest.warns(UserWarning, match="no weight to prune"):
        training = checked(steps(5, 5, 5), unpruned, lambda: Masking(0.1), wrap=lambda one: one)
    assert (GRADIENT in training.kernels()) == (not filling)


def convolutions(channels, outputs, **options):
    return lambda: nn.Sequential(
        nn.Conv2D(8, channels, 1), nn.Tanh(), nn.Conv2D(channels, outputs, **options)
    )


@pytest.mark.parametrize(
    ("channels", "outputs", "options", "has_sparse_input_gradient"),
    [
        (32, 64, {"kernel_size": (3, 2), "padding": (1, 2), "dilation": (1, 2)}, True),
        pytest.param(64, 32, {"kernel_size": 3}, True, marks=slow),
        pytest.param(32, 32, {"kernel_size": 2, "padding": 3}, True, marks=slow),
        pytest.param(40, 21, {"kernel_size": 1}, True, marks=slow),
        pytest.param(24, 21, {"kernel_size": 3, "padding": 1}, False, marks=slow),
        pytest.param(32, 32, {"kernel_size": 3, "stride": 2}, False, marks=slow),
    ],
)
def test_convolutions(channels, outputs, options, has_sparse_input_gradient):
    def script(training):
        yield from steps(3, 3)(training)
        if not has_sparse_input_gradient:
            return
        x = normal(3, 8, 7, 9)
        x[0, 0, 0, 0] = np.nan
        with np.errstate(all="ignore"):
            yield training.variables()
            yield training.step(x=x)

    found = checked(script, convolutions(channels, outputs, **options), sample=(8, 7, 9)).kernels()
    assert found.count("native sparse 2:4 convolution") == 2
    assert found.count("native sparse 2:4 convolution's weight gradient") == 2
    assert ("native sparse 2:4 convolution's input gradient" in found) == has_sparse_input_gradient


@pytest.mark.parametrize("dtype", ["float16", pytest.param("bfloat16", marks=slow)])
def test_mixed_precision(dtype):
    def script(training):
        yield training.step()
        with np.errstate(all="ignore"):
            yield training.step(x=np.full((5, 70), np.inf, "float32"))  # which is skipped
        yield training.step()

    def wrap(optimizer):
        return asp.decorate(static.amp.decorate(optimizer, dtype=dtype, init_loss_scaling=8))

    found = checked(script, wrap=wrap, tolerance=0.03).kernels()
    assert dtype == "bfloat16" or found.count(PRODUCT) == 3


@pytest.mark.parametrize(("clears", "is_rerun"), [(True, False), (False, False), (True, True)])
def test_a_traced_step_is_the_eager_one(clears, is_rerun):
    def run(wrap):
        oarlock.seed(0)
        model = two_layers()
        optimizer = asp.decorate(adam(parameters=model.parameters()))
        asp.prune_model(model, mask_algo="mask_2d_best")

        factor = itertools.count(1).__next__ if is_rerun else lambda: 1

        @wrap
        def step(x):
            optimizer.clear_grad()
            (F.mse_loss(model(x), x[:, :37]) * factor()).backward()
            optimizer.step()
            if clears:
                optimizer.clear_grad()

        with oarlock.profiler.Profiler() as profile:
            for number in range(24 if is_rerun else 4):
                step(oarlock.to_tensor(normal(5, 70, seed=number)))
        weight = model[0].weight
        is_in_tiles = vars(storage_of(weight))["array"] is None
        state = [weight, weight.grad, *optimizer.state_of(weight).values()]
        assert not optimizer.state_of(weight)["moment2"].numpy()[weight.numpy() == 0].any()
        return [one.numpy() for one in state], is_in_tiles, profile.table(by="kernel")

    (expected, *_), (actual, is_in_tiles, table) = run(lambda step: step), run(oarlock.jit.to_static)
    for first, second in zip(actual, expected, strict=True):
        assert_close(first, second, 1e-4)
    assert is_in_tiles
    assert (GRADIENT in table) == (
        clears and not is_rerun
    )  # a rerun cannot know that `.grad` will be cleared


def test_narrow_layers_stay_dense(monkeypatch):
    monkeypatch.delenv("OARLOCK_ALWAYS_SPARSE")
    training = Training(lambda: nn.Sequential(nn.Linear(70, 45), nn.Linear(45, 128), nn.Linear(128, 10)))
    assert not [kernel for kernel in training.kernels() if "sparse" in kernel]


@slow
def test_a_weight_that_is_packed_in_each_step_runs_dense_for_few_rows(monkeypatch):
    monkeypatch.delenv("OARLOCK_ALWAYS_SPARSE")

    def hooked():
        layer = nn.Linear(70, 64)
        layer.weight.register_hook(lambda grad: grad * 2)
        return layer

    assert PRODUCT in checked(steps(5, 64, 5), hooked).kernels()


def test_a_step_on_numpy_between_the_forward_product_and_the_update(oarlock_plugins, monkeypatch):
    twice = oarlock.extension.Op("test.twice", lambda x: x, lambda context, grad: [grad * 2])

    class Doubling(nn.Layer):
        def forward(self, x):
            return twice(x)

        @oarlock.hookimpl
        def oarlock_kernels(self):
            return {"test.twice": lambda x: x * 2}

    oarlock_plugins.register(doubling := Doubling())
    training = checked(steps(5, 5, 5), lambda: nn.Sequential(two_layers(), doubling))
    assert {"numpy", GRADIENT} <= set(training.kernels())
    monkeypatch.setattr(_compiler, "Lowered", None)  # the rebuilt weights stay where they are
    training.step()


@pytest.mark.skipif(not targets.host().has("avx512bf16"), reason="needs bfloat16 dot products")
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("shape", [(13, 36, 45), pytest.param((150, 1324, 170), marks=slow)], ids=str)
def test_pairs_of_bfloat16(shape, is_transposed):
    """Small whole numbers, so that the sums are exact."""
    (M, K, N), random = shape, np.random.default_rng(0)
    mask = (random.random((K // 4, 4, N)).argsort(1) < 2).reshape(K, N)
    x, values = (random.integers(-3, 4, size).astype("float32") for size in ((M, K), (K, N)))
    weight = oarlock.create_parameter([N, K] if is_transposed else [K, N], "float32")

    def product(x, following):
        result = oarlock.matmul(x.astype("bfloat16"), weight.astype("bfloat16"), transpose_y=is_transposed)
        with oarlock.no_grad():
            oarlock.assign(following.T if is_transposed else following, weight)
        return [result.astype("float32")]

    def check(x, matrix, following):
        with np.errstate(invalid="ignore"):
            expected = (x @ matrix).astype(oarlock.bfloat16).astype("float32")
            np.testing.assert_array_equal(plan({"input0": x, "input1": following})[0], expected)

    weight.set_value((values * mask).T if is_transposed else values * mask)
    plan, _ = prepare(product, x, values)
    check(x, values * mask, -values * mask)
    assert "native sparse 2:4 bfloat16 product" in kernels(plan)
    check(np.where(np.arange(K) == K - 2, np.float32("inf"), x), -values * mask, values * mask)
    check(x, values * mask, values)
    check(x, values, values)  # it has lost its pattern within the plan


@slow
@pytest.mark.parametrize("refused", [(_compiler, "Lowered"), (Tiling, "expanded")], ids=["steps", "tiles"])
def test_memory_for_kernels_is_refused(monkeypatch, refused):
    def refuse(*arguments):
        raise ExecutableMemoryError("no executable memory")

    monkeypatch.setattr(_compiler, "warn_once", lambda reason: None)
    monkeypatch.setattr(*refused, refuse)
    checked(steps(5, 5, 5), mask_algo="mask_1d")
