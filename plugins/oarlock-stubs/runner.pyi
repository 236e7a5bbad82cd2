from oarlock_runner import *
