"""`run`, which says what to install if the `runner` extra is missing. Strategies work without it."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import os
    from collections.abc import Iterable, Mapping


def missing_packages() -> str | None:
    missing = [name for name in ("yaml", "xxhash") if importlib.util.find_spec(name) is None]
    remedy = "install oarlock's `runner` extra: pip install 'oarlock[runner]'"
    return f"{' and '.join(missing)} cannot be imported; {remedy}" if missing else None


def run(
    config: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Iterable[str] = (),
    *,
    log_json: str | os.PathLike[str] | None = None,
) -> list[dict[str, Any]]:
    """Check a config, and run it, as `oarlock run` does.

    Args:
        config: A YAML file, or the same as plain values.
        overrides: Such as "runner.train.epochs=3".
        log_json: A file to add each record to, as a line, as soon as it is known.

    Returns:
        A record for each phase of each epoch trained and each checkpoint evaluated.
    """
    if reason := missing_packages():
        raise ImportError(reason)
    from oarlock_runner._config.schema import read_config
    from oarlock_runner._running import run_config

    return run_config(read_config(config, [overrides] if isinstance(overrides, str) else overrides), log_json)
