"""No training: every user gets the items by count, decayed with a half-life chosen on the validation split."""

from distrib.models.method import Method


class Popular(Method):
    """With no tables, every user is ranked by the fallback."""
