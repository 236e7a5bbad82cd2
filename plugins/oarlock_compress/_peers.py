"""onnxruntime's latency on the same calls. It runs in a process of its own, as this module's `main`."""

from __future__ import annotations

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

import oarlock
from oarlock.extension.devices import thread_count
from oarlock_compress import _timing

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock.jit import TranslatedLayer
    from oarlock_compress._outcome import Timing
    from oarlock_compress._samples.batching import Arrays

RUNNERS = ("onnxruntime float32", "onnxruntime int8")


def is_installed() -> bool:
    return all(importlib.util.find_spec(name) for name in ("onnxruntime", "onnx"))


def peer_timings(
    source: Path | None, model: TranslatedLayer, groups: Sequence[Sequence[Arrays]], seconds: float | None
) -> tuple[list[list[Timing]], str | None]:
    """For each group of calls, the runners that were done within `seconds`; and why any were not."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            if source is None or source.suffix != ".onnx":
                oarlock.onnx.export(model, source := folder / "model.onnx")
        except (AttributeError, ValueError) as error:
            return [[] for _ in groups], f"The model has no ONNX form to time in onnxruntime ({error})."
        for group, calls in enumerate(groups):
            for number, call in enumerate(calls):
                np.savez(folder / f"{group}-{number:04}.npz", *call.values())
        request = {
            "source": str(source.resolve()),
            "folder": name,
            "names": list(groups[0][0]),
            "groups": len(groups),
        }
        command = [sys.executable, "-m", __name__, json.dumps(request | {"seconds": _timing.SECONDS})]
        try:
            ended = subprocess.run(
                command,
                capture_output=True,
                text=True,
                timeout=seconds,
                check=False,
                cwd=name,
                env=os.environ | {"TMPDIR": name},
            )
            failure = ended.returncode and ended.stderr.strip().rpartition("\n")[2][:200]
        except subprocess.TimeoutExpired:
            failure = "there was no time left"
        files = {runner: folder / f"{runner}.json" for runner in RUNNERS}
        times = {runner: json.loads(file.read_text()) for runner, file in files.items() if file.exists()}
    found = [
        [_timing.timing(runner, own[group]) for runner, own in times.items()] for group in range(len(groups))
    ]
    missing = " and ".join(runner for runner in RUNNERS if runner not in times)
    return found, f"Not timed: {missing} ({failure})." if missing else None


def _quantized(source: str, folder: Path, calls: list[Arrays]) -> str:
    """As its manual advises: with fixed scales for a CNN, and else with dynamic ones."""
    import onnx
    from onnxruntime import quantization

    model, target = onnx.load(source), folder / "int8.onnx"
    kinds = [node.op_type for node in model.graph.node]
    # It writes and deletes files beside its input, so it must not be given the user's own.
    onnx.save(model, source := str(folder / "copy.onnx"))
    del model
    if kinds.count("Conv") > kinds.count("MatMul") + kinds.count("Gemm"):
        quantization.quant_pre_process(source, prepared := folder / "prepared.onnx", skip_symbolic_shape=True)
        feeds = iter(calls[:8])
        reader = SimpleNamespace(get_next=lambda: next(feeds, None))
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(prepared, target, reader, per_channel=True, activation_type=unsigned)
    else:
        options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantization.quantize_dynamic(source, target, ["MatMul"], per_channel=True, extra_options=options)
    return str(target)


def _time(path: str, groups: list[list[Arrays]], seconds: float) -> list[list[float]]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return [_timing.call_times([lambda feed: session.run(None, feed)], calls, seconds)[0] for calls in groups]


def main(request: dict[str, Any]) -> None:
    folder, source = Path(request["folder"]), request["source"]
    groups = [
        [
            dict(zip(request["names"], np.load(file).values(), strict=True))
            for file in sorted(folder.glob(f"{group}-*.npz"))
        ]
        for group in range(request["groups"])
    ]
    for runner in RUNNERS:
        path = source if runner == RUNNERS[0] else _quantized(source, folder, groups[0])
        (part := folder / "part").write_text(json.dumps(_time(path, groups, request["seconds"])))
        part.replace(folder / f"{runner}.json")


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
