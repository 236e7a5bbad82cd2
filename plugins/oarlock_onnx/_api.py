"""The public functions, which say what to install if `onnx` is missing."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Any

from oarlock.extension.files import file_path, saving, translate
from oarlock.extension.plugins import notify

if TYPE_CHECKING:
    import os
    from collections.abc import Sequence

    from oarlock import Tensor
    from oarlock.jit import StaticFunction, TranslatedLayer
    from oarlock.nn import Layer
    from oarlock.static import InputSpec


def missing_package() -> str | None:
    if importlib.util.find_spec("onnx") is None:
        return "the onnx package is missing; install oarlock's `onnx` extra: pip install 'oarlock[onnx]'"
    return None


def _require_package() -> None:
    if reason := missing_package():
        raise ImportError(reason)


def load(path: str | os.PathLike[str]) -> TranslatedLayer:
    """The ONNX model in `path`, as a trainable Layer in eval mode. The extension may be left out.

    It takes the graph's inputs in order or by name, and gives a Tensor, or a tuple for several outputs.
    An input that is also an initializer may be left out.
    """
    _require_package()
    from oarlock_onnx._imported import ImportedLayer

    layer = ImportedLayer(Path(path) if Path(path).is_file() else file_path(path, ".onnx"))
    notify("oarlock_load_post", layer=layer)
    return layer


def export(
    layer: Layer | StaticFunction,
    path: str | os.PathLike[str],
    input_spec: Sequence[InputSpec | Tensor] | None = None,
    opset_version: int = 18,
    **configs: Any,
) -> None:
    """Run the save-pre hooks, trace `layer` in eval mode as `jit.save` does, and write `path.onnx`.

    Args:
        layer: A Layer, or a `to_static` function.
        path: The file, with or without its extension.
        input_spec: One for each argument of `forward`. A loaded model needs none.
        opset_version: 18 or later.
        configs: For the save-pre hooks, which must take out their own.
    """
    _require_package()
    from oarlock_onnx._exporting import export_model

    target = file_path(path, ".onnx")
    with saving(layer, input_spec, configs):
        if configs:
            raise ValueError(f"onnx.export has no config {next(iter(configs))!r}; leave it out")
        export_model(translate(layer, input_spec), target, opset_version)


def supported_ops() -> list[str]:
    """The ONNX ops that `load` translates. Those of another domain come last, as `com.microsoft.Gelu`."""
    _require_package()
    from oarlock_onnx._converters import CONVERTERS
    from oarlock_onnx._expanding import OWN, RULES
    from oarlock_onnx._support import STRUCTURAL_OPS

    names = {name for name in (*CONVERTERS, *RULES, *STRUCTURAL_OPS) if not name.startswith(f"{OWN}.")}
    return sorted(names)
