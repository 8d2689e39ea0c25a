"""Settings, errors and the values that cross layers. No torch."""
