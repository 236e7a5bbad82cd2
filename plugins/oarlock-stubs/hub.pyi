from oarlock_hub import *
