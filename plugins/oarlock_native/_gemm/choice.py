"""Whether a pruned weight runs on the sparse kernels or the dense one.

The weight alone decides how it is held, so it has one form, and a run never waits for the choice.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from oarlock_native._kernels.sparse_layout import SparseLayout

if TYPE_CHECKING:
    from oarlock.extension.sparsity import NMPattern
    from oarlock_native._gemm.config import GemmConfig


_SHORTEST_SIDE = 64
_ROWS_WORTH_PACKING = 56


def sparse_layout(pattern: NMPattern | None) -> SparseLayout | None:
    """`None` if the sparse kernels cannot take the pattern, or would gain nothing from it."""
    if pattern is None or 2 * pattern.keep > pattern.m:
        return None
    layout = SparseLayout(pattern.keep, pattern.m)
    return layout if layout.groups else None


def is_too_narrow(config: GemmConfig, outputs: int) -> bool:
    return outputs < config.sparse.fewest_outputs and not os.environ.get("OARLOCK_ALWAYS_SPARSE")


def rows_worth_packing() -> int:
    """With fewer, packing a weight's non-zeros for one product costs more than its zeros save."""
    return 0 if os.environ.get("OARLOCK_ALWAYS_SPARSE") else _ROWS_WORTH_PACKING


def pays_in_training(K: int, N: int) -> bool:
    """Whether a weight that changes in every step is large enough, since both A and C must be transposed."""
    return min(K, N) >= _SHORTEST_SIDE or bool(os.environ.get("OARLOCK_ALWAYS_SPARSE"))
