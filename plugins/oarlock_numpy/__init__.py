"""The CPU backend, on NumPy. It is the reference for every other backend."""

from oarlock_numpy._kernels import array_kernels

__all__ = ["array_kernels"]
