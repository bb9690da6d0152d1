"""The loop, checkpoints, preemption and tracking."""
