"""Whole jobs: the walk through time, the commands that take it, and their claims to a folder."""
