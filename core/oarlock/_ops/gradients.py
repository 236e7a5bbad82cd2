"""Asking the engine for the gradients of several tensors at once."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from oarlock._kernel.autograd.engine import Walk, edge_key, run_backward
from oarlock._kernel.autograd.row_sparse import is_row_sparse
from oarlock._kernel.base.choices import require_choice
from oarlock._kernel.ir.graph import edge_to

if TYPE_CHECKING:
    from collections.abc import Sequence

    from oarlock._kernel.ir.tensor import Tensor


def backward_from(
    tensors: Tensor | Sequence[Tensor],
    grad_tensors: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool = False,
) -> None:
    """One backward from several tensors, each with its own gradient; ones by default."""
    roots = [pair for pair in _pair_with_gradients(tensors, grad_tensors) if not pair[0].stop_gradient]
    if roots:
        run_backward(roots, retain_graph)


def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    grad_outputs: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool = False,
    no_grad_vars: Tensor | Sequence[Tensor] | None = None,
) -> list[Any]:
    """The gradients of `outputs` for each of `inputs`. No leaf's `.grad` changes, and no leaf's hook fires.

    Args:
        outputs: What to differentiate.
        inputs: Leaves or interior tensors.
        grad_outputs: The gradient of each output itself; ones by default.
        retain_graph: Keep the graph for another backward; by default, only with `create_graph`.
        create_graph: Make the results differentiable in turn.
        only_inputs: Must be true, as in Paddle.
        allow_unused: Give `None`, and no error, for an input that the outputs do not depend on.
        no_grad_vars: Tensors to treat as constants.
    """
    require_choice("only_inputs", only_inputs, True)
    roots, wanted = _pair_with_gradients(outputs, grad_outputs), _as_list(inputs)
    keys = [edge_key(edge_to(tensor)) for tensor in wanted]
    retains = create_graph if retain_graph is None else retain_graph
    with Walk(retain_graph=retains, create_graph=create_graph, targets=set(keys) - {None}) as walk:
        walk.cut = {
            edge_key(edge_to(tensor)) for tensor in _as_list(no_grad_vars if no_grad_vars is not None else [])
        }
        walk.run(roots)
        found = walk.reached | {key: gradient for key, (_, gradient) in walk.leaves.items()}
        for tensor, key in zip(wanted, keys, strict=True):
            if key not in found and not allow_unused:
                raise ValueError(
                    f"the outputs have no gradient for {tensor.name}; check stop_gradient along the way, "
                    "or pass allow_unused=True"
                )
        results = [_clone_gradient(found[key]) if key in found else None for key in keys]
        walk.end(walk, {})
    return results


def _as_list(items: Any) -> list[Any]:
    return list(items) if isinstance(items, list | tuple) else [items]


def _pair_with_gradients(outputs: Any, grad_outputs: Any) -> list[tuple[Tensor, Tensor | None]]:
    roots = _as_list(outputs)
    seeds = [None] * len(roots) if grad_outputs is None else _as_list(grad_outputs)
    if len(seeds) != len(roots):
        raise ValueError(f"there are {len(roots)} outputs, but {len(seeds)} grad_outputs; give one for each")
    return list(zip(roots, seeds, strict=True))


def _clone_gradient(grad: Tensor) -> Tensor:
    return grad.with_values(grad.values().clone()) if is_row_sparse(grad) else grad.clone()
