"""Models that resize or upsample, beside onnxruntime on the same files: DINOv2, U-Nets and piper's voices.

python benchmarks/onnx_resampling.py [dinov2] [unet] [piper] [--work build/bench] [--rounds 3]
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import models
from harness import Contest, Entrant, SelfTimed, Work
from machine import describe_machine

PEER = "onnxruntime"
IMAGE_MODELS = {
    "dinov2-script": [(1, 3, 224, 224), (2, 3, 168, 308)],
    "dinov2-dynamo": [(1, 3, 224, 224), (1, 3, 392, 280)],
    "unet-transposed-script": [(1, 3, 256, 256), (3, 3, 75, 101)],
    "unet-transposed-dynamo": [(1, 3, 180, 241)],
    "unet-bilinear-script": [(1, 3, 256, 256), (3, 3, 75, 101)],
    "unet-bilinear-dynamo": [(1, 3, 180, 241)],
    "unet-nearest-script": [(1, 3, 256, 256), (3, 3, 75, 101)],
    "unet-nearest-dynamo": [(1, 3, 180, 241)],
}
VOICES = {
    "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx": (15, 60, 200),
    "en/en_GB/cori/high/en_GB-cori-high.onnx": (30,),
}
_WARM_UPS, _UTTERANCES_IN_A_TURN = 8, 3


def _runner(path: Path, in_peer: bool) -> Callable[[dict[str, np.ndarray]], Any]:
    if in_peer:
        session = models.session(path)
        return lambda feed: session.run(None, feed)[0]
    model = models.loaded(path)
    return lambda feed: model(**feed)


def _images(path: Path, in_peer: bool, *shape: int) -> Work:
    return partial(_runner(path, in_peer), models.made_up(shape))


class _Speech(SelfTimed):
    """Utterances of `phonemes` and more, each of a length that is new to the model, and without noise."""

    def __init__(self, path: Path, in_peer: bool, phonemes: int) -> None:
        self._run, self._lengths = _runner(path, in_peer), itertools.count(phonemes - _WARM_UPS)
        for _ in range(_WARM_UPS):  # a machine compiles each size of tile once, and keeps it on disk
            self()

    def __call__(self) -> Any:
        length = next(self._lengths)
        ids = np.zeros((1, length), "int64")  # piper puts a blank between phonemes
        ids[0, ::2] = np.random.default_rng(length).integers(14, 70, (length + 1) // 2)
        return self._run({"input": ids, "input_lengths": np.array([length]), "scales": np.float32([0, 1, 0])})

    def seconds(self) -> float:
        start = time.perf_counter()
        for _ in range(_UTTERANCES_IN_A_TURN):
            self()
        return (time.perf_counter() - start) / _UTTERANCES_IN_A_TURN


def _race(
    setup: Callable[..., Work], path: Path, cases: Any, rounds: int, tolerance: float
) -> Iterator[float]:
    entrants = {
        PEER: Entrant(partial(setup, path, True), needs="onnxruntime"),
        "oarlock": Entrant(partial(setup, path, False), tolerance=tolerance),
    }
    with Contest(entrants) as contest:
        for case in cases:
            seconds = contest.measure(*case, rounds=rounds)
            own, theirs, size = seconds["oarlock"], seconds[PEER], "×".join(map(str, case))
            print(
                f"{path.stem:24} {size:14} {own * 1e3:10.1f} {theirs * 1e3:14.1f} {theirs / own:6.2f}×",
                flush=True,
            )
            yield theirs / own


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=["dinov2", "unet", "piper"])
    parser.add_argument("--work", type=Path, default=Path("build/bench"), help="keeps the exported models")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    paths = {
        name: options.work / f"{name}.onnx" for name in IMAGE_MODELS if name.startswith(tuple(options.kinds))
    }
    if missing := [name for name, path in paths.items() if not path.exists()]:
        script = Path(__file__).with_name("resampling_exports.py")
        subprocess.run([sys.executable, script, options.work, *missing], check=True)
    print(f"{describe_machine()}\n\n{'Model':24} {'Input':14} oarlock ms onnxruntime ms   Speed")
    ratios: list[float] = []
    for name, path in paths.items():
        ratios += _race(_images, path, IMAGE_MODELS[name], options.rounds, 1e-4)
    for file, lengths in VOICES.items() if "piper" in options.kinds else ():
        from huggingface_hub import hf_hub_download

        path = Path(hf_hub_download("rhasspy/piper-voices", file))
        ratios += _race(_Speech, path, [(length,) for length in lengths], options.rounds, 2e-3)
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}×, lowest {min(ratios):.2f}×")


if __name__ == "__main__":
    main()
