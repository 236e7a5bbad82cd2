"""Choosing each layer's recipe by its time and its harm, and training the pruned layers back."""
