"""Groups of ranks that exchange tensors, and the backends that carry them."""
