"""The peers of `pipelines.py`, which runs this in their own environment. It takes and gives JSON files."""

import json
import sys
import time
from pathlib import Path

import numpy as np

BACKENDS = ("torch", "onnx", "onnx O3", "onnx int8", "openvino", "openvino int8")
BATCH_SIZES = (8, 32, 128)


def answers(task, name, inputs, options):
    import sentence_transformers
    import transformers

    if task == "embeddings":
        return sentence_transformers.SentenceTransformer(name).encode(inputs)
    if task == "reranking":
        return [{"score": one} for one in sentence_transformers.CrossEncoder(name).predict(inputs)]
    return transformers.pipeline(task, name)(inputs, **options)


def encoder(backend, name, folder, calibration):
    """As sentence-transformers' manual makes each. The model is kept in `folder`."""
    import sentence_transformers as library

    kind, _, form = backend.partition(" ")
    folder = Path(folder, backend.replace(" ", "-"))
    if not folder.exists():
        model = library.SentenceTransformer(name, backend=kind)
        model.save_pretrained(str(folder))
        if form == "O3":
            library.export_optimized_onnx_model(model, form, str(folder))
        elif backend == "onnx int8":
            library.export_dynamic_quantized_onnx_model(model, "avx512_vnni", str(folder))
        elif form:
            (samples := folder / "samples").mkdir()
            (samples / "train.jsonl").write_text("\n".join(json.dumps({"text": one}) for one in calibration))
            library.export_static_quantized_openvino_model(
                model, None, str(folder), str(samples), "default", "train", "text"
            )
    files = [one for one in sorted(folder.glob(f"{kind}/*_[Oq]*")) if one.suffix in (".onnx", ".xml")]
    options = {"file_name": files[0].relative_to(folder).as_posix()} if files else {}
    return library.SentenceTransformer(str(folder), backend=kind, model_kwargs=options).encode


def timed(backend, name, folder, calibration, texts, rounds):
    """The best time at each batch size, and the embeddings."""
    if backend in BACKENDS:
        encode, sizes = encoder(backend, name, folder, calibration), BATCH_SIZES
    else:
        import oarlock

        encode, sizes = oarlock.pipeline(name), [None]
    seconds = {}
    for size in sizes:
        encode(texts[::8], batch_size=size)
        for _ in range(rounds):
            start = time.perf_counter()
            vectors = encode(texts, batch_size=size)
            seconds[size or 0] = min(seconds.get(size or 0, np.inf), time.perf_counter() - start)
    return seconds, vectors


if __name__ == "__main__":
    function, arguments = json.loads(Path(sys.argv[1]).read_text())
    result = {"answers": answers, "timed": timed}[function](*arguments)
    Path(sys.argv[1]).write_text(json.dumps(result, default=lambda one: one.tolist()))
