"""Compression: a torch reference, and fused kernels that give the same bytes."""
