"""Writes hook-reference.md from the hook specifications. `make docs` runs it."""

import ast
import inspect
from pathlib import Path

from oarlock_hookspecs import hooks

PAGE = Path(__file__).with_name("hook-reference.md")
INTRODUCTION = """<!-- `make docs` writes this from the docstrings in oarlock_hookspecs/hooks.py. -->

# Hook reference

Mark each implementation with `@oarlock.hookimpl`. It takes only the arguments that it needs. What plugins
offer comes first here, and then the events, whose order is in [Hooks](hooks.md).
"""


def render() -> str:
    parts = [INTRODUCTION]
    for hook in ast.parse(inspect.getsource(hooks)).body:
        if isinstance(hook, ast.FunctionDef) and hook.returns:
            signature = f"`{hook.name}({ast.unparse(hook.args)}) -> {ast.unparse(hook.returns)}`"
            parts.append(f"## {hook.name}\n\n{signature}\n\n{ast.get_docstring(hook)}\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
