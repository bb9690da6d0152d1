"""How fast popshift is on one machine, side by side with its peers."""
