"""Recording a model's ops a second time, in a copy of its Program, with some layers changed."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

import oarlock
from oarlock import static
from oarlock.extension.files import mark_loaded
from oarlock.extension.ops import converting_inputs, is_float
from oarlock.extension.programs import eager_mode

if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterator, Sequence
    from typing import Any

    from numpy.typing import NDArray

    from oarlock import Tensor
    from oarlock.extension.programs import Node, Value
    from oarlock.jit import TranslatedLayer
    from oarlock_asp.samples import MaskInput
    from oarlock_quant.quantizing import Site


def constant(array: NDArray[Any]) -> Tensor:
    with eager_mode():
        mark_loaded(tensor := oarlock.to_tensor(array, array.dtype))
    return tensor


class Replay:
    """What does not depend on one of `sites` is shared with the original.

    Args:
        replaces: Whether each site gets another product. It then counts as the last node of its epilogue.

    Attributes:
        nodes: Those that run again.
        outputs: The values asked for that depend on a site.
    """

    def __init__(
        self,
        model: TranslatedLayer,
        sites: Sequence[Site],
        outputs: Collection[Value],
        *,
        replaces: bool = True,
    ) -> None:
        self.program, self.startup = model.program().clone(), static.Program()
        starts = {site.epilogue.last: site for site in sites}
        self._sites = starts if replaces else {}
        self._again: dict[Value, Tensor] = {}
        needed, nodes = set(outputs), []
        for node in reversed(self.program.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(self.inputs(node))
                nodes.append(node)
        changed: set[Value] = set()
        self.nodes: list[Node] = []
        for node in reversed(nodes):
            # An op whose size depends on the data would get another size, so the original's result stays.
            if node in starts or not (changed.isdisjoint(node.inputs) or node.dynamic_dims):
                changed.update(node.outputs)
                self.nodes.append(node)
        self.outputs = [value for value in outputs if value in changed]

    def inputs(self, node: Node) -> Sequence[Value]:
        site = self._sites.get(node)
        return node.inputs if site is None else [site.source, *filter(None, [site.addend])]

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with (
            static.program_guard(self.program, self.startup),
            converting_inputs(None),
            oarlock.set_grad_enabled(True),
        ):
            yield

    def original(self, value: Value) -> Tensor:
        return self.program.var(value.name).detach()

    def read(self, value: Value) -> Tensor:
        return self._again[value] if value in self._again else self.original(value)

    def real(self, mask: MaskInput | None) -> Tensor | None:
        """1.0 at the positions that are no padding."""
        if mask is None:
            return None
        marks = self.program.var(mask.name)
        first, *_, last = marks.spec.shape
        return (marks.reshape([first, last]).astype("float32") == mask.real_value).astype("float32")

    def run(
        self,
        after: Callable[[Value, Tensor], Tensor],
        product: Callable[[Site, Tensor], Tensor] | None = None,
    ) -> None:
        """`after` may replace any result, and `product` gives that of each site that is replaced."""
        for node in self.nodes:
            if product and (site := self._sites.get(node)):
                results = [site.result(product(site, site.operand(self.read(site.source))), self.read)]
            else:
                results = list(node.op.apply(*map(self.read, node.inputs), **node.attributes))
            self._again.update(zip(node.outputs, map(after, node.outputs, results), strict=True))

    def block_ends(self, layers: Collection[Node]) -> list[Value]:
        """Values through which all change passes, such as a residual stream's, with two `layers` between."""
        last_read = {value: at for at, node in enumerate(self.nodes) for value in self.inputs(node)}
        last_read |= dict.fromkeys(self.outputs, len(self.nodes))
        live: set[Value] = set()
        ends: list[Value] = []
        passed, latest = 0, None
        for at, node in enumerate(self.nodes):
            if node in layers and latest is not None:
                ends.append(latest)
                passed, latest = 0, None
            passed += node in layers
            live = {value for value in (*live, *node.outputs) if last_read.get(value, 0) > at}
            if passed > 1 and len(live) == 1 and is_float((only := next(iter(live))).spec.dtype):
                latest = only
        return ends if latest is None or latest in self.outputs else [*ends, latest]
