"""The int8 section: each recipe of `oarlock compress`, against the fastest of the peers' int8."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

import cost
import decoders
import int8_footprint
import model_costs
import models
from harness import Contest, Entrant, Work, available
from machine import Peaks
from openvino_runners import in_openvino, in_openvino_reshaped
from results import Race, Table

ONNXRUNTIME, OPENVINO = "onnxruntime int8", "OpenVINO int8"
FLOAT32, DEFAULT = "onnxruntime float32", "OpenVINO default"
_TOKENS = dict.fromkeys(((1, 16), (1, 128), (8, 128), (32, 32)), "{0}×{1} tokens")
_IMAGES = dict.fromkeys(((1, 3, 224, 224), (8, 3, 224, 224)), "Batch {0}")
_DECODED = {(200,): "A token, of {0} after a prompt of 32"}
_DECODING_ROUNDS = 3
_DYNAMIC = ("dynamic", "fused")
# The root-mean-square error. Scales by tensor cost the peers up to 0.18, and scales by row a third of that.
_loosely, _closely = (partial(Entrant, tolerance=tolerance, norm=2) for tolerance in (0.25, 0.1))
_GROUP = "Against int8 peers, mean of shapes"


@dataclass(frozen=True)
class _Model:
    title: str
    rows: Mapping[tuple[int, ...], str]
    onnxruntime: tuple[str, ...]
    """Its kinds of file in peer_files.py."""
    note: str


_TRANSFORMER = (
    "onnxruntime's int8 is `quantize_dynamic`, after its pre-processing or after its transformer fusions "
    "on an export with eager attention, which they need. OpenVINO's is `nncf.quantize` for transformers, "
    "compiled for any shape or for the row's."
)
MODELS = {
    "distilbert": _Model(
        "DistilBERT",
        _TOKENS,
        _DYNAMIC,
        "The first three columns are the recipes of `oarlock compress`, and Speed has a figure for each, "
        "against the faster int8 peer. Floors are at the int8 peak, attention included, and count kept "
        "weights; the Floor column is the first recipe's. int8 results are checked against float32, and "
        f"pruned ones against the same file on NumPy's kernels. {_TRANSFORMER} A peer's time is that of its "
        "fastest set-up. OpenVINO's default precision is bfloat16 where the processor has it.",
    ),
    "minilm": _Model("all-MiniLM-L6-v2", _TOKENS, _DYNAMIC, "Set up as DistilBERT is."),
    "vit": _Model("ViT-B/16", _IMAGES, _DYNAMIC, "Set up as DistilBERT is."),
    "resnet50": _Model(
        "ResNet-50", _IMAGES, ("static",), "The peers' int8 is `quantize_static` and `nncf.quantize`."
    ),
    "smollm2": _Model(
        "SmolLM2-135M decoding",
        _DECODED,
        (*_DYNAMIC, "nbits"),
        "Greedy, with past keys and values. onnxruntime's int8 is the faster of `quantize_dynamic` and 8-bit "
        "`MatMulNBits` with int8 activations. OpenVINO's model is converted from torch and keeps its cache "
        "as state; its int8 is `nncf.compress_weights`. oarlock's are calibrated on made-up tokens. "
        f"Medians of at most {_DECODING_ROUNDS} rounds.",
    ),
}
READER = _Model(
    "DistilBERT for SQuAD", dict.fromkeys(((1, 128), (1, 384), (8, 192)), "{0}×{1} tokens"), _DYNAMIC, ""
)


def _on_numpy(setup: Callable[..., Work], *case: object) -> Work:
    import oarlock

    if (manager := oarlock.get_plugin_manager()).has_plugin("native"):
        manager.unregister(name="native")
    return setup(*case)


def _last_sample(path: Path, *shape: int) -> Work:
    """NumPy's kernels are slow, and a sample's result does not depend on its batch mates."""
    return partial(models.loaded(path), **{name: each[-1:] for name, each in models.made_up(shape).items()})


def peers(model: _Model, source: Path) -> dict[str, Entrant]:
    """A peer's set-ups are named `peer: set-up`."""
    decodes = model.rows is _DECODED
    onnxruntime = (decoders if decodes else models).in_onnxruntime
    found = {FLOAT32: Entrant(partial(onnxruntime, source), needs="onnxruntime")}
    for kind in model.onnxruntime:
        path = models.peer_file(source, f"onnxruntime-{kind}")
        found[f"{ONNXRUNTIME}: {kind}"] = _loosely(partial(onnxruntime, path), "onnxruntime")
    if available("nncf", "OpenVINO"):
        entrant = partial(_loosely, needs="openvino")
        path = models.peer_file(source, "openvino-weights" if decodes else "openvino-static")
        if decodes:
            found[DEFAULT] = entrant(
                partial(decoders.in_openvino, models.peer_file(source, "openvino-stateful"))
            )
            found[OPENVINO] = entrant(partial(decoders.in_openvino, path))
        else:
            found[DEFAULT] = entrant(partial(in_openvino_reshaped, source))
            found[f"{OPENVINO}: any shape"] = entrant(partial(in_openvino, path))
            found[f"{OPENVINO}: one shape"] = entrant(partial(in_openvino_reshaped, path))
    return found


