"""One fit: the step, the loop, the loader and its checkpoints."""
