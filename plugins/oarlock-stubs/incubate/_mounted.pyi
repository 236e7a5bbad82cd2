import oarlock_asp as asp

__all__ = ["asp"]
