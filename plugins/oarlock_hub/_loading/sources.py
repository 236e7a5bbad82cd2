"""Telling which models are this plugin's to open. torch is imported only once one is."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from oarlock_hub._loading.repository import NAME
from oarlock_hub._missing import FOR_LOADING, require

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock_hookspecs import ModelSource


def source_of(
    model: Any, input_spec: Sequence[Any] | None, revision: str | None = None
) -> ModelSource | None:
    is_module = "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)
    is_folder = isinstance(model, str | os.PathLike) and Path(model).is_dir()
    named = NAME.fullmatch(model) if isinstance(model, str) and not Path(model).exists() else None
    if not (is_module or is_folder or named):
        return None
    if revision is not None and (named is None or named[2]):
        raise ValueError("a revision goes with a name on the Hub, and only once; leave it out")
    if input_spec is not None and not is_module:
        raise ValueError(f"the inputs of {model} follow from its files; leave out input_spec")
    try:
        require("hub", *FOR_LOADING)
    except ImportError as error:
        if named:
            error.add_note(f"{model} is not a file or folder here, so it was taken as a name on the Hub")
        raise
    from oarlock_hub._loading.repository import Repository

    if is_module:
        from oarlock_hub._loading.modules import module_source

        return module_source(model, input_spec)
    repository = (
        Repository.on_hub(named[1], named[2] or revision) if named else Repository.in_folder(Path(model))
    )
    from oarlock_hub._loading.pretrained import PretrainedSource

    return PretrainedSource(repository)
