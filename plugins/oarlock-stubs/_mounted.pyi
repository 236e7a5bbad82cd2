# For type checkers only: what the shipped plugins mount with `oarlock_namespaces`. Core knows none of them.

import oarlock_amp as amp
import oarlock_hub as hub
import oarlock_mpi as distributed
import oarlock_onnx as onnx
import oarlock_runner as runner
import oarlock_startup as startup
from oarlock_compress.api import compress
from oarlock_hub import pipeline
from oarlock_mpi import DataParallel

__all__ = ["DataParallel", "amp", "compress", "distributed", "hub", "onnx", "pipeline", "runner", "startup"]
