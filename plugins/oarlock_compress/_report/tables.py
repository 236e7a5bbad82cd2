"""The outcome as rows of text, for the terminal and for the page."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

import click

from oarlock.commands import print_table, printable
from oarlock_asp import mask_algorithms
from oarlock_compress._models import INT8_REFERENCE

if TYPE_CHECKING:
    from oarlock_compress._outcome import Latency, Outcome, WeightRow

Table = tuple[list[str], list[list[str]]]
"""Headings, as `print_table` takes them, and rows."""
_KINDS = {
    "choices": "a classifier's choices",
    "tokens": "a language model's logits",
    "embedding": "an embedding",
    "values": "plain values",
}


def show(outcome: Outcome) -> None:
    click.echo(printable(outcome.verdict) + "\n")
    for table in (quality(outcome), latency(outcome), weights(outcome)):
        if table[1]:
            print_table(*table)
    click.echo(printable("\n".join(remarks(outcome))))


def error_heading(outcome: Outcome) -> str:
    return "output error" if outcome.calibration_samples else "weight error"


def form_of(row: WeightRow) -> str:
    """Its recipe, unless the zeros that it came with make it another's."""
    if row.recipe is None or (
        row.recipe.endswith("int8") and row.dtype == "int8" and not row.mask_algo and row.pattern
    ):
        return f"{row.pattern or ''} {row.dtype}".strip()
    return row.recipe


def weights(outcome: Outcome) -> Table:
    rows = [
        [
            row.name,
            "x".join(map(str, row.shape)),
            form_of(row) if outcome.recipe else row.pattern or "dense",
            "" if row.error is None else f"{row.error:.1%}",
            row.skipped or "; ".join(filter(None, [row.kernel, row.note])),
        ]
        for row in outcome.weights
    ]
    form = "recipe" if outcome.recipe else "keep"
    return ["weight", "shape", form, f">{error_heading(outcome)}", "kernel, or why it was skipped"], rows


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count:,} bytes"


def shapes_of(one: Latency) -> str:
    median = ", ".join(dict.fromkeys("x".join(map(str, shape)) for shape in one.inputs.values()))
    median = median if len(median) < 40 else f"{median.partition(', ')[0]} and more"
    return median if one.shapes == 1 else f"{one.shapes} shapes around {median}"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3f} ms"


def quality(outcome: Outcome) -> Table:
    rows = [
        [output.output, figure.name, figure.text(figure.value), figure.interval, f"{figure.samples:,}"]
        for output in outcome.agreement
        for figure in output.figures
    ]
    return ["output", "on held-out samples", ">", "95% interval", ">samples"], rows


def latency(outcome: Outcome) -> Table:
    rows = [
        [
            shapes_of(one) if own is one.timings[0] else "",
            own.runner,
            *map(milliseconds, (own.mean, own.median, own.percentile_99)),
            f"{own.calls:,}",
            f"{one.seconds_before / own.mean:.2f}x",
        ]
        for one in outcome.latency
        for own in one.timings
    ]
    return ["latency", "", ">mean", ">median", ">99th percentile", ">calls", ">speed"], rows


def remarks(outcome: Outcome) -> list[str]:
    changed = [row for row in outcome.weights if not row.skipped]
    methods: dict[str | None, list[str]] = {}
    for row in changed:
        if row.mask_algo or not outcome.recipe:
            methods.setdefault(row.mask_algo, []).append(row.name)
    is_calibrated = outcome.recipe or not methods.keys().isdisjoint(mask_algorithms(calibrated=True))
    use = "calibrated" if is_calibrated else "errors measured"
    use += " on up to" if outcome.validation_samples else " on"
    samples = f", {use} {outcome.calibration_samples} samples" if outcome.calibration_samples else ""
    count, how = (
        f"{len(changed)} of {len(outcome.weights)} weights",
        f"keep {outcome.keep} with {outcome.mask_algo}",
    )
    forms = ", ".join(f"{number} to {form}" for form, number in Counter(map(form_of, changed)).items())
    done = f"Compressed {count} ({forms})" if outcome.recipe else f"Pruned {count} to {how}"
    if outcome.recipe and methods:
        done += f" with {outcome.mask_algo}"
    if outcome.validation_samples:
        samples += f" and chosen on {outcome.validation_samples} others"
    lines = [f"{done}{samples}, in {outcome.seconds:.0f} s."]
    if (before := outcome.bytes_before) and (after := outcome.bytes_after):
        lines.append(
            f"Wrote {outcome.output}: {_size(after)}, {after / before:.0%} of the bytes of {_size(before)}."
        )
    lines += outcome.notes
    if outcome.agreement:
        kinds = ", ".join(f"{one.output} as {_KINDS[one.kind]}" for one in outcome.agreement)
        lines.append(f"Judged {kinds}. If that is wrong, choose a --metric.")
    if len(methods) > 1:
        lines += [f"With {method}: {', '.join(names)}." for method, names in methods.items()]
    if outcome.mask_input:
        lines.append(f"Padding was left out: only positions with {outcome.mask_input} count.")
    if not outcome.held_out_samples:
        work = "compressing" if outcome.recipe else "pruning"
        lines.append(f"Without samples, agreement was not measured and {work} costs more. Add --calibration.")
    return lines + (_on_int8(outcome) if outcome.recipe else _on_sparsity(outcome, changed))


def _on_int8(outcome: Outcome) -> list[str]:
    if outcome.output.endswith(".onnx"):
        return [
            "This is a QDQ model for other runtimes, with one fixed scale for each activation and any zeros "
            "stored. Agreement was measured by computing it in floats in oarlock. Latency was not measured: "
            "time it, and check its results, in the runtime that will serve it."
        ]
    if slow := sum(INT8_REFERENCE in (row.kernel or "") for row in outcome.weights):
        return [
            f"{slow} int8 weights have no kernel here, and run on the reference, which is slower than "
            "float32. The kernels need a CPU and the `native` extra."
        ]
    return []


def _on_sparsity(outcome: Outcome, pruned: list[WeightRow]) -> list[str]:
    lines = []
    if not outcome.output.endswith(".oarlock"):
        lines.append(
            "This format stores the zeros, and the latency is oarlock's. An .oarlock file is smaller."
        )
    if slow := sum("sparse" not in (row.kernel or "") for row in pruned):
        lines.append(
            f"{slow} pruned weights run dense. A sparse kernel needs the `native` extra, float32, at most "
            "half kept, and a weight that is read as it is stored: by a product from the right, or by a "
            "convolution with one group and whole groups of channels."
        )
    return lines
