"""Hydra groups, shipped in the wheel as `distrib.configs`."""
