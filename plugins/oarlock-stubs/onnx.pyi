from oarlock_onnx import *
