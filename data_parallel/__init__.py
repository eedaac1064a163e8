"""How replicas agree: one file for each --dp-mode."""
