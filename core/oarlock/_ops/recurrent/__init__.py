"""Recurrent layers: the formulas of one step, and the ops that repeat it along a sequence."""
