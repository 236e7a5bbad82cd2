"""Opening whatever a command is given as a model: a file of any format, a Layer, or what a plugin knows."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from oarlock._kernel.plugins.manager import get_plugin_manager
from oarlock._kernel.plugins.offers import absent_plugins_hint, offers
from oarlock._model.layer import Layer
from oarlock._model.saved.loading import load
from oarlock._model.saved.saving import save, translate
from oarlock._model.saved.translated import TranslatedLayer

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock._kernel.ir.tensor import Tensor
    from oarlock._model.input_spec import InputSpec
    from oarlock_hookspecs import ModelFormat, ModelSource

    Specs = Sequence[InputSpec | Tensor] | None


class _OwnFormat:
    def load(self, path: Path) -> TranslatedLayer:
        return load(path)

    def save(self, layer: TranslatedLayer, path: Path) -> None:
        save(layer, path)

    def stored_bytes(self, path: Path) -> int:
        return path.stat().st_size


def _formats() -> dict[str, ModelFormat]:
    return {**offers("oarlock_model_formats"), ".oarlock": _OwnFormat()}


def format_of(path: Path) -> ModelFormat:
    """What loads and saves such a file, by its extension."""
    if path.suffix not in (formats := _formats()):
        raise ValueError(
            f"a model file's name must end in {' or '.join(sorted(formats))}, not {path.suffix!r}."
            f"{absent_plugins_hint('oarlock_model_formats')}"
        )
    return formats[path.suffix]


class _Source:
    def __init__(self, model: Path | Layer, input_spec: Specs) -> None:
        self._model, self._input_spec = model, input_spec
        self.name = str(model) if isinstance(model, Path) else "the model"
        self.file = model if isinstance(model, Path) and not input_spec else None

    def load(self) -> TranslatedLayer:
        layer = format_of(self._model).load(self._model) if isinstance(self._model, Path) else self._model
        if isinstance(layer, TranslatedLayer) and self._input_spec is None:
            return layer
        return translate(layer, self._input_spec)


def open_model(model: object, input_spec: Specs = None) -> ModelSource:
    """The source of a model file, of a Layer, or of what `oarlock_model_source` opens, not yet loaded."""
    if isinstance(model, Layer):
        return _Source(model, input_spec)
    path = Path(model) if isinstance(model, str | os.PathLike) else None
    if path is not None and not path.is_dir():
        for file in (path, Path(f"{path}.oarlock")):
            if file.is_file():
                format_of(file)
                return _Source(file, input_spec)
    if path is None or path.is_dir() or path.suffix not in _formats():
        source: ModelSource | None = get_plugin_manager().hook.oarlock_model_source(
            model=model, input_spec=input_spec
        )
        if source is not None:
            return source
    hint = absent_plugins_hint("oarlock_model_source")
    if path is None:
        raise TypeError(
            f"a model is a file's path, a name, a Layer or a torch module, not {type(model).__name__}.{hint}"
        )
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder, and no plugin opens it; give a model file.{hint}")
    raise FileNotFoundError(f"the model {path} does not exist; check its path.{hint * (not path.suffix)}")
