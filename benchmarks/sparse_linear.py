"""A saved 2:4 Linear layer, loaded and called, against dense products with the same weights."""

from __future__ import annotations

import argparse
import importlib.util
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from harness import Contest, Runner, describe_machine


def _arrays(rows: int, inputs: int, outputs: int) -> tuple[Any, Any]:
    """Activations, and a weight with a random 2:4 pattern."""
    random = np.random.default_rng(0)
    x = random.standard_normal((rows, inputs), np.float32)
    weight = random.standard_normal((inputs, outputs), np.float32) / np.float32(inputs**0.5)
    groups = random.random((-(-inputs // 4), 4, outputs)).argsort(axis=1) < 2
    return x, weight * groups.reshape(-1, outputs)[:inputs]


def numpy_dense(rows: int, inputs: int, outputs: int) -> Callable[[], Any]:
    x, weight = _arrays(rows, inputs, outputs)
    return lambda: x @ weight


def torch_dense(rows: int, inputs: int, outputs: int) -> Callable[[], Any]:
    import torch

    x, weight = _arrays(rows, inputs, outputs)
    operands = torch.from_numpy(x), torch.from_numpy(weight.T.copy())
    return lambda: torch.nn.functional.linear(*operands)


def _saved_linear(x: Any, weight: Any, *, prune: bool) -> Callable[[], Any]:
    import oarlock

    layer = oarlock.nn.Linear(*weight.shape)
    layer.weight.set_value(weight)
    if prune:
        oarlock.incubate.asp.prune_model(layer)
    with tempfile.TemporaryDirectory() as folder:
        oarlock.jit.save(layer, Path(folder, "linear"), [oarlock.static.InputSpec([None, len(weight)])])
        model = oarlock.jit.load(Path(folder, "linear"))
    if (kernel := "native sparse" if prune else "native dense") not in str(model.plan()):
        raise SystemExit(f"expected the {kernel} kernel, but the plan is:\n{model.plan()}")
    tensor = oarlock.to_tensor(x)
    return lambda: model(tensor)


def oarlock_dense(rows: int, inputs: int, outputs: int) -> Callable[[], Any]:
    x, weight = _arrays(rows, inputs, outputs)
    # Exact zeros would be recognised as a pattern, so these are only nearly zero.
    return _saved_linear(x, np.where(weight == 0, np.float32(1e-9), weight), prune=False)


def oarlock_sparse(rows: int, inputs: int, outputs: int) -> Callable[[], Any]:
    return _saved_linear(*_arrays(rows, inputs, outputs), prune=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=["768x3072", "3072x768"], metavar="INxOUT")
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 8, 32, 128, 1024])
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()

    dense: dict[str, Runner] = {"NumPy": numpy_dense}
    if importlib.util.find_spec("torch"):
        dense["torch"] = torch_dense
    else:
        print("torch is not installed, and is left out; it comes with the `peers` extra.")
    dense["oarlock dense"] = oarlock_dense
    contest = Contest({**dense, "oarlock 2:4": oarlock_sparse})

    print(f"{describe_machine()}\nIn brackets: how many times as fast the 2:4 layer is.\n")
    print(f"| Linear | Rows | oarlock 2:4 | {' | '.join(dense)} |\n|---|{'--:|' * (len(dense) + 2)}")
    for shape in options.shapes:
        inputs, outputs = map(int, shape.split("x"))
        for rows in options.rows:
            seconds = contest.measure(rows, inputs, outputs, rounds=options.rounds)
            sparse = seconds["oarlock 2:4"]
            cells = [f"{seconds[name] * 1e3:.3g} ms ({seconds[name] / sparse:.2f}×)" for name in dense]
            print(
                f"| {inputs}, {outputs} | {rows} | {sparse * 1e3:.3g} ms | {' | '.join(cells)} |", flush=True
            )
    contest.close()


if __name__ == "__main__":
    main()
