"""`oarlock inspect`."""

from __future__ import annotations

import json
import math
from collections import Counter
from typing import TYPE_CHECKING, Any

import click
import numpy as np

from oarlock.commands import plain_errors, print_table, printable
from oarlock.extension.devices import storage_of
from oarlock.extension.files import format_of, open_model
from oarlock.extension.ops import Dim
from oarlock.extension.sparsity import find_pattern
from oarlock_asp.planning import pattern_as_read, weights_of
from oarlock_compress._models import weight_kernels
from oarlock_compress._recipes import PATTERN_NAMES
from oarlock_hub.samples import origin_of
from oarlock_quant.quantizing import int8_weights

if TYPE_CHECKING:
    from oarlock.extension.ops import Spec
    from oarlock.jit import TranslatedLayer


@click.command()
@click.argument("name", metavar="MODEL")
@click.option("--plan", is_flag=True, help="Also show each step that runs, with its kernel.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of tables.")
def inspect(name: str, plan: bool, as_json: bool) -> None:
    """Describe a model: its inputs, outputs, ops and weights."""
    with plain_errors():
        model = (source := open_model(name)).load()
        size = format_of(source.file).stored_bytes(source.file) if source.file else 0
        facts = {"file": source.name, "bytes": size, **origin_of(model), **_facts(model)}
        facts |= {"plan": str(model.plan())} if plan else {}
    if as_json:
        click.echo(json.dumps(facts, indent=2))
        return
    pruned = sum(weight["pattern"] is not None for weight in facts["weights"])
    int8 = sum(weight["dtype"] in ("int8", "uint8") for weight in facts["weights"])
    click.echo(
        f"{printable(source.name)}: {facts['bytes']:,} bytes, {facts['parameters']:,} parameters; "
        f"{pruned} of {len(facts['weights'])} weights are pruned{f', and {int8} are int8' if int8 else ''}\n"
    )
    if "task" in facts:
        revision = f" at revision {facts['revision']}" if facts["revision"] else ""
        click.echo(printable(f"For {facts['task']}, from {facts['source']}{revision}\n"))
    ends = [
        (side[:-1], one["name"], one["dtype"], _listed(one["shape"]))
        for side in ("inputs", "outputs")
        for one in facts[side]
    ]
    print_table(["", "name", "dtype", "shape"], ends)
    print_table(["weight", "shape", "dtype", "keep", ">density", "kernel"], map(_row, facts["weights"]))
    click.echo(printable("ops: " + ", ".join(f"{count} {op}" for op, count in facts["ops"].items())))
    if plan:
        click.echo(printable(f"\n{facts['plan']}"))


def _row(weight: dict[str, Any]) -> list[object]:
    sparsity = weight["pattern"] or "dense", f"{weight['density']:.0%}"
    return [weight["name"], weight["shape"], weight["dtype"], *sparsity, weight["kernel"] or ""]


def _listed(shape: list[Any]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def _end(name: str, spec: Spec) -> dict[str, Any]:
    shape = [str(size) if isinstance(size, Dim) else size for size in spec.shape]
    return {"name": name, "dtype": spec.dtype.name, "shape": shape}


def _facts(model: TranslatedLayer) -> dict[str, Any]:
    program, kernels = model.program(), weight_kernels(model)
    by_parameter = {one.parameter: one for one in weights_of(model)}
    weights = []
    found: dict[str, Any]
    for path, weight in model.named_parameters():
        if (read := by_parameter[weight]).uses or weight.ndim > 1:
            storage = storage_of(weight)
            pattern = storage.pattern or pattern_as_read(read)
            pattern = pattern or (None if read.axis is None else find_pattern(storage, read.axis))
            density = np.count_nonzero(weight.numpy()) / max(int(weight.size), 1)
            found = {"pattern": pattern and str(pattern), "density": density, "kernel": kernels.get(weight)}
            weights.append(_end(path, weight.spec) | found)
    quantized = int8_weights(model)
    for one in quantized:
        found = {
            "pattern": PATTERN_NAMES[one.pattern],
            "density": one.density(),
            "kernel": kernels.get(one.values),
        }
        weights.append({"name": one.name, "dtype": one.values.dtype.name, "shape": list(one.shape)} | found)
    shapes: list[Any] = [one.shape for one in model.parameters()] + [list(one.shape) for one in quantized]
    return {
        "parameters": sum(map(math.prod, shapes)),
        "inputs": [_end(str(spec.name), program.var(str(spec.name)).spec) for spec in model.input_spec],
        "outputs": [
            _end(name, value.spec)
            for name, value in zip(model.output_names, model.output_values(), strict=True)
        ],
        "ops": dict(Counter(node.op.name for node in program.nodes).most_common()),
        "weights": weights,
    }
