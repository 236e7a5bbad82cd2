"""`oarlock demo`: train a model on handwritten digits, and compress it within a budget."""

from __future__ import annotations

import contextlib
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click
import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

import oarlock
from oarlock import nn, static
from oarlock.commands import plain_errors
from oarlock.extension.files import open_model
from oarlock_compress._job import run
from oarlock_compress._options import Job, Options
from oarlock_compress._progress import Clock, progress_on_stderr
from oarlock_compress._report import tables

if TYPE_CHECKING:
    from numpy.typing import NDArray

_PIXELS, _WIDTH, _CLASSES = 64, 1024, 10
_BATCH = 64
_RATES = [1e-3] * 12 + [1e-4] * 4  # one for each epoch
_TRAINING, _HELD_OUT = 1000, 500  # digits; the others are for the last test
_BUDGET, _MINUTES = 0.02, 0.5


class _Digits(NamedTuple):
    images: NDArray[np.float32]
    labels: NDArray[np.int64]


@click.command()
@click.option(
    "--seed", default=0, type=click.IntRange(0, 2**32 - 1), help="Seeds the split and the training."
)
def demo(seed: int) -> None:
    """Train an MLP on digits, and find its fastest form that changes at most 2% of its answers."""
    training, held_out, test = _load_digits(seed)
    console = Console(highlight=False, soft_wrap=True)
    console.print(f"An MLP {_PIXELS}-{_WIDTH}-{_WIDTH}-{_CLASSES} learns {_TRAINING:,} handwritten digits.")
    model = _trained(training, seed, console)
    console.print(
        "\nThen, as from the command line:\n    oarlock compress digits.oarlock --calibration training.npy "
        f"--held-out others.npy --budget {_BUDGET} --minutes {_MINUTES} -o small.oarlock\n"
    )
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), plain_errors():
        oarlock.jit.save(model, "digits", [static.InputSpec([None, _PIXELS], name="pixels")])
        job = Job(
            source=open_model("digits.oarlock"),
            output=Path("small.oarlock"),
            calibration=training.images,
            held_out=held_out.images,
            mask_input=False,
            options=Options(algorithm="sparsegpt"),
            budget=_BUDGET,
            minutes=_MINUTES,
        )
        with progress_on_stderr(clock := Clock(_MINUTES)) as progress:
            small, outcome = run(job, clock, progress)
    tables.show(outcome)
    images = oarlock.to_tensor(test.images)
    before, after = (np.mean(one(images).numpy().argmax(1) == test.labels) for one in (model, small))
    console.print(
        f"\nOn {len(test.labels)} new digits, accuracy is {before:.1%} before and {after:.1%} after."
    )


def _load_digits(seed: int) -> list[_Digits]:
    try:
        from sklearn.datasets import load_digits
    except ImportError as error:
        raise click.ClickException(
            "the demo needs scikit-learn; install oarlock's `demo` extra: pip install 'oarlock[demo]'"
        ) from error
    images, labels = load_digits(return_X_y=True)
    parts = np.split(np.random.default_rng(seed).permutation(len(labels)), [_TRAINING, _TRAINING + _HELD_OUT])
    return [_Digits((images[part] / 16).astype(np.float32), labels[part].astype(np.int64)) for part in parts]


def _trained(digits: _Digits, seed: int, console: Console) -> nn.Layer:
    """One training step is recorded as a Program, which then updates the model's own weights."""
    oarlock.seed(seed)
    first, second, head = nn.Linear(_PIXELS, _WIDTH), nn.Linear(_WIDTH, _WIDTH), nn.Linear(_WIDTH, _CLASSES)
    hidden = [("first", first), ("relu", nn.ReLU()), ("second", second), ("again", nn.ReLU())]
    model = nn.Sequential(*hidden, ("head", head), ("softmax", nn.Softmax()))
    optimizer, main, startup = (
        oarlock.optimizer.Adam(parameters=model.parameters()),
        static.Program(),
        static.Program(),
    )
    with static.program_guard(main, startup):
        logits = model[:-1](static.data("images", [None, _PIXELS]))
        loss = nn.functional.cross_entropy(logits, static.data("labels", [None], "int64"))
        optimizer.minimize(loss)
    executor, random = static.Executor(), np.random.default_rng(seed)
    executor.run(startup)
    step = executor.prepare(main, ["images", "labels"], [loss])
    columns = TextColumn("training"), BarColumn(), MofNCompleteColumn(), TextColumn("{task.fields[note]}")
    with Progress(*columns, console=console) as progress:
        task = progress.add_task("", total=len(_RATES), note="")
        for rate in _RATES:
            optimizer.set_lr(rate)
            batches = np.array_split(random.permutation(_TRAINING), -(-_TRAINING // _BATCH))
            losses = [
                step({"images": digits.images[one], "labels": digits.labels[one]})[0] for one in batches
            ]
            progress.update(task, advance=1, note=f"epochs, loss {np.mean(losses):.4f}")
    return model
