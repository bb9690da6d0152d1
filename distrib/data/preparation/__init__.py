"""Making a dataset from a log that has been read."""