def _own(model: _Model, source: Path, recipe: str) -> dict[str, Entrant]:
    calls = decoders if (decodes := model.rows is _DECODED) else models
    setup = partial(calls.in_oarlock, path := calls.compressed(source, recipe))
    if cost.RECIPES[recipe].kept == 1:
        return {recipe: _closely(setup)}
    # Pruning by magnitude makes another model, so float32 cannot say what its results should be.
    reference, checked = (setup, np.s_[:]) if decodes else (partial(_last_sample, path), np.s_[-1:])
    return {
        f"{recipe} on NumPy": Entrant(partial(_on_numpy, reference), group=recipe, timed=False),
        recipe: _closely(setup, group=recipe, checked=checked),
    }


def fastest_setups(seconds: Mapping[str, float]) -> dict[str, float]:
    fastest: dict[str, float] = {}
    for name, value in seconds.items():
        runner = name.partition(": ")[0]
        fastest[runner] = min(value, fastest.get(runner, value))
    return fastest


def _table(name: str, source: Path, recipes: list[str], peaks: Peaks, rounds: int) -> Table:
    model = MODELS[name]
    table = Table(model.title, model.note, averaged=len(model.rows) > 1, group=_GROUP)
    entrants = peers(model, source)
    for recipe in recipes:
        entrants |= _own(model, source, recipe)
    with Contest(entrants) as contest:
        for case, title in model.rows.items():
            turns = min(rounds, _DECODING_ROUNDS) if model.rows is _DECODED else rounds
            seconds, work = contest.measure(*case, rounds=turns), title.format(*case)
            each = ", ".join(f"{runner} {value * 1e3:.2f}" for runner, value in seconds.items())
            print(f"{model.title}, {work}, in ms: {each}", file=sys.stderr)
            shown = {recipe: seconds[recipe] for recipe in recipes} | fastest_setups(seconds)
            costs = {recipe: getattr(model_costs, name)(case, cost.RECIPES[recipe]) for recipe in recipes}
            floors = {recipe: peaks.floor(each, int8=True) for recipe, each in costs.items()}
            table.races.append(
                Race(work, recipes[0], shown, [ONNXRUNTIME, OPENVINO], floors, others=recipes[1:])
            )
    return table


def measure(
    peaks: Peaks,
    rounds: int,
    work: Path,
    names: Collection[str] | None = None,
    recipes: Collection[str] = cost.RECIPES,
) -> list[Table]:
    if not available("onnxruntime", "The int8 section"):
        return []
    tables = [
        _table(name, models.exported(name, work), list(recipes), peaks, rounds)
        for name in MODELS
        if (not names or name in names) and models.can_export(name, work)
    ]
    if (not names or int8_footprint.NAME in names) and models.can_export("distilbert", work):
        tables.append(int8_footprint.measure(models.exported("distilbert", work)))
    return tables
