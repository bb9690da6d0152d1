"""What was held out, metrics, intervals, and the choices made on validation."""
