import oarlock_amp.static as amp
import oarlock_asp as sparsity

__all__ = ["amp", "sparsity"]
