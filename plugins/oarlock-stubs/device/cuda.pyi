from oarlock_cuda import *
