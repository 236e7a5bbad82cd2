"""Saving state, and putting it back."""
