"""The kernel. Nothing here is public: the modules of `oarlock` re-export what is."""

# Tensor's methods are the ops, and the ops make Tensors. That circle closes only when entered here.
import oarlock._kernel.tensor

# isort: split
import oarlock._kernel.methods  # noqa: F401
