"""Measure oarlock beside its peers, and print the results as Markdown.

python benchmarks/run.py                                   # everything
python benchmarks/run.py --only linear --results r.json    # one section; the file keeps the others
python benchmarks/run.py --only --results r.json           # nothing: print and draw what the file has
python benchmarks/run.py --only int8 --models minilm       # one model's rows
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import cost
import inference
import int8
import int8_footprint
import limits
import results
import serving
import sparse_linear
import training
import training_modes
from harness import BenchmarkError, available
from machine import describe_machine
from tables import markdown, page

SECTIONS = {
    "int8": int8.measure,
    "training": training.measure,
    "mixed": training_modes.measure,
    "linear": sparse_linear.measure,
    "inference": inference.measure,
    "serving": serving.measure,
    "limits": limits.measure,
}


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="*", choices=SECTIONS, default=[*SECTIONS], help="what to measure")
    parser.add_argument(
        "--models",
        nargs="+",
        choices=list({**int8.MODELS, int8_footprint.NAME: None, **inference.MODELS}),
        help="only these, in the int8 and inference sections",
    )
    parser.add_argument("--recipes", nargs="+", choices=cost.RECIPES, default=[*cost.RECIPES], help="of int8")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each runner on each workload")
    parser.add_argument("--work", type=Path, default=Path("build/pretrained"), help="keeps exported models")
    parser.add_argument("--results", type=Path, metavar="FILE.json", help="updated after each section")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="speeds against the fastest peer")
    parser.add_argument(
        "--page", type=Path, metavar="FILE.md", help="the printed tables, as a page of the docs"
    )
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options


def _measure(name: str, options: argparse.Namespace) -> results.Section:
    from peaks import measure_peaks  # not at the top, which every runner's process imports again

    # Ratios among our own steps are near 1, and would drown in the noise of a few rounds.
    peaks, rounds = measure_peaks(), options.rounds * (3 if name == "mixed" else 1)
    choices = {"int8": (options.models, options.recipes), "inference": (options.models,)}.get(name, ())
    medians = "Medians" if name in ("int8", "mixed") else "Float32, medians"
    conditions = (
        f"{describe_machine()}. {medians} of {rounds} rounds. "
        f"Measured peaks: {peaks}. A floor is the greater of flops over the peak rate, and bytes over the "
        "bandwidth at that size."
    )
    return results.Section(conditions, SECTIONS[name](peaks, rounds, options.work, *choices))


def main() -> None:
    options = _options()
    sections = results.load(options.results) if options.results else {}
    for name in SECTIONS:
        if name in options.only:
            print(f"Measuring: {name}", file=sys.stderr)
            try:
                sections[name] = _measure(name, options)
            except BenchmarkError as error:
                sys.exit(f"The {name} section failed: {error}")
            if options.results:
                results.save(sections, options.results)
        if name in sections:
            print(markdown(name, sections[name]), flush=True)
    sections = {name: sections[name] for name in SECTIONS if name in sections}
    if options.page:
        options.page.parent.mkdir(parents=True, exist_ok=True)
        options.page.write_text(page(sections), "utf-8")
    if options.chart and available("matplotlib", "The chart"):
        from chart import draw

        draw((table for section in sections.values() for table in section.tables), options.chart)


if __name__ == "__main__":
    main()
