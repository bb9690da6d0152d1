"""How good the lists are under other protocols than the future test."""
