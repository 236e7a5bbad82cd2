"""What several test files share."""

import contextlib
import functools
import itertools
import os
import re
import subprocess
import sys
import textwrap
import types
from pathlib import Path

import numpy as np
import safetensors.numpy

import oarlock
from oarlock import nn, static


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("float32")


@functools.cache
def paddle_results():
    """What real Paddle 3.3.1 gave, as `paddle_peer/test_values.py` recorded it."""
    return safetensors.numpy.load_file(Path(__file__).parent / "data" / "paddle-results.safetensors")


def leaf(values, dtype=None):
    return oarlock.to_tensor(values, dtype, stop_gradient=False)


def assert_close(actual, expected, tolerance=1e-5):
    """Within `tolerance` of the largest expected value, since a sum's error follows its terms."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)].astype("float64")).max(initial=1e-3)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def finite_differences(function, arrays, index, weights):
    """The gradient of `(function(*arrays) * weights(shape)).sum()` for one of the arrays."""
    gradient, step = np.zeros_like(arrays[index]), 1e-6
    for position in np.ndindex(gradient.shape):
        for sign in (1, -1):
            moved = [array.copy() for array in arrays]
            moved[index][position] += sign * step
            result = function(*moved)
            gradient[position] += sign * (result * weights(np.shape(result))).sum() / (2 * step)
    return gradient


def most_in_a_group(weight, m=4):
    """The most non-zeros among `m` neighbouring rows of any column."""
    weight = np.asarray(weight)
    return max(
        np.count_nonzero(weight[start : start + m], axis=0).max() for start in range(0, len(weight), m)
    )


def mlp(*sizes):
    layers = []
    for inputs, outputs in itertools.pairwise(sizes):
        layers += [nn.Linear(inputs, outputs, bias_attr=nn.initializer.Normal()), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def regression(optimizer=None):
    """A two-layer program from `x` to `y`, with its startup program already run."""
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup):
        x, y = static.data("x", [None, 8]), static.data("y", [None, 3])
        hidden = static.nn.fc(x, 12, activation="tanh")
        out = static.nn.fc(hidden, 3)
        loss = nn.functional.mse_loss(out, y)
        if optimizer is not None:
            optimizer.minimize(loss)
    exe = static.Executor()
    exe.run(startup)
    parts = {"main": main, "startup": startup, "x": x, "hidden": hidden, "out": out, "loss": loss, "exe": exe}
    feed = {"x": normal(5, 8), "y": normal(5, 3)}
    return types.SimpleNamespace(
        **parts, feed=feed, weight=main.all_parameters()[0], run=lambda *fetch: exe.run(main, feed, fetch)
    )


def prepare(function, *arrays):
    """A plan of `function`, and the feed for it."""
    main = static.Program()
    feed = {f"input{index}": array for index, array in enumerate(arrays)}
    with static.program_guard(main):
        results = function(*[static.data(name, array.shape, array.dtype) for name, array in feed.items()])
    return static.Executor().prepare(main, feed, results), feed


def run_as_plan(function, *arrays):
    plan, feed = prepare(function, *arrays)
    return plan(feed)


def assert_as_on_numpy(function, *arrays, runs=1, tolerance=1e-5):
    """Some runs of `function` give the same compiled as on NumPy's kernels. Returns the compiled plan."""
    main, startup, results = static.Program(), static.Program(), []
    feed = {f"input{index}": array for index, array in enumerate(arrays)}
    with static.program_guard(main, startup):
        fetches = function(*[static.data(name, array.shape, array.dtype) for name, array in feed.items()])
    for plugins in (without_plugin("native"), contextlib.nullcontext()):
        with plugins:
            oarlock.seed(0)
            static.Executor().run(startup)
            plan = static.Executor().prepare(main, feed, fetches)
            results.append([array for _ in range(runs) for array in plan(feed)])
    for expected, actual in zip(*results, strict=True):
        assert_close(actual, expected, tolerance)
    return plan


def kernels(plan):
    return [step.kernel for step in plan.steps()]


def computing(plan):
    """The kernels, less those that only change a layout."""
    return [kernel for kernel in kernels(plan) if kernel not in ("native view", "native transposition")]


@contextlib.contextmanager
def without_plugin(name):
    manager = oarlock.get_plugin_manager()
    plugin = manager.unregister(name=name)
    try:
        yield
    finally:
        manager.register(plugin, name)


def python(code, *, check=True, cwd=None, **environment):
    """Run `code` in a new interpreter."""
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert not check or result.returncode == 0, result.stderr
    return result


def blocks_of(page):
    """Each fenced block of a page: its language, its code, and any `text` block straight after it."""
    pattern = r"```(\w+)\n(.*?)```\n(?:\n```text\n(.*?)```)?"
    return re.findall(pattern, page.read_text(encoding="utf-8"), re.DOTALL)
