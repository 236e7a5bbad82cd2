"""The kernels, one family to a file. Each takes its sizes at run time, so it serves every shape."""
