"""The command-line options that choose a table's columns."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from collections.abc import Callable


def column_options(*, with_labels: bool) -> Callable[[Any], Any]:
    """They give a command the arguments `text_columns` and perhaps `label_column`."""
    texts = click.option(
        "--text-column",
        "--image-column",
        "text_columns",
        multiple=True,
        metavar="NAME",
        help="The column of texts or of images' paths; twice for pairs. Without a header, its number from "
        "1.  [default: a usual name, such as text]",
    )
    labels = click.option("--label-column", metavar="NAME", help="That of the labels, for --metric.")
    return lambda command: texts(labels(command) if with_labels else command)
