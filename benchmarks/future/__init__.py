"""The future test: a tool gets a log's past, and its lists are scored on what came next."""
