"""The periods that health checks and shutdown must agree on, in seconds."""

HEALTH_PERIOD_S = 1.0
PULSE_PERIOD_S = 0.5  # a group asks each of its ranks this often how far it has come
FAULT_SETTLE_S = 1.5  # after one rank's failure, time to hear of the one that caused it
STEP_TIMEOUT_S = {"cuda": 30.0, "cpu": 300.0}
DRAIN_S = 20.0  # open requests may run this long after a stop, and are then aborted
STOP_S = DRAIN_S + 5  # what has not ended by now is killed
