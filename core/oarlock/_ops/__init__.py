"""The op library, the functions written in it, and Tensor's methods."""

from oarlock._ops import (  # noqa: F401  # they register with the kernel
    attention,
    biased,
    large_ops,
    losses,
    methods,
    neural,
    packed,
    pooling,
    resizing,
    windows,
)
from oarlock._ops.recurrent import ops  # noqa: F401
from oarlock._ops.replay import backward, forward  # noqa: F401
