"""Flat weight buffers, precision, and the step from gradients to new weights."""
