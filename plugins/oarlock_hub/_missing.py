"""Saying which extra brings a package that is missing."""

from __future__ import annotations

import importlib.util

FOR_LOADING = ("huggingface_hub", "onnx", "onnxruntime", "tokenizers", "torch", "transformers")


def missing(extra: str, *packages: str) -> str | None:
    if absent := [name for name in packages if importlib.util.find_spec(name) is None]:
        remedy = f"install oarlock's `{extra}` extra: pip install 'oarlock[{extra}]'"
        return f"this needs {', '.join(absent)}; {remedy}"
    return None


def require(extra: str, *packages: str) -> None:
    if reason := missing(extra, *packages):
        raise ImportError(reason)
