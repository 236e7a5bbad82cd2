"""A small classifier as a runner's phase, with batches and checkpoints."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

import oarlock
from oarlock import nn, static
from oarlock_runner import Context, Phase

if TYPE_CHECKING:
    from pathlib import Path

EPOCHS = 3


def small_context(init_model_path: Path | None, scope: static.Scope, *, hidden: int = 16) -> Context:
    phase = Phase("train", scope=scope, dataset_name="train")
    with static.program_guard(phase.main_program, phase.startup_program):
        body = nn.Linear(8, hidden, "body.w", "body.b")(static.data("x", [None, 8]))
        logits = nn.Linear(hidden, 4, "head.w", "head.b")(oarlock.tanh(body, name="features"))
        losses = nn.functional.cross_entropy(logits, static.data("y", [None], "int64"), reduction="none")
        loss = oarlock.mean(losses, name="loss")
    phase.minimize(loss, lambda trained: oarlock.optimizer.Momentum(0.1, parameters=trained), ["features"])
    rows = np.random.default_rng(0).standard_normal((4, 32, 8), np.float32)
    batches = [{"x": x, "y": x[:, :4].argmax(axis=1).astype("int64")} for x in rows]
    return Context([phase], init_model_path=init_model_path, dataset={"train": batches})


def train_an_epoch(context: Context) -> float:
    """Returns the mean loss."""
    (phase,) = context.phases
    steps = context.fleet.steps(phase, context.dataset["train"], [phase.main_program.var("loss")])
    return float(np.mean([loss for _, (loss,) in steps]))


def write_checkpoints(folder: Path) -> Path:
    """Apart from the test, whose hooks and random numbers must not be involved."""
    with oarlock.extension.isolated():
        oarlock.seed(7_304_591)  # which no test is likely to choose for its own initial values
        context = small_context(None, static.Scope())
        context.fleet.initialise(context.phases[0])
        for context.current_epoch in range(EPOCHS):
            train_an_epoch(context)
            context.save(folder / str(context.current_epoch))
    return folder
