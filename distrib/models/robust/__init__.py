"""The parts of the default method, which methods/robust.py puts together."""
