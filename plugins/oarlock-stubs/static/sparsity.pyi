from oarlock_asp import *
