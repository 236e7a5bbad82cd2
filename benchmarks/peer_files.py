"""The peers' int8 files, each made as its manual advises.

python benchmarks/peer_files.py onnxruntime-dynamic vit.onnx vit-dynamic.onnx
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from models import made_up, peer_file
from openvino_decoder import stateful
from openvino_runners import import_openvino

_SAMPLES = 8
# For onnxruntime's fusions: the family, the heads and the width.
_ARCHITECTURES = {
    "distilbert": ("bert", 12, 768),
    "squad": ("bert", 12, 768),
    "minilm": ("bert", 12, 384),
    "vit": ("vit", 12, 768),
    "smollm2": ("gpt2", 9, 576),
}


def _samples(source: Path) -> list[dict[str, np.ndarray]]:
    """Made-up samples are enough for timing, which does not depend on the scales."""
    if source.stem in ("resnet50", "vit"):
        return [made_up((1, 3, 224, 224), seed) for seed in range(1, 1 + _SAMPLES)]
    return [made_up((1, length), seed) for seed in range(1, 1 + _SAMPLES) for length in (16, 32, 128)]


def _quantize_dynamic(source: Path, target: Path) -> None:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    # Not ViT's one convolution, since ConvInteger is slower than float32.
    kinds = ["MatMul", "Attention", "Gather", "EmbedLayerNormalization"]
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}  # types are not inferred through fused nodes
    quantize_dynamic(source, target, kinds, per_channel=True, extra_options=options)


def _preprocessed(source: Path, folder: str) -> Path:
    from onnxruntime.quantization import quant_pre_process

    # Symbolic inference stops at the masks in transformers' exports, and ONNX's own is enough.
    quant_pre_process(source, prepared := Path(folder, "prepared.onnx"), skip_symbolic_shape=True)
    return prepared


def _fused(source: Path, folder: str) -> Path:
    from onnxruntime.transformers.optimizer import optimize_model

    architecture = _ARCHITECTURES[source.stem]
    if source.stem != "smollm2":  # whose grouped heads no fusion matches
        # The attention fusion matches transformers' eager attention, and not the default's export.
        from torch_exports import export, from_hub

        model, inputs = from_hub(source.stem)
        getattr(model, "model", model).set_attn_implementation("eager")
        export(model, inputs, source := Path(folder, "eager.onnx"))
    model = optimize_model(str(source), *architecture)
    print(model.get_fused_operator_statistics())
    model.save_model_to_file(str(fused := Path(folder, "fused.onnx")))
    return fused


def onnxruntime_dynamic(source: Path, target: Path, folder: str) -> None:
    _quantize_dynamic(_preprocessed(source, folder), target)


def onnxruntime_fused(source: Path, target: Path, folder: str) -> None:
    _quantize_dynamic(_fused(source, folder), target)


def onnxruntime_static(source: Path, target: Path, folder: str) -> None:
    from onnxruntime.quantization import QuantType, quantize_static

    samples = iter(_samples(source))
    reader = SimpleNamespace(get_next=lambda: next(samples, None))
    # Unsigned activations and signed weights are what its x86 kernels take.
    prepared = _preprocessed(source, folder)
    quantize_static(prepared, target, reader, per_channel=True, activation_type=QuantType.QUInt8)


def onnxruntime_nbits(source: Path, target: Path, folder: str) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantConfig as Config
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    # Level 4 quantizes the activations too, and is the fastest.
    config = Config(block_size=128, is_symmetric=True, accuracy_level=4, bits=8)
    quantizer = MatMulNBitsQuantizer(str(_fused(source, folder)), bits=8, algo_config=config)
    quantizer.process()
    quantizer.model.save_model_to_file(str(target))


def openvino_static(source: Path, target: Path, folder: str) -> None:
    openvino = import_openvino()
    import nncf

    kind, samples = nncf.ModelType.TRANSFORMER if source.stem in _ARCHITECTURES else None, _samples(source)
    model = openvino.Core().read_model(source)
    model = nncf.quantize(model, nncf.Dataset(samples), model_type=kind, subset_size=len(samples))
    openvino.save_model(model, target)


def openvino_stateful(source: Path, target: Path, folder: str) -> None:
    import_openvino().save_model(stateful(source.stem), target)


def openvino_weights(source: Path, target: Path, folder: str) -> None:
    openvino = import_openvino()
    import nncf

    model = openvino.Core().read_model(peer_file(source, "openvino-stateful"))
    openvino.save_model(nncf.compress_weights(model), target)


MAKERS = {
    each.__name__.replace("_", "-"): each
    for each in (
        onnxruntime_dynamic,
        onnxruntime_fused,
        onnxruntime_static,
        onnxruntime_nbits,
        openvino_static,
        openvino_stateful,
        openvino_weights,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=MAKERS)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        MAKERS[options.kind](options.source, options.target, scratch)
