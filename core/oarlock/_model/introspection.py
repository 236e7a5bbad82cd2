"""Questions about a tensor, most of them for plugins."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from oarlock._kernel.base.state import thread
from oarlock._kernel.ir.scope import real_storage
from oarlock._kernel.ir.tensor import Tensor
from oarlock._ops.sparsity import on_host

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from oarlock._kernel.base.storage import Storage
    from oarlock._kernel.ir.program import Program


def is_tensor(x: object) -> bool:
    """Whether `x` is a Tensor."""
    return isinstance(x, Tensor)


def is_symbolic(tensor: Tensor) -> bool:
    """Whether `tensor` stands for a value of a Program, and holds none itself."""
    return tensor._storage.value is not None


def program_of(tensor: Tensor) -> Program | None:
    """The Program that computes `tensor`. Variables and eager tensors have none."""
    return tensor._storage.program


def storage_of(tensor: Tensor) -> Storage:
    """The cell with the values of `tensor`. For a Program's variable, it is found in the current scope."""
    storage = tensor._storage
    return storage if storage.value is None else real_storage(storage)


def host_array(tensor: Tensor) -> NDArray[Any]:
    """The values of `tensor`, not copied if they are in main memory. Neither keep nor edit the array."""
    if thread.trace is not None:
        thread.trace.read(tensor)
    return on_host(storage_of(tensor))


def tensor_of(storage: Storage) -> Tensor:
    """A tensor over a cell, such as one around an array that a plugin has computed on a device."""
    return Tensor._wrap(storage)
