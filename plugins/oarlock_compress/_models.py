"""What runs a model's weights."""

from __future__ import annotations

from oarlock import Tensor, jit
from oarlock.extension.sparsity import packed_operands
from oarlock_asp.planning import weight_uses
from oarlock_quant.quantizing import int8_operand

INT8_REFERENCE = "int8 reference, in float64"


def weight_kernels(model: jit.TranslatedLayer) -> dict[Tensor, str]:
    """For each weight of a product or a convolution, the kernels that the model's plan has for it."""
    kernels: dict[Tensor, dict[str, None]] = {}
    program = model.program()
    kernel_of = {node: step.kernel for step in model.plan().steps() for node in step.nodes}
    for use in weight_uses(program, list(kernel_of)):
        kernels.setdefault(program.var(use.view.variable.name), {})[kernel_of[use.node]] = None
    for node, kernel in kernel_of.items():
        if packed := packed_operands(node):  # its operands are named WEIGHT:values and WEIGHT:indices
            kernels.setdefault(program.var(packed.values.name.rpartition(":")[0]), {})[kernel] = None
    # A plan may hold an int8 op whole, or its decomposition.
    for name in filter(None, map(int8_operand, [*program.nodes, *kernel_of])):
        own = [kernel for node, kernel in kernel_of.items() if int8_operand(node) == name]
        kernels[program.var(name)] = dict.fromkeys(own or [INT8_REFERENCE])
    return {weight: ", ".join(names) for weight, names in kernels.items()}
