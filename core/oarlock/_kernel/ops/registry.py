"""Finding an op by the name that model files use."""

from __future__ import annotations

from oarlock._kernel.op import BUILT_IN, Op
from oarlock._kernel.ops import losses, neural, windows  # noqa: F401  # only ever found by name
from oarlock._kernel.plugins.manager import table
from oarlock._kernel.plugins.offers import absent_plugins_hint, merge_offers


def _plugin_ops() -> dict[str, Op]:
    offered: dict[str, Op] = merge_offers("oarlock_ops", "op")
    if taken := sorted(offered.keys() & BUILT_IN.keys()):
        raise RuntimeError(f"a plugin declares ops that oarlock already has: {taken}; give them other names")
    return offered


def find_op(name: str) -> Op:
    """The op called `name`: a built-in one, or one that a plugin declares with `oarlock_ops`."""
    op = BUILT_IN.get(name) or table("ops", _plugin_ops).get(name)
    if op is None:
        raise LookupError(
            f"there is no op {name!r}; install the plugin that declares it with the oarlock_ops hook."
            + absent_plugins_hint("oarlock_ops")
        )
    return op
