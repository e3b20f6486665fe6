"""The training run: set-up, loop, optimiser, checkpoints and tracking."""
