"""Exact top-k, metrics and intervals."""
