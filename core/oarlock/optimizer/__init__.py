"""Optimizers. The same code updates parameters eagerly and records the update into a Program."""

from oarlock.optimizer._base import Optimizer
from oarlock.optimizer._rules import SGD, Adam, Momentum

__all__ = ["SGD", "Adam", "Momentum", "Optimizer"]
