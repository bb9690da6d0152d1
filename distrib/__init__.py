"""Recommenders that hold up when item popularity shifts."""
