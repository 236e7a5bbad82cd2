"""Thin bindings of the NVIDIA libraries that CuPy lacks, or refuses to call during a capture."""
