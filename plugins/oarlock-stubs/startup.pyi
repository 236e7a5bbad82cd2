from oarlock_startup import *
