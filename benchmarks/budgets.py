"""`oarlock compress` within a budget, on real models: its cost, its quality on unseen data, and its speed.

    python benchmarks/budgets.py minilm-spearman --data DATA

It needs the `pretrained` extra, and downloads the models. tasks.py says what DATA holds. Everything that it
makes, each command's report included, stays in `--work`.
"""

import argparse
import statistics
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import budget_tasks as tasks
import decoders
import int8
import models
from harness import BenchmarkError, Contest, Entrant
from machine import describe_machine
from serving_probes import oarlock_runtime, onnxruntime_runtime

_ROUNDS = 5


class Case(NamedTuple):
    model: str
    task: type
    options: str = ""


CASES = {
    "distilbert": Case("distilbert", tasks.Sentiment),
    "distilbert-wide": Case("distilbert", tasks.Sentiment, "--budget 0.06 --minutes 5"),
    "minilm": Case("minilm", tasks.Similarity),
    "minilm-spearman": Case("minilm", tasks.LabelledSimilarity, "--metric spearman --budget 0.5"),
    "resnet50": Case("resnet50", tasks.Images, "--budget 0.04"),
    "squad": Case("squad", tasks.Answers, "--budget 0.05 --minutes 6"),
    "smollm2": Case("smollm2", tasks.Replies, "--budget 0.03"),
    "distilgpt2": Case("distilgpt2", tasks.PerplexityWithMoreText, "--recipe 2:4-int8 --minutes 20"),
}


def _first_output(path, *shape):
    run, feed = oarlock_runtime(path), models.made_up(shape)
    return lambda: run(feed)[0]


def speeds(name, source, target):
    """Against the fastest int8 peer, for each of the model's shapes."""
    model = int8.READER if name == "squad" else int8.MODELS[name]
    entrants = {key: one for key, one in int8.peers(model, source).items() if key != int8.DEFAULT}
    # Its quality is scored on real data, so it need not agree with the others on made-up inputs.
    setup = decoders.in_oarlock if name == "smollm2" else _first_output
    entrants["oarlock"] = Entrant(partial(setup, target), group="oarlock")
    ratios = {}
    with Contest(entrants) as contest:
        for case, title in model.rows.items():
            seconds = contest.measure(*case, rounds=3 if name == "smollm2" else _ROUNDS)
            peer = min(value for key, value in seconds.items() if " int8" in key)
            ratios[title.format(*case)] = peer / seconds["oarlock"]
    return ratios


def measure(name, options):
    case, target = CASES[name], options.work / f"{name}-budget.oarlock"
    source, task = models.exported(case.model, options.work), case.task(case.model, options.data)
    if "compress" in options.steps:
        np.savez(samples := options.work / f"{name}-samples.npz", **task.samples)
        flags = ["--calibration", samples, "--report", target.with_suffix(".html"), *case.options.split()]
        print(
            "{}: compressed in {:.0f} s and {:.2f} GB".format(name, *models.compress(source, target, *flags))
        )
        print(
            next(line for line in target.with_suffix(".log").read_text().splitlines() if " as the " in line)
        )
    if "score" in options.steps:
        runtimes = oarlock_runtime(target), onnxruntime_runtime(source)
        print(f"{name}: {task.report(*runtimes)}; {target.stat().st_size / 1e6:.1f} MB", flush=True)
        models.session.cache_clear()
    if "time" in options.steps and "--recipe" not in case.options:
        ratios = speeds(case.model, source, target)
        each = ", ".join(f"{title} {ratio:.2f}" for title, ratio in ratios.items())
        print(
            f"{name}: {statistics.geometric_mean(ratios.values()):.2f}× the fastest int8 peer ({each})",
            flush=True,
        )


def main():
    steps = ["compress", "score", "time"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--work", type=Path, default=Path("build/pretrained"))
    parser.add_argument(
        "--steps", nargs="+", choices=steps, default=steps, help="the others use an earlier file"
    )
    options = parser.parse_args()
    print(describe_machine())
    measure(options.case, options)


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, FileNotFoundError) as error:
        sys.exit(str(error))
