"""What a run will need, worked out without loading it: memory, traffic and time."""
