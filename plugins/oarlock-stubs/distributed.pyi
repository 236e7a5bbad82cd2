from oarlock_mpi import *
