import oarlock_cuda as cuda

__all__ = ["cuda"]
