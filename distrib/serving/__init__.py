"""Lists and vectors from a finished run."""
