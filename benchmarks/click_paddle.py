"""The runner's `dnn` in Paddle: one sparse look-up for all slots, and lazy Adam."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from training_paddle_api import imported

Batch = tuple[np.ndarray, np.ndarray, np.ndarray]  # ids, dense values and labels

BATCH, IDS, RATE = 512, 1_000_001, 0.001
_LOWEST = [0, -3] + [0] * 11
_RANGES = [20, 603, 100, 50, 64000, 500, 100, 50, 500, 10, 10, 10, 50]


def batches_in(path: Path) -> Iterator[Batch]:
    """Line by line in Python, as PaddleRec's readers go, but with no DataLoader's cost on top."""
    prefixes, digest = [b"%d" % column for column in range(14, 40)], xxhash.xxh32_intdigest
    with path.open("rb") as file:
        while rows := [line[:-1].split(b"\t") for line in itertools.islice(file, BATCH)]:
            ids = np.array([list(map(digest, map(bytes.__add__, prefixes, row[14:]))) for row in rows]) % IDS
            integers = np.array([[float(field or "nan") for field in row[1:14]] for row in rows])
            dense = np.nan_to_num((integers - _LOWEST) / _RANGES).astype("float32")
            yield ids, dense, np.array([[float(row[0])] for row in rows], "float32")


def _model(paddle: Any, values: dict[str, np.ndarray]) -> tuple[Callable[..., Any], dict[str, Any]]:
    nn, names = paddle.nn, [name.removesuffix(".w") for name in values if name.endswith(".w")]
    table = nn.Embedding(*values["embedding"].shape, sparse=True)
    layers = {name: nn.Linear(*values[f"{name}.w"].shape) for name in sorted(names)}

    def loss_of(ids: Any, dense: Any, labels: Any) -> Any:
        x = paddle.concat([table(ids).flatten(1), dense], 1)
        for name, layer in layers.items():
            x = layer(x) if name == "output" else nn.functional.relu(layer(x))
        return nn.functional.binary_cross_entropy_with_logits(x, labels)

    parameters = {"embedding": table.weight}
    for name, layer in layers.items():
        parameters |= {f"{name}.w": layer.weight, f"{name}.b": layer.bias}
    return loss_of, parameters


def _eager_step(values: dict[str, np.ndarray], threads: int) -> Callable[[Batch], float]:
    paddle = imported("paddle", threads)
    loss_of, parameters = _model(paddle, values)
    for name, parameter in parameters.items():
        parameter.set_value(values[name])
    optimizer = paddle.optimizer.Adam(RATE, parameters=list(parameters.values()), lazy_mode=True)

    def step(batch: Batch) -> float:
        loss = loss_of(*map(paddle.to_tensor, batch))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss.item()

    return step


def _static_step(values: dict[str, np.ndarray], threads: int) -> Callable[[Batch], float]:
    os.environ.update(FLAGS_enable_pir_api="0")  # the newer Programs take twice as long over this
    paddle = imported("paddle", threads)
    paddle.enable_static()
    static, place = paddle.static, paddle.CPUPlace()
    loss_of, parameters = _model(paddle, values)
    feeds = {"ids": (26, "int64"), "dense": (13, "float32"), "labels": (1, "float32")}
    loss = loss_of(*(static.data(name, [None, width], dtype) for name, (width, dtype) in feeds.items()))
    paddle.optimizer.Adam(RATE, lazy_mode=True).minimize(loss)
    (executor := static.Executor(place)).run(static.default_startup_program())
    for name, parameter in parameters.items():
        static.global_scope().find_var(parameter.name).get_tensor().set(values[name], place)
    return lambda batch: executor.run(feed=dict(zip(feeds, batch, strict=True)), fetch_list=[loss])[0].item()


def epoch(path: Path, first_values: Path, *, static: bool, threads: int) -> tuple[float, float, float]:
    """The mean loss, the seconds in all, and those in the steps alone."""
    step = (_static_step if static else _eager_step)(dict(np.load(first_values)), threads)
    total = rows = stepping = 0.0
    started = time.perf_counter()
    for batch in batches_in(path):
        before = time.perf_counter()
        total += step(batch) * len(batch[0])
        rows, stepping = rows + len(batch[0]), stepping + time.perf_counter() - before
    return total / rows, time.perf_counter() - started, stepping
