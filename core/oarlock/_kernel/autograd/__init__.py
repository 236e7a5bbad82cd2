"""Reverse-mode differentiation, over real and symbolic tensors alike."""
