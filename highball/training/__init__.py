"""The training loop with its settings, checkpoints and metrics."""
