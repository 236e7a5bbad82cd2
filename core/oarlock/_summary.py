"""summary: a table of a model's layers."""

from __future__ import annotations

import itertools
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import oarlock
from oarlock import Tensor
from oarlock.extension.programs import eager_mode
from oarlock.extension.training import Layer, refuse_real_paddle

if TYPE_CHECKING:
    from collections.abc import Iterable


def summary(net: Layer, input_size: Any = None, dtypes: Any = None, input: Any = None) -> dict[str, int]:
    """Run `net` once in eval mode, print each layer's shapes and parameters, and return the totals.

    Args:
        net: The model. Its modes and state stay as they are.
        input_size: A shape or an `InputSpec`, or a list of them. A size of `None` or -1 is taken as 1.
        dtypes: One dtype for the inputs, or one for each.
        input: In place of `input_size`, a tensor or a list or dict of them.
    """
    refuse_real_paddle(net, input_size, dtypes, input)
    if (input is None) == (input_size is None):
        raise ValueError("summary needs either input_size or input")
    rows: list[tuple[str, ...]] = []

    def note(layer: Layer, inputs: Any, outputs: Any) -> None:
        own = layer.parameters(include_sublayers=False)
        if own or not layer.sublayers():
            rows.append(
                (
                    paths[id(layer)],
                    type(layer).__name__,
                    _shapes(inputs),
                    _shapes(outputs),
                    f"{_count(own):,}",
                )
            )

    paths = {id(layer): path for path, layer in net.named_sublayers(include_self=True)}
    with ExitStack() as stack, eager_mode(), oarlock.no_grad():
        for layer in net.sublayers(include_self=True):
            stack.callback(setattr, layer, "training", layer.training)
            stack.enter_context(layer.register_forward_post_hook(note))
        if parameters := net.parameters():
            stack.enter_context(oarlock.device.device_guard(parameters[0].place))
        net.eval()
        given = _inputs(input_size, dtypes) if input is None else input
        if isinstance(given, dict):
            net(**given)
        else:
            net(*(given if isinstance(given, list | tuple) else [given]))

    totals = {
        "total_params": _count(parameters),
        "trainable_params": _count(p for p in parameters if p.trainable),
    }
    _print(rows, totals)
    return totals


def _inputs(sizes: Any, dtypes: Any) -> list[Tensor]:
    several = isinstance(sizes, list | tuple) and not all(isinstance(size, int | None) for size in sizes)
    listed = list(sizes) if several else [sizes]
    each = dtypes if isinstance(dtypes, list | tuple) else [dtypes] * len(listed)
    return [
        oarlock.zeros(
            [size if isinstance(size, int) and size >= 0 else 1 for size in getattr(one, "shape", one)],
            getattr(one, "dtype", dtype) if dtype is None else dtype,
        )
        for one, dtype in zip(listed, each, strict=True)
    ]


def _count(parameters: Iterable[Tensor]) -> int:
    return sum(int(parameter.size) for parameter in parameters)


def _shapes(item: Any) -> str:
    if isinstance(item, list | tuple):
        return ", ".join(filter(None, map(_shapes, item)))
    return str(item.shape) if isinstance(item, Tensor) else ""


def _print(rows: list[tuple[str, ...]], totals: dict[str, int]) -> None:
    from rich import box, console, table  # slow to import

    shown = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in ("Layer", "Type", "Input shape", "Output shape", "Parameters"):
        shown.add_column(heading, justify="right" if heading == "Parameters" else "left", overflow="fold")
    for row, _ in itertools.groupby(rows):  # a cell is called at every position
        shown.add_row(*row)
    printer = console.Console(markup=False, emoji=False, highlight=False)
    printer.print(shown)
    printer.print(
        f"Total params: {totals['total_params']:,}\nTrainable params: {totals['trainable_params']:,}"
    )
