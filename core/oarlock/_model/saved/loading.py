"""jit.load: from a model file to a Layer."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oarlock._kernel.plugins.manager import notify
from oarlock._model.container import read_file
from oarlock._model.saved import model_format
from oarlock._model.saved.translated import TranslatedLayer
from oarlock._model.saved.weights import decode_weight

if TYPE_CHECKING:
    import os


def load(path: str | os.PathLike[str]) -> TranslatedLayer:
    """The model that `jit.save` wrote to `path`, in eval mode. The extension may be left out."""
    source = model_format.model_path(path)
    if not source.is_file():
        raise FileNotFoundError(f"there is no model file {source}; give the path that jit.save was given")
    with source.open("rb") as file:
        document, arrays = read_file(file, source, model_format.KIND, model_format.VERSION)
    try:
        variables = [decode_weight(one, arrays) for one in document["variables"]]
        graph = model_format.decode_graph(document, variables, source.name)
        layer = TranslatedLayer(graph, source.name, document.get("output_names"), document.get("metadata"))
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{source} cannot be loaded: {type(error).__name__}: {error}") from error
    notify("oarlock_load_post", layer=layer)
    return layer
