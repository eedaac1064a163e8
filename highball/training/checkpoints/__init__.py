"""Saving and resuming runs. The format is described in docs/checkpoints.md."""
