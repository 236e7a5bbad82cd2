"""Tables and errors on a terminal."""

from __future__ import annotations

import contextlib
import warnings
from typing import TYPE_CHECKING, Any

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Sequence

_PIPED_WIDTH = 240  # so that a row in a log stays on one line


def printable(text: object) -> str:
    """Names come from users' files, and must not steer the terminal."""
    return "".join(one if one.isprintable() or one == "\n" else repr(one)[1:-1] for one in str(text))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with ">" puts its column to the right. Nothing is read as markup."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, show_header=any(headings))
    for heading in headings:
        justify: Any = "right" if heading.startswith(">") else "left"
        table.add_column(Text(printable(heading.removeprefix(">"))), justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console() if Console().is_terminal else Console(width=_PIPED_WIDTH)
    console.print(table)
    console.print()


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """In a block, bad input ends the command with its message, and a warning is one line on stderr."""
    with warnings.catch_warnings():
        warnings.simplefilter("default", UserWarning)
        warnings.showwarning = lambda message, *_, **__: click.echo(
            f"Warning: {printable(message)}", err=True
        )
        try:
            yield
        except (ImportError, IndexError, MemoryError, OSError, ValueError) as error:
            raise click.ClickException(
                printable("\n".join([str(error), *getattr(error, "__notes__", ())]))
            ) from error
