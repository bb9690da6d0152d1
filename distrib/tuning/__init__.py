"""Searching a method's options on the validation split."""
