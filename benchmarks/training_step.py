"""One training step of an MLP through `Executor.run`, with a feed and a fetch, against eager torch."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import itertools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from harness import Contest, Runner, describe_machine

CASES = [((128, 32, 32, 10), 32, "SGD"), ((784, 512, 512, 10), 128, "Adam")]
LEARNING_RATE = 1e-4
BATCHES = 64  # with random labels, so that the gradients stay ordinary numbers throughout


def _problem(sizes: tuple[int, ...], rows: int) -> tuple[list[Any], list[tuple[Any, Any]]]:
    """Weights that have a 2:4 pattern to within rounding, so that pruning changes no result, and batches."""
    random = np.random.default_rng(0)
    weights = [
        random.standard_normal(shape, np.float32) / shape[0] ** 0.5 for shape in itertools.pairwise(sizes)
    ]
    for weight in weights:
        weight[
            random.random((len(weight) // 4, 4, weight.shape[1])).argsort(1).reshape(weight.shape) < 2
        ] *= 1e-9
    batches = [
        (random.standard_normal((rows, sizes[0]), np.float32), random.integers(0, sizes[-1], rows))
        for _ in range(BATCHES)
    ]
    return weights, batches


def torch_eager(sizes: tuple[int, ...], rows: int, rule: str) -> Callable[[], Any]:
    import torch

    weights, batches = _problem(sizes, rows)
    matrices = [torch.tensor(weight, requires_grad=True) for weight in weights]
    biases = [torch.zeros(weight.shape[1], requires_grad=True) for weight in weights]
    optimizer = getattr(torch.optim, rule)(matrices + biases, lr=LEARNING_RATE, fused=True)
    stream = itertools.cycle(batches)

    def step() -> float:
        x, labels = map(torch.from_numpy, next(stream))
        for index, (matrix, bias) in enumerate(zip(matrices, biases, strict=True)):
            x = torch.addmm(bias, x.relu() if index else x, matrix)
        loss = torch.nn.functional.cross_entropy(x, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def _oarlock_model(weights: list[Any]) -> Any:
    from oarlock import nn

    pairs = [(nn.Linear(*weight.shape, nn.initializer.Assign(weight)), nn.ReLU()) for weight in weights]
    return nn.Sequential(*itertools.chain(*pairs))[:-1]


def oarlock_plan(
    sizes: tuple[int, ...], rows: int, rule: str, *, disable: str = "", prune: bool = False
) -> Callable[[], Any]:
    os.environ["OARLOCK_DISABLE"] = disable
    import oarlock
    from oarlock import nn, static

    weights, batches = _problem(sizes, rows)
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup):
        logits = _oarlock_model(weights)(static.data("x", [None, sizes[0]]))
        loss = nn.functional.cross_entropy(logits, static.data("labels", [None], "int64"))
        optimizer = getattr(oarlock.optimizer, rule)(LEARNING_RATE)
        (static.sparsity.decorate(optimizer) if prune else optimizer).minimize(loss)
    executor = static.Executor()
    executor.run(startup)
    if prune:
        static.sparsity.prune_model(main)
    stream = itertools.cycle([{"x": x, "labels": labels} for x, labels in batches])
    return lambda: executor.run(main, next(stream), [loss])[0]


def oarlock_eager(sizes: tuple[int, ...], rows: int, rule: str, *, traced: bool = False) -> Callable[[], Any]:
    import oarlock

    weights, batches = _problem(sizes, rows)
    model = _oarlock_model(weights)
    optimizer = getattr(oarlock.optimizer, rule)(LEARNING_RATE, parameters=model.parameters())
    stream = itertools.cycle(batches)

    def step(x: Any, labels: Any) -> Any:
        loss = oarlock.nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    run = oarlock.jit.to_static(step) if traced else step
    return lambda: run(*map(oarlock.to_tensor, next(stream))).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    rounds = parser.parse_args().rounds

    others: dict[str, Runner] = {
        "native, 2:4 masks": functools.partial(oarlock_plan, prune=True),
        "`to_static`": functools.partial(oarlock_eager, traced=True),
        "NumPy plan": functools.partial(oarlock_plan, disable="native"),
        "oarlock eager": oarlock_eager,
    }
    if importlib.util.find_spec("torch"):
        others["torch eager"] = torch_eager
    else:
        print("torch is not installed, and is left out; it comes with the `peers` extra.")
    contest = Contest({"native": oarlock_plan, **others})

    print(f"{describe_machine()}\nIn brackets: the time as a multiple of the native plan's.\n")
    print(f"| Step | native | {' | '.join(others)} |\n|---|{'--:|' * (len(others) + 1)}")
    for sizes, rows, rule in CASES:
        seconds = contest.measure(sizes, rows, rule, rounds=rounds)
        cells = [
            f"{seconds[name] * 1e3:.3g} ms ({seconds[name] / seconds['native']:.2f}×)" for name in others
        ]
        title = f"{'-'.join(map(str, sizes))}, batch {rows}, {rule}"
        print(f"| {title} | {seconds['native'] * 1e3:.3g} ms | {' | '.join(cells)} |", flush=True)
    contest.close()


if __name__ == "__main__":
    main()
