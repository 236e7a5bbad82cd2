"""A GEMM's operands, however they are stored."""

from __future__ import annotations

from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs

from oarlock.extension.ops import is_narrow
from oarlock.extension.sparsity import weight_use
from oarlock_native._codegen import targets
from oarlock_native._gemm.config import GemmConfig, GemmTypes, find_config

if TYPE_CHECKING:
    from collections.abc import Hashable, Mapping

    from oarlock.extension.programs import Node, Value
    from oarlock.extension.sparsity import NMPattern
    from oarlock_native._codegen.builder import Launch
    from oarlock_native._kernels.endings import Ending
    from oarlock_native._lowering.formulas import Int


class Offsets(NamedTuple):
    """An A whose element `[m, k]` is at `rows[m] + ks[k]`. Along K it is contiguous in runs of `run`."""

    rows: Hashable
    ks: Hashable
    run: Int


class Weight(NamedTuple):
    """A B that the plan never changes, and so packs only once. With its axes in `order`, it is a matrix."""

    variable: Value
    order: tuple[int, ...]


class PackedB(NamedTuple):
    """A B that comes as the operands of a packed op. With its axes in `order`, its dense form is `[K, N]`."""

    values: Value
    indices: Value
    pattern: NMPattern
    shape: tuple[int, ...]
    order: tuple[int, ...]
    is_constant: bool


class Panels(NamedTuple):
    """A B that an earlier launch has packed for the dense kernel."""

    buffer: Hashable


class Pairing(NamedTuple):
    """For a sum over images in pairs: a word of B has two rows that are `period` apart, of `rows` in all."""

    period: Int
    rows: Int


ROUNDS_B = "rounds_b"
"""An attribute that scheduling adds: the 16-bit dtype to which packing rounds a GEMM's float32 B."""


def config_for(node: Node) -> GemmConfig | None:
    """For a node whose first two inputs and result are a GEMM's. A 16-bit variable is packed from float32."""
    a, b, c = (one.spec.dtype for one in node.inputs[:2] + node.outputs[:1])
    stored = c if is_narrow(b) and weight_use(node) else b
    return find_config(targets.host(), GemmTypes(a, stored, c, node.attributes.get(ROUNDS_B)))


class FusedEnding(NamedTuple):
    """An epilogue that a kernel runs itself: perhaps a bias, and then `ops` with their `arguments`."""

    bias: Value | None = None
    ops: Ending = ()
    arguments: Mapping[str, Value] = MappingProxyType({})


@attrs.frozen(kw_only=True)
class Gemm:
    """`C[M, N] = A[M, K] @ B[K, N] + bias`, and then `ending` or `epilogue`, for each item of a batch."""

    config: GemmConfig
    a: Hashable
    b: Hashable | Weight | PackedB | Panels
    c: Hashable
    M: Int
    N: Int
    K: Int
    bias: Hashable | None = None
    epilogue: Launch | None = None
    ending: FusedEnding = attrs.field(factory=FusedEnding)  # for the dense kernel alone
    transpose_a: bool = False
    transpose_b: bool = False
    offsets: Offsets | None = None
    pairing: Pairing | None = None
    batch: Int = 1
    a_stride: Int = 0  # from one item's A to the next

    def arguments(self) -> dict[str, Any]:
        """What the dense kernels take."""
        arguments = {name: getattr(self, name) for name in ("a", "c", "M", "N", "K", "batch", "a_stride")}
        if self.offsets:
            arguments |= {"row_offsets": self.offsets.rows, "k_offsets": self.offsets.ks}
        return arguments | self.bias_arguments() | {"epilogue": self.epilogue, **self.ending.arguments}

    def bias_arguments(self) -> dict[str, Any]:
        """Without a bias, any buffer will do, as none of it is read."""
        return {"bias": self.bias or self.c, "bias_count": self.N if self.bias else 0}
