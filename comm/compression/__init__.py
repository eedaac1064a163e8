"""The compression codec: a reference in torch, and fused CPU and CUDA kernels that produce the same bytes."""
