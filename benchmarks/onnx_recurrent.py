"""Recurrent models that torch exported, dense and at 2:4, beside onnxruntime on the same files.

python benchmarks/onnx_recurrent.py [--rounds 3] [MODEL ...]
"""

from __future__ import annotations

import argparse
import logging
import statistics
import tempfile
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

import models
from harness import Contest, Entrant, Work, available
from machine import describe_machine

VOCABULARY = 2000
PEER, DENSE, SPARSE = "onnxruntime", "oarlock", "oarlock 2:4"


@dataclass(frozen=True)
class Model:
    """An embedding, the recurrent layers, and a Linear on every position or on the last states."""

    kind: str
    features: int
    hidden: int
    layers: int
    is_bidirectional: bool
    classes: int
    shapes: tuple[tuple[int, int], ...]  # batch and length
    classifies: bool = False
    is_packed: bool = False
    dynamo: bool = False


MODELS = {
    "bilstm-64-tagger": Model("LSTM", 50, 64, 1, True, 17, ((1, 23), (16, 40), (64, 31))),
    "gru-100-classifier": Model(
        "GRU", 100, 100, 1, False, 2, ((1, 200), (48, 77)), classifies=True, dynamo=True
    ),
    "rnn-128-tagger": Model("RNN", 64, 128, 2, False, 12, ((1, 50), (32, 50))),
    "bilstm-200x2-packed": Model(
        "LSTM", 100, 200, 2, True, 5, ((3, 60), (32, 45)), classifies=True, is_packed=True
    ),
    "bigru-256x2-tagger": Model("GRU", 128, 256, 2, True, 9, ((1, 35), (8, 64), (64, 20))),
    "bilstm-384-tagger": Model("LSTM", 300, 384, 1, True, 45, ((1, 12), (20, 50)), dynamo=True),
    "lstm-650x2-language": Model("LSTM", 650, 650, 2, False, VOCABULARY, ((1, 1), (1, 35), (20, 35))),
    "gru-1024-language": Model("GRU", 256, 1024, 1, False, VOCABULARY, ((1, 40), (5, 30), (64, 16))),
}


def export(model: Model, path: Path) -> None:
    import torch

    class Network(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embedding = torch.nn.Embedding(VOCABULARY, model.features)
            self.rnn = getattr(torch.nn, model.kind)(
                model.features,
                model.hidden,
                model.layers,
                batch_first=True,
                bidirectional=model.is_bidirectional,
            )
            self.head = torch.nn.Linear(model.hidden * (1 + model.is_bidirectional), model.classes)

        def forward(self, ids, lengths=None):
            x = self.embedding(ids)
            if model.is_packed:
                x = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
            outputs, states = self.rnn(x)
            h = states[0] if model.kind == "LSTM" else states
            last = torch.cat([h[-2], h[-1]], 1) if model.is_bidirectional else h[-1]
            return self.head(last if model.classifies else outputs)

    torch.manual_seed(0)
    feed, axes = feed_for(model, 3, 7), {"ids": {0: "batch", 1: "length"}, "lengths": {0: "batch"}}
    free = {name: axes[name] for name in feed}
    options = {"dynamic_shapes": free, "external_data": False} if model.dynamo else {"dynamic_axes": free}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        inputs = tuple(map(torch.from_numpy, feed.values()))
        torch.onnx.export(
            Network().eval(),
            inputs,
            path,
            input_names=list(feed),
            dynamo=model.dynamo,
            verbose=False,
            **options,
        )


def feed_for(model: Model, batch: int, length: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng([batch, length])
    feed = {"ids": random.integers(VOCABULARY, size=(batch, length))}
    if model.is_packed:
        feed["lengths"] = np.array([length, *random.integers(length // 3, length, batch - 1)])
    return feed


def write_pruned(source: Path, target: Path) -> None:
    """The recurrent layers at 2:4, and the rest as it is."""
    import oarlock

    model = oarlock.onnx.load(source)
    head = [one.name for one in model.parameters() if one.ndim == 2 and "rnn" not in one.name]
    oarlock.incubate.asp.set_excluded_layers(head)
    oarlock.incubate.asp.prune_model(model)
    oarlock.incubate.asp.reset_excluded_layers()
    oarlock.onnx.export(model, target)


def in_onnxruntime(folder: Path, suffix: str, name: str, batch: int, length: int) -> Work:
    import onnxruntime

    # Or it warns on every call: dynamo declares the example's length as that of the output.
    onnxruntime.set_default_logger_severity(3)
    session, feed = models.session(folder / f"{name}{suffix}.onnx"), feed_for(MODELS[name], batch, length)
    return lambda: session.run(None, feed)[0]


def in_oarlock(folder: Path, suffix: str, name: str, batch: int, length: int) -> Work:
    import oarlock

    return partial(
        oarlock.onnx.load(folder / f"{name}{suffix}.onnx"), **feed_for(MODELS[name], batch, length)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="where to keep the exported files between runs")
    options = parser.parse_args()
    if unknown := set(options.models) - MODELS.keys():
        parser.error(f"there is no model {unknown.pop()}; choose from {', '.join(MODELS)}")
    if not (available("torch", "Every model") and available("onnxruntime", "Every model")):
        return
    print(f"{describe_machine()}\n\nA speed is onnxruntime's time on the dense file, over ours.\n")
    print(f"{'Model':22}{'Batch×length':>13}{PEER:>14}{DENSE:>12}{'Speed':>8}{SPARSE:>14}{'Speed':>8}")
    speeds = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        entrants = {
            PEER: Entrant(partial(in_onnxruntime, folder, ""), needs="onnxruntime"),
            DENSE: Entrant(partial(in_oarlock, folder, "")),
            "zeros": Entrant(partial(in_onnxruntime, folder, "-2-4"), group="pruned", timed=False),
            SPARSE: Entrant(partial(in_oarlock, folder, "-2-4"), group="pruned"),
        }
        with Contest(entrants) as contest:
            for name in options.models or MODELS:
                if not (pruned := folder / f"{name}-2-4.onnx").exists():
                    export(MODELS[name], folder / f"{name}.onnx")
                    write_pruned(folder / f"{name}.onnx", pruned)
                for batch, length in MODELS[name].shapes:
                    seconds = contest.measure(name, batch, length, rounds=options.rounds)
                    peer, dense, sparse = (1e3 * seconds[one] for one in (PEER, DENSE, SPARSE))
                    speeds.append(peer / dense)
                    print(
                        f"{name:22}{f'{batch}×{length}':>13}{peer:11.3f} ms{dense:9.3f} ms"
                        f"{peer / dense:7.2f}×{sparse:11.3f} ms{peer / sparse:7.2f}×",
                        flush=True,
                    )
    print(f"\nDense: at least {min(speeds):.2f}×, and {statistics.geometric_mean(speeds):.2f}× on average")


if __name__ == "__main__":
    main()
