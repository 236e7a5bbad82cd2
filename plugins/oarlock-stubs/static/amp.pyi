from oarlock_amp.static import *
