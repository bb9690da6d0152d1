"""A run on disk: its options, manifest and weights."""
