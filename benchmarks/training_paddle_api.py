"""Training steps in oarlock and in Paddle, which run the same code."""

from __future__ import annotations

import importlib
import itertools
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from harness import Work
from machine import cores
from training_cases import Case, Conv, Dense, Encoder, Layer

Library = Literal["oarlock", "paddle"]


class Mode(NamedTuple):
    dtype: str | None = None
    """Of mixed precision. float16 has loss scaling."""
    masks: str | None = None
    """The algorithm."""
    dropout: float = 0.0


PLAIN = Mode()


def imported(library: Library, threads: int | None = None) -> Any:
    if library == "oarlock":
        return importlib.import_module(library)
    # Paddle takes one core unless it is told otherwise, both before its import and after.
    threads = threads or cores()
    os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "FLAGS_paddle_num_threads"), str(threads))
    os.environ.setdefault("GLOG_minloglevel", "2")
    warnings.filterwarnings("ignore", module="paddle")
    paddle = importlib.import_module(library)
    paddle.base.core.set_num_threads(threads)  # oneDNN stays off: its static training steps crash
    return paddle


def _layer(nn: Any, layer: Layer, dropout: float) -> Any:
    match layer:
        case Dense(inputs, outputs):
            return nn.Linear(inputs, outputs)
        case Conv(inputs, outputs):
            return nn.Conv2D(inputs, outputs, 3, padding=1)
        case Encoder(width, heads, hidden):
            return nn.TransformerEncoderLayer(width, heads, hidden, dropout=dropout)
        case "pool":
            return nn.MaxPool2D(2)
    return nn.ReLU() if layer == "relu" else nn.Flatten()


def model_for(api: Any, case: Case, dropout: float = 0.0) -> Any:
    return api.nn.Sequential(*(_layer(api.nn, layer, dropout) for layer in case.layers))


def first_values(model: Any, case: Case) -> Iterator[tuple[Any, np.ndarray]]:
    for layer, weights in zip(model.children(), case.weights(), strict=True):
        for name, parameter in layer.named_parameters():
            yield parameter, weights[name]


def loss_for(api: Any, case: Case) -> Callable[..., Any]:
    return api.nn.functional.cross_entropy if case.classifies else api.nn.functional.mse_loss


def program(library: Library, case: Case, mode: Mode = PLAIN) -> Callable[..., float]:
    """A function from inputs and targets, of any batch size, to the loss of one `Executor.run`."""
    api = imported(library)
    api.enable_static()
    static = api.static
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup):
        model, shape = model_for(api, case, mode.dropout), [None, *case.sample]
        y = static.data("y", [None], "int64") if case.classifies else static.data("y", shape)
        loss = loss_for(api, case)(model(static.data("x", shape)), y)
        optimizer = getattr(api.optimizer, case.optimizer)(case.learning_rate)
        optimizer = static.amp.decorate(optimizer, dtype=mode.dtype) if mode.dtype else optimizer
        (api.incubate.asp.decorate(optimizer) if mode.masks else optimizer).minimize(loss)
    place = api.CPUPlace()
    executor = static.Executor(place)
    executor.run(startup)
    for parameter, value in first_values(model, case):
        static.global_scope().find_var(parameter.name).get_tensor().set(value, place)
    if mode.masks:
        api.incubate.asp.prune_model(main, mask_algo=mode.masks)
    api.seed(0)
    return lambda x, y: executor.run(main, {"x": x, "y": y}, [loss])[0].item()


def planned(library: Library, case: Case, *, mode: Mode = PLAIN) -> Work:
    step, batches = program(library, case, mode), case.batches()
    return lambda: step(*next(batches))


def eager(
    library: Library, case: Case, *, traced: bool = False, mode: Mode = PLAIN, warms_up: bool = False
) -> Work:
    api = imported(library)
    api.disable_static()
    model, loss_of, batches = model_for(api, case, mode.dropout), loss_for(api, case), case.batches()
    for parameter, value in first_values(model, case):
        parameter.set_value(value)
    optimizer = getattr(api.optimizer, case.optimizer)(case.learning_rate, parameters=model.parameters())
    if mode.masks:
        optimizer = api.incubate.asp.decorate(optimizer)
        api.incubate.asp.prune_model(model, mask_algo=mode.masks)
    api.seed(0)

    factor_of_next = (min(1.0, number / 1e6) for number in itertools.count(1)).__next__ if warms_up else None

    def step(x: Any, y: Any) -> Any:
        loss = loss_of(model(x), y)
        if factor_of_next is not None:
            loss = loss * factor_of_next()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    scaler = api.amp.GradScaler(enable=mode.dtype == "float16") if mode.dtype else None

    def mixed_step(x: Any, y: Any) -> Any:
        with api.amp.auto_cast(dtype=mode.dtype):
            loss = loss_of(model(x), y)
        scaler.scale(loss).backward()
        scaler.minimize(optimizer)
        optimizer.clear_grad()
        return loss

    run = mixed_step if mode.dtype else step
    run = api.jit.to_static(run) if traced else run
    return lambda: run(*map(api.to_tensor, next(batches))).item()
