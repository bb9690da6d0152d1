"""What is known about the items beside the log."""
