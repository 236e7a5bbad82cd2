"""The hooks through which Hub models, `oarlock.pipeline` and `oarlock predict` join oarlock."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from oarlock import hookimpl
from oarlock_hub._missing import missing

if TYPE_CHECKING:
    from collections.abc import Sequence

    import click

    from oarlock_hookspecs import ModelSource


@hookimpl
def oarlock_unavailable() -> str | None:
    """Serving needs one of these two. What else is missing is named when it is needed."""
    return missing("serve", "PIL") and missing("hub", "tokenizers")


@hookimpl
def oarlock_namespaces() -> dict[str, str]:
    return {"oarlock.hub": "oarlock_hub", "oarlock.pipeline": "oarlock_hub:pipeline"}


@hookimpl
def oarlock_commands() -> list[click.Command]:
    from oarlock_hub._predict import predict

    return [predict]


@hookimpl(trylast=True)  # nearly any text could be a name on the Hub
def oarlock_model_source(model: object, input_spec: Sequence[Any] | None) -> ModelSource | None:
    from oarlock_hub._loading.sources import source_of

    return source_of(model, input_spec)
