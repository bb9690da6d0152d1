"""How time and memory change with the number of ranks and the size of the log."""
