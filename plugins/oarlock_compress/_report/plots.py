"""The page's plots."""

from __future__ import annotations

import base64
import html
import io
import math
import warnings
from typing import TYPE_CHECKING

from oarlock_compress._report import tables

if TYPE_CHECKING:
    from collections.abc import Callable

    from matplotlib.axes import Axes

    from oarlock_compress._outcome import Agreement, Outcome

_GREY, _BLUE, _RED = "#8793a1", "#1f6f8b", "#c2410c"
_FORMS = (_BLUE, "#d9a21b", "#7c3f98", "#2f9e6e", _RED)
_LONGEST_LABEL = 56


def image(description: str, inches: float, draw: Callable[[Axes], None]) -> str:
    import matplotlib
    from matplotlib.figure import Figure

    drawing = io.BytesIO()
    # A name may have letters that the font lacks; the table has them all.
    with (
        matplotlib.rc_context({"text.parse_math": False, "font.size": 9}),
        warnings.catch_warnings(action="ignore"),
    ):
        figure = Figure(figsize=(9, inches), layout="constrained")
        axes = figure.subplots()
        axes.spines[["top", "right"]].set_visible(False)
        draw(axes)
        figure.savefig(drawing, format="svg", metadata={"Date": None})
    source = base64.b64encode(drawing.getvalue()).decode()
    return f'<p><img alt="{html.escape(description)}" src="data:image/svg+xml;base64,{source}"></p>'


def _in_percent(axes: Axes) -> None:
    axes.xaxis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")


def _plain(text: str) -> str:
    return ascii(text[-_LONGEST_LABEL:])[1:-1]


def frontier(axes: Axes, outcome: Outcome) -> None:
    """Speed against drift."""
    drift, speed = outcome.drift, outcome.speedup
    assert drift is not None
    assert speed is not None
    axes.plot([0], [1], "s", color="black", label="the original", clip_on=False)
    for is_recovered, label in ((False, "tried"), (True, "tried, after recovery")):
        if own := [
            one for one in outcome.tried if one.is_recovered == is_recovered and math.isfinite(one.drift)
        ]:
            style = {"color": _GREY, "markerfacecolor": _GREY if is_recovered else "white"}
            axes.plot([one.drift for one in own], [one.speedup for one in own], "o", label=label, **style)  # type: ignore[arg-type]
    spread = [
        [abs(end - drift.value) if end is not None and math.isfinite(end) else 0]
        for end in (drift.low, drift.high)
    ]
    label = "chosen, with its 95% interval" if outcome.tried else "the result, with its 95% interval"
    axes.errorbar(
        [drift.value], [speed], xerr=spread, fmt="*", markersize=15, capsize=4, color=_RED, label=label
    )
    if outcome.budget is not None:
        axes.axvline(outcome.budget, color=_RED, linestyle="--", linewidth=1, label="the budget")
    for at, line in zip(range(2, len(outcome.latency[0].timings)), (":", "-."), strict=False):
        ratios = [one.seconds_before / one.timings[at].mean for one in outcome.latency]
        peer, name = math.prod(ratios) ** (1 / len(ratios)), outcome.latency[0].timings[at].runner
        axes.axhline(peer, color=_BLUE, linestyle=line, linewidth=1, label=name)
    if drift.unit == "%":
        _in_percent(axes)
    axes.yaxis.set_major_formatter(lambda ratio, _: f"{ratio:g}×")
    axes.set(
        xlabel=_plain(drift.name), ylabel="speed against the original", ylim=(0, 1.08 * axes.get_ylim()[1])
    )
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))


def sample_errors(axes: Axes, output: Agreement) -> None:
    axes.hist(output.sample_errors, bins=30, range=(0, max(output.sample_errors) or 1), color=_BLUE, log=True)
    axes.yaxis.set_major_formatter(lambda count, _: f"{count:g}")
    axes.yaxis.set_minor_formatter(lambda *_: "")
    axes.set(xlabel="relative error against the original", ylabel="samples")
    _in_percent(axes)


def weight_errors(axes: Axes, outcome: Outcome) -> None:
    errors = {row.name: row.error for row in outcome.weights if row.error is not None}
    axes.barh(range(len(errors)), list(errors.values()), color=_BLUE)
    axes.set_yticks(range(len(errors)), list(map(_plain, errors)))
    axes.set(xlabel=f"relative {tables.error_heading(outcome)}", ylim=(len(errors) - 0.4, -0.6))
    _in_percent(axes)


def recipes(axes: Axes, outcome: Outcome) -> None:
    """A cell for each weight, in the order of use, and a line of them for each recipe."""
    forms = list(map(tables.form_of, outcome.weights))
    names = sorted(set(forms), key=lambda form: ("float" not in form, len(form), form))
    for line, name in enumerate(names):
        cells = [(at + 0.55, 0.9) for at, form in enumerate(forms) if form == name]
        axes.broken_barh(
            cells, (line - 0.4, 0.8), color=_GREY if "float" in name else _FORMS[line % len(_FORMS)]
        )
    axes.set_yticks(range(len(names)), list(map(_plain, names)))
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.set(
        xlabel="weights, in the order of use", xlim=(0.4, len(forms) + 0.6), ylim=(len(names) - 0.4, -0.6)
    )
