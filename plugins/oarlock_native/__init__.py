"""Compiles CPU plans to vector code with llvmlite. It needs no call, and has no public names."""

__all__: list[str] = []
