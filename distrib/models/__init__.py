"""Tensor maths only: no I/O, no collectives, no TorchRec."""
