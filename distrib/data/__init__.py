"""Logs in, datasets out: reading, ids, splits, indexes, the stream and synthetic logs."""
