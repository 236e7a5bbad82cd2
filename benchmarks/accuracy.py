"""Real pretrained models through `oarlock compress --calibration`: what that costs, and what they score.

    python benchmarks/accuracy.py distilbert --data DATA --recipes int8 paired-int8

It needs the `pretrained` extra, and downloads the model. tasks.py says what DATA holds. Everything that it
makes stays in `--work`.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

from cost import RECIPES
from harness import BenchmarkError
from machine import describe_machine
from models import compress, exported
from serving_probes import oarlock_runtime, onnxruntime_runtime
from tasks import TASKS


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=TASKS)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--work", type=Path, default=Path("build/pretrained"))
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=[*RECIPES])
    parser.add_argument(
        "--limit", type=int, help="calibrate and score on this many samples, as a trial; classifiers need 32"
    )
    parser.add_argument("--reuse", action="store_true", help="score the files that an earlier run left")
    options = parser.parse_args()
    task, source = (
        TASKS[options.model](options.model, options.data, options.limit),
        exported(options.model, options.work),
    )
    stem = f"{options.model}{f'-{options.limit}' if options.limit else ''}"
    print(describe_machine())

    flags = []
    for flag, arrays in (("calibration", task.calibration), ("held-out", task.held_out)):
        np.savez(samples := options.work / f"{stem}-{flag}.npz", **arrays)
        flags += [f"--{flag}", samples]
    dense = task.answers(onnxruntime_runtime(source))
    print(f"{options.model}, dense in onnxruntime: {task.score(dense, dense)}", flush=True)
    for recipe in options.recipes:
        target, cost = options.work / f"{stem}-{recipe.replace(':', 'of')}-calibrated.oarlock", ""
        if not (options.reuse and target.exists()):
            cost = "; compressed in {:.0f} s and {:.1f} GB".format(
                *compress(source, target, "--recipe", recipe, *flags)
            )
        score = task.score(task.answers(oarlock_runtime(target)), dense)
        sizes = f"{target.stat().st_size / 1e6:.1f} of {source.stat().st_size / 1e6:.0f} MB"
        print(f"{options.model}, {recipe}: {score}; {sizes}{cost}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, FileNotFoundError) as error:
        sys.exit(str(error))
