"""The outcome as one HTML page that needs nothing else. Names from a model are only ever text in it."""

from __future__ import annotations

import functools
import html
import importlib.util
import math
from typing import TYPE_CHECKING

from oarlock_compress._report import plots, tables

if TYPE_CHECKING:
    from oarlock_compress._outcome import Outcome

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 70rem; margin: 2rem auto; padding: 0 1rem;
       color: #1f2933; background: white }
h1 { font-size: 1.5rem; overflow-wrap: anywhere } h2 { font-size: 1.15rem; margin-top: 2.2rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .8rem; border-bottom: 1px solid #e4e7eb; text-align: left }
td:nth-child(3) { white-space: nowrap }
td:first-child { overflow-wrap: anywhere } .number { text-align: right; white-space: nowrap }
img { max-width: 100% } h3 { font-size: 1rem } .caption { color: #52606d; font-size: .9rem }
.verdict { font-size: 1.15rem; padding: .8rem 1rem; background: #f0f5f7; border-left: 4px solid #1f6f8b }
"""
_TRIED = (
    "The star is measured on the held-out samples. A model that was only tried has its drift on the "
    "validation samples, which are perturbed for a classifier, and a speed by its layers' times."
)


def require_matplotlib() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise ImportError(
            "--report needs matplotlib; install oarlock's `plot` extra: pip install 'oarlock[plot]'"
        )


def render(outcome: Outcome) -> str:
    done = f"compressed to {outcome.recipe}" if outcome.recipe else f"pruned to keep {outcome.keep}"
    title = html.escape(f"{outcome.model}, {'compressed' if outcome.recipe == 'search' else done}")
    parts = [f"<h1>{title}</h1>", f'<p class="verdict">{html.escape(outcome.verdict)}</p>']
    if outcome.drift and outcome.speedup and math.isfinite(outcome.drift.value):
        parts.append(plots.image("Speed against drift", 3.6, lambda axes: plots.frontier(axes, outcome)))
    if outcome.tried:
        parts.append(f'<p class="caption">{_TRIED}</p>')
    parts.append(f"<ul>{''.join(f'<li>{html.escape(line)}</li>' for line in tables.remarks(outcome))}</ul>")
    if outcome.agreement:
        parts += ["<h2>Quality</h2>", _table(tables.quality(outcome))]
    for output in outcome.agreement:
        if output.sample_errors:
            parts.append(f"<h3>{html.escape(output.output)}, sample by sample</h3>")
            draw = functools.partial(plots.sample_errors, output=output)
            parts.append(plots.image("Each sample's relative error", 2.2, draw))
    if outcome.latency:
        parts += ["<h2>Latency</h2>", _table(tables.latency(outcome))]
    parts += ["<h2>Layers</h2>", _layers(outcome), _table(tables.weights(outcome))]
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{title}</title>'
    opening = f'<!DOCTYPE html>\n<html lang="en"><head>{head}<style>{_STYLE}</style></head><body>'
    return "\n".join([opening, *parts, "</body></html>\n"])


def _layers(outcome: Outcome) -> str:
    if outcome.recipe:
        inches = 0.7 + 0.3 * len(set(map(tables.form_of, outcome.weights)))
        return plots.image("Each layer's recipe", inches, lambda axes: plots.recipes(axes, outcome))
    inches = 1 + 0.2 * sum(row.error is not None for row in outcome.weights)
    advice = "<p>Those with the largest error are the first to try with <code>--exclude</code>.</p>"
    return advice + plots.image(
        "Each weight's relative error", inches, lambda axes: plots.weight_errors(axes, outcome)
    )


def _table(table: tables.Table) -> str:
    headings, rows = table
    styles = [' class="number"' if heading.startswith(">") else "" for heading in headings]

    def line(tag: str, cells: list[str]) -> str:
        inside = (
            f"<{tag}{style}>{html.escape(cell)}</{tag}>" for style, cell in zip(styles, cells, strict=True)
        )
        return f"<tr>{''.join(inside)}</tr>\n"

    top = line("th", [heading.removeprefix(">") for heading in headings])
    return f"<table>\n{top}{''.join(line('td', row) for row in rows)}</table>"
