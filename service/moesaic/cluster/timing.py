"""The periods that health checks and shutdown must agree on, in seconds."""

HEALTH_PERIOD_S = 1.0
DRAIN_S = 20.0  # open requests may run this long after a stop, and are then aborted
STOP_S = DRAIN_S + 5  # what has not ended by now is killed
