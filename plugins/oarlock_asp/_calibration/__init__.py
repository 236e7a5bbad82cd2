"""Pruning with sample inputs: what each weight sees, and the methods that use it."""
