"""Pretrained models: making their files, and calling them in oarlock and in onnxruntime."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from harness import BenchmarkError, Work, available
from machine import cores, peak_bytes

HUB_NAMES = {
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "distilgpt2": "distilbert/distilgpt2",
    "squad": "distilbert/distilbert-base-cased-distilled-squad",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "minilm_float16": "sentence-transformers/all-MiniLM-L6-v2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "microsoft/resnet-50",
    "vit": "google/vit-base-patch16-224",
}
UNTRAINED = ("mobilenetv2", "efficientnet_b0")
"""These are only timed, so they have seeded random weights and need no download."""


def _made(target: Path, write: Callable[[Path], object], source: Path | None = None) -> Path:
    """`target`, written if it is absent or older than `source`. An interrupted write leaves no target."""
    if not target.exists() or (source and source.stat().st_mtime > target.stat().st_mtime):
        write(unfinished := target.with_stem(f"{target.stem}-unfinished"))
        unfinished.replace(target)
    return target


def _python(*arguments: str | Path, log: Path) -> tuple[float, float]:
    """The whole command's seconds, and its peak memory in GB."""
    start = time.perf_counter()
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("w") as file:
        process = subprocess.Popen([sys.executable, *arguments], stdout=file, stderr=subprocess.STDOUT)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise BenchmarkError(f"{' '.join(map(str, arguments))} failed:\n{log.read_text()}")
    return time.perf_counter() - start, peak_bytes(usage) / 1e9


def prune(source: Path, target: Path, *options: str | Path) -> tuple[float, float]:
    """Run `oarlock prune`, and return its seconds and its peak memory in GB."""
    return _python("-m", "oarlock", "prune", source, "-o", target, *options, log=target.with_suffix(".log"))


def can_export(name: str, work: Path) -> bool:
    needs = ["onnx"] if (work / f"{name}.onnx").exists() else ["onnx", "torch", "transformers"]
    return all(available(module, name) for module in needs)


def exported(name: str, work: Path) -> Path:
    exporter, target = Path(__file__).with_name("torch_exports.py"), work / f"{name}.onnx"
    return _made(target, lambda path: _python(exporter, name, path, log=target.with_suffix(".log")))


def pruned_by_magnitude(source: Path) -> Path:
    """Enough for timing, which does not depend on which weights are kept."""
    target = source.with_name(f"{source.stem}-mask_1d.oarlock")
    return _made(target, lambda path: prune(source, path, "--mask-algo", "mask_1d", "--no-peers"), source)


def with_zeros(sparse: Path) -> Path:
    """A pruned model as ONNX, so that onnxruntime can say what its outputs should be."""
    import oarlock

    return _made(sparse.with_suffix(".onnx"), lambda path: oarlock.onnx.export(load(sparse), path), sparse)


def compress(source: Path, target: Path, *options: str | Path) -> tuple[float, float]:
    """Run `oarlock compress`, and return its seconds and its peak memory in GB."""
    arguments = ["compress", source, "-o", target, *options]
    return _python("-m", "oarlock", *arguments, log=target.with_suffix(".log"))


def compressed(source: Path, recipe: str, *options: str | Path) -> Path:
    """By default without calibration, which changes no time."""
    target = source.with_name(f"{source.stem}-{recipe.replace(':', 'of')}.oarlock")
    return _made(
        target, lambda path: compress(source, path, "--recipe", recipe, "--no-peers", *options), source
    )


def peer_file(source: Path, kind: str) -> Path:
    """`source` as one of the kinds in peer_files.py."""
    target = source.with_name(f"{source.stem}-{kind}{'.xml' if kind.startswith('openvino') else '.onnx'}")

    def write(path: Path) -> None:
        _python(Path(__file__).with_name("peer_files.py"), kind, source, path, log=target.with_suffix(".log"))
        if target.suffix == ".xml":
            path.with_suffix(".bin").replace(target.with_suffix(".bin"))

    return _made(target, write, source)


def size_of(path: Path) -> int:
    """In bytes. OpenVINO keeps the weights in a second file."""
    return path.stat().st_size + (path.with_suffix(".bin").stat().st_size if path.suffix == ".xml" else 0)


def inputs_of(ids: Any, mask: Any) -> dict[str, np.ndarray]:
    return {"input_ids": np.asarray(ids, "int64"), "attention_mask": np.asarray(mask, "int64")}


def made_up(shape: tuple[int, ...], seed: int = 0) -> dict[str, np.ndarray]:
    random = np.random.default_rng(seed)
    if len(shape) == 4:
        return {"pixel_values": random.standard_normal(shape, "float32")}
    return inputs_of(random.integers(1000, 20000, shape), np.ones(shape))


def load(path: Path) -> Any:
    import oarlock

    return (oarlock.onnx.load if path.suffix == ".onnx" else oarlock.jit.load)(path)


loaded = functools.cache(load)


@functools.cache
def session(model: Path | bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    return onnxruntime.InferenceSession(model, options)


def in_oarlock(path: Path, *shape: int) -> Work:
    return functools.partial(loaded(path), **made_up(shape))


def in_onnxruntime(path: Path, *shape: int) -> Work:
    feed, model = made_up(shape), session(path)
    return lambda: model.run(None, feed)[0]
