"""Whether a model survives kills and odd rows."""
