"""How ranks that step together combine their gradients: the exact modes."""
