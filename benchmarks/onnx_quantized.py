"""Quantized and fused ONNX files as other tools write them, in oarlock and in onnxruntime.

    python benchmarks/onnx_quantized.py [NAME ...]

It needs the `pretrained` extra, and downloads the models. Everything that it makes stays in `--work`.

In a quantized model, a float that differs in its last bit can move a level, and later layers spread that. So
the outputs may be as far "apart" as either is from the float model's, which is the file's "rounding". The
strict check gives each layer onnxruntime's levels to read: few of those that it writes may have "moved", and
none by more than one.
"""

from __future__ import annotations

import argparse
import functools
import logging
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import models
from harness import BenchmarkError, Contest, Entrant, Work
from machine import describe_machine

MINILM = "Xenova/all-MiniLM-L6-v2"
TEXT_SHAPES, IMAGE_SHAPES = ((1, 14), (5, 43), (2, 250)), ((1, 3, 224, 224), (5, 3, 224, 224))
_FLOAT_TOLERANCE, _MOST_MOVED = 1e-4, 1e-3
_QUANTIZING = re.compile("(Dynamic)?QuantizeLinear|QLinear|QGemm")


def feed_for(shape: tuple[int, ...], seed: int = 0) -> dict[str, np.ndarray]:
    feed = models.made_up(shape, seed)
    return feed if len(shape) == 4 else feed | {"token_type_ids": np.zeros(shape, "int64")}


def _from_hub(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(MINILM, f"onnx/{name}.onnx"))


def _dynamic(source: Path, target: Path, weights: str = "QInt8") -> None:
    from onnxruntime.quantization import QuantType, quantize_dynamic

    options = {"DefaultTensorType": 1}  # types are not inferred through fused nodes
    quantize_dynamic(source, target, weight_type=QuantType[weights], extra_options=options)


def _static(source: Path, target: Path, form: str) -> None:
    from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

    shape = IMAGE_SHAPES[0] if source.stem.startswith("resnet") else (2, 48)
    samples = (feed_for(shape, seed) for seed in range(1, 4))
    reader = SimpleNamespace(get_next=lambda: next(samples, None))
    # Unsigned activations and signed weights are what its x86 kernels take. Opset 11 has one scale.
    options = {"activation_type": QuantType.QUInt8, "per_channel": len(shape) == 4}
    quantize_static(source, target, reader, QuantFormat[form], **options)


def _fused(source: Path, target: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(source), "bert", 12, 384).save_model_to_file(str(target))


_QDQ, _QOPERATOR = (functools.partial(_static, form=form) for form in ("QDQ", "QOperator"))
FILES = {
    "minilm-published": None,
    "minilm-dynamic-uint8": ("minilm", functools.partial(_dynamic, weights="QUInt8")),
    "minilm-qdq": ("minilm", _QDQ),
    "minilm-qoperator": ("minilm", _QOPERATOR),
    "minilm-fused": ("minilm", _fused),
    "minilm-fused-dynamic": ("minilm-fused", _dynamic),
    "resnet18-qoperator": ("resnet18", _QOPERATOR),
    "resnet50-qdq": ("resnet50", _QDQ),
}
"""Each with what it is made from, and how."""


def file_of(name: str, work: Path) -> Path:
    if name in ("minilm", "minilm-published"):
        return _from_hub("model" if name == "minilm" else "model_quantized")
    if name not in FILES:
        return models.exported(name, work)
    source, make = FILES[name]
    return models._made(work / f"{name}.onnx", lambda target: make(file_of(source, work), target))


def in_oarlock(path: Path, *shape: int) -> Work:
    return functools.partial(models.loaded(path), **feed_for(shape))


def in_onnxruntime(path: Path, *shape: int) -> Work:
    feed, session = feed_for(shape), models.session(path)
    return lambda: session.run(None, feed)[0]


def distance(result: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(np.asarray(result) - expected) / np.linalg.norm(expected))


def moved_levels(path: Path, feed: dict[str, np.ndarray], work: Path) -> float:
    """Their share, with the graph cut wherever it quantizes."""
    import onnx
    import onnxruntime

    model = onnx.load(path)
    graph, options = model.graph, onnxruntime.SessionOptions()
    names = [node.output[0] for node in graph.node if _QUANTIZING.match(node.op_type)]
    if not names:
        return 0
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.x64quantprecision", "1")  # or it saturates without VNNI
    expected = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)
    given = feed | {f"{name}:given": levels for name, levels in zip(names, expected, strict=True)}
    del graph.input[:]
    for name, array in given.items():
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(name, kind, array.shape))
    for node in graph.node:
        node.input[:] = [f"{name}:given" if f"{name}:given" in given else name for name in node.input]
    onnx.save(model, cut := work / "cut.onnx")
    pairs = zip(models.load(cut)(**given), expected, strict=True)
    steps = np.concatenate([abs(own.numpy().astype("int16") - levels).ravel() for own, levels in pairs])
    if steps.max() > 1 or steps.mean() > _MOST_MOVED:
        raise BenchmarkError(
            f"{path.name}: {(steps > 0).mean():.1e} of the levels moved, by up to {steps.max()}"
        )
    return float(steps.mean())


def compare(name: str, work: Path, rounds: int) -> None:
    path, original = file_of(name, work), file_of(name.partition("-")[0], work)
    shapes = IMAGE_SHAPES if name.startswith("resnet") else TEXT_SHAPES
    peers, floats, own = (
        [runner(file, *shape)() for shape in shapes]
        for runner, file in ((in_onnxruntime, path), (in_onnxruntime, original), (in_oarlock, path))
    )
    models.loaded.cache_clear()
    models.session.cache_clear()
    rounding, moved = max(map(distance, peers, floats)), moved_levels(path, feed_for(shapes[0]), work)
    entrants = {
        "onnxruntime": Entrant(functools.partial(in_onnxruntime, path), needs="onnxruntime"),
        "oarlock": Entrant(
            functools.partial(in_oarlock, path), tolerance=max(2 * rounding, _FLOAT_TOLERANCE), norm=2
        ),
    }
    with Contest(entrants) as contest:
        for shape, result, expected in zip(shapes, own, peers, strict=True):
            seconds = contest.measure(*shape, rounds=rounds)
            peer, ours = seconds["onnxruntime"], seconds["oarlock"]
            cells = (
                name,
                "×".join(map(str, shape)),
                f"{peer * 1e3:.2f}",
                f"{ours * 1e3:.2f}",
                f"{peer / ours:.2f}×",
            )
            errors = (f"{one:.0e}" for one in (distance(result, expected), rounding, moved))
            print(f"| {' | '.join((*cells, *errors))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(FILES)}; by default all")
    parser.add_argument("--work", type=Path, default=Path("build/onnx-quantized"))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.names) - FILES.keys():
        parser.error(f"there is no file {unknown.pop()}")
    options.work.mkdir(parents=True, exist_ok=True)
    logging.disable(logging.WARNING)
    print(describe_machine())
    print("| File | Input | onnxruntime, ms | oarlock, ms | Speed | Apart | Rounding | Moved |")
    print("|---|---|" + "--:|" * 6)
    for name in options.names or FILES:
        compare(name, options.work, options.rounds)


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(str(error))
