"""Reordering channels so that pruning keeps more, while the model computes the same."""
