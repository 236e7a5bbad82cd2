from oarlock_amp import *
