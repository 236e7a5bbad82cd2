"""Shortcuts for eager ops that recur, since an op costs more in Python than a small kernel does.

Each shortcut is straight-line Python, generated once. It calls the same kernels on the same arrays as the
general path in the kernel would, so results are the same to the bit, and it leaves all else to that path.
"""
