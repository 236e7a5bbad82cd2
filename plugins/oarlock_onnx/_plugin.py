"""The hooks through which ONNX joins oarlock."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock import hookimpl
from oarlock_onnx._api import export, load, missing_package

if TYPE_CHECKING:
    from pathlib import Path

    from oarlock.jit import TranslatedLayer


class _OnnxFormat:
    def load(self, path: Path) -> TranslatedLayer:
        return load(path)

    def save(self, layer: TranslatedLayer, path: Path) -> None:
        export(layer, path)

    def stored_bytes(self, path: Path) -> int:
        from oarlock_onnx._files import stored_bytes

        return stored_bytes(path)


@hookimpl
def oarlock_unavailable() -> str | None:
    return missing_package()


@hookimpl
def oarlock_namespaces() -> dict[str, str]:
    return {"oarlock.onnx": "oarlock_onnx"}


@hookimpl
def oarlock_model_formats() -> dict[str, _OnnxFormat]:
    return {".onnx": _OnnxFormat()}
