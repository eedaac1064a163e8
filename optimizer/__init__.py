"""Flat weight buffers, mixed precision, offloading, and the optimizer step."""
