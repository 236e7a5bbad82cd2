"""Tensor functions that are written in ops and add none. No backend needs to know them."""
