"""The runner on Criteo's format: `speed` beside Paddle, and the example's `accuracy` in every mode."""

from __future__ import annotations

import argparse
import contextlib
import functools
import io
import itertools
import json
import multiprocessing
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import click_paddle
from click_rows import write_rows
from harness import available, require_agreement
from machine import cores, describe_machine, own_peak_bytes

EXAMPLE = Path(__file__).parents[1] / "examples" / "criteo" / "deepfm.yaml"
_TWO_WORKERS = ["class=local_cluster_train", "worker_num=2"]
MODES = {
    "one process": [],
    "collective": [*_TWO_WORKERS, "fleet_mode=collective"],
    **{
        mode: [*_TWO_WORKERS, "server_num=2", f"distribute_strategy={mode}"]
        for mode in ("sync", "async", "half_async", "geo")
    },
}


def quietly_run(config: Any, overrides: Sequence[str] = ()) -> list[dict[str, Any]]:
    import oarlock  # here, so that Paddle's processes go without it

    with contextlib.redirect_stdout(io.StringIO()):
        return oarlock.runner.run(config, overrides)


def dnn_config(path: Path, rate: float = click_paddle.RATE, **runner: Any) -> dict[str, Any]:
    """With PaddleRec's sizes, which are the defaults."""
    return {
        "mode": "train",
        "runner": [{"name": "train", "class": "train", "epochs": 1, "print_interval": 10**9, **runner}],
        "phase": [{"name": "train", "model": "dnn", "dataset_name": "rows"}],
        "dataset": [
            {"name": "rows", "data_path": path, "format": "criteo", "batch_size": click_paddle.BATCH}
        ],
        "hyper_parameters": {"optimizer": {"class": "Adam", "learning_rate": rate}},
    }


def write_first_values(target: Path) -> None:
    """Those of the runner's `dnn`, from an epoch that learns nothing."""
    from oarlock.runner import Checkpoint, Phase

    write_rows(rows := target.with_suffix(".txt"), 1)
    (record,) = quietly_run(dnn_config(rows, 0, save_checkpoint_path=target.with_suffix("")))
    saved = Checkpoint(record["checkpoint"]).phase_for(Phase("train"))
    np.savez(target, **{name: saved.read(name) for name in saved.model})


def own_epoch(path: Path, first_values: Path) -> tuple[float, float, None]:
    """Unlike Paddle's, these seconds include the imports, making the model and compiling."""
    started = time.perf_counter()
    (record,) = quietly_run(dnn_config(path))
    return record["loss"], time.perf_counter() - started, None


def with_peak(epoch: Callable[..., tuple[Any, ...]], *arguments: Path) -> tuple[Any, ...]:
    return *epoch(*arguments), own_peak_bytes()


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def speed(folder: Path, rows: int, rounds: int) -> None:
    epochs: dict[str, Callable[..., Any]] = {"oarlock": own_epoch}
    kinds = ("eager", "static") if available("paddle", "Paddle") else ()
    for kind, threads in itertools.product(kinds, {1, cores()}):
        name = f"Paddle {kind}, {threads} thread{'s' * (threads > 1)}"
        epochs[name] = functools.partial(click_paddle.epoch, static=kind == "static", threads=threads)
    few, many, first_values = folder / "few.txt", folder / "many.txt", folder / "first.npz"
    write_rows(few, rows // 10)
    write_rows(many, rows)
    apart(write_first_values, first_values)
    small = {name: apart(with_peak, epoch, few, first_values) for name, epoch in epochs.items()}
    for name, (loss, *_) in small.items():
        require_agreement(name, np.array(loss), "oarlock", np.array(small["oarlock"][0]), 2e-3)
    for kind in kinds:  # on some processors more threads slow Paddle down, so the faster goes on
        for name in sorted((name for name in epochs if kind in name), key=lambda name: small[name][1])[1:]:
            del epochs[name]
    turns = [
        {name: apart(with_peak, epoch, many, first_values) for name, epoch in epochs.items()}
        for _ in range(rounds)
    ]

    def median(name: str, figure: int) -> float:
        return statistics.median(turn[name][figure] for turn in turns)

    def rate(name: str, figure: int) -> str:
        ratio = "" if name == "oarlock" else f" ({median(name, figure) / median('oarlock', 1):.2f}×)"
        return f"{rows / median(name, figure):,.0f}{ratio}"

    print(f"| | Rows a second | Without its reading | Loss | Peak at {rows // 10:,} rows | At {rows:,} |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in epochs:
        peaks = " | ".join(f"{size / 1e6:.0f} MB" for size in (small[name][3], median(name, 3)))
        stepping = "" if name == "oarlock" else rate(name, 2)
        print(f"| {name} | {rate(name, 1)} | {stepping} | {median(name, 0):.4f} | {peaks} |")


def accuracy(folder: Path, data: Path, seeds: int) -> None:
    lines = data.read_bytes().splitlines(keepends=True)
    (folder / "train.txt").write_bytes(b"".join(lines[: len(lines) * 4 // 5]))
    (folder / "test.txt").write_bytes(b"".join(lines[len(lines) * 4 // 5 :]))
    table = [f"| Seed | {' | '.join(MODES)} |", "|--:" * (len(MODES) + 1) + "|"]
    for seed in range(seeds):
        scores = []
        for keys in MODES.values():
            saved, log = folder / "saved", folder / "log"
            own = [f"runner.train.{key}" for key in (*keys, f"seed={seed}", f"save_checkpoint_path={saved}")]
            overrides = [
                f"-o{one}" for one in (f"workspace={folder}", f"runner.infer.init_model_path={saved}", *own)
            ]
            command = [sys.executable, "-m", "oarlock", "run", EXAMPLE, "--log-json", log, *overrides]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            scores.append(f"{json.loads(log.read_text().splitlines()[-1])['auc']:.4f}")
            shutil.rmtree(saved)
        table.append(f"| {seed} | {' | '.join(scores)} |")
    print("\n".join(table))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    (timing := commands.add_parser("speed")).set_defaults(measure=speed)
    timing.add_argument("--rows", type=int, default=1_000_000)
    timing.add_argument("--rounds", type=int, default=3)
    (scoring := commands.add_parser("accuracy")).set_defaults(measure=accuracy)
    scoring.add_argument("data", type=Path, help="raw Criteo rows, of which the last fifth is held out")
    scoring.add_argument("--seeds", type=int, default=3)
    options = vars(parser.parse_args())
    print(describe_machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as folder:
        options.pop("measure")(Path(folder), **options)


if __name__ == "__main__":
    main()
