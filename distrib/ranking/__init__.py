"""The one exact top-k."""
