"""Tracing a layer into a model file, and back."""
