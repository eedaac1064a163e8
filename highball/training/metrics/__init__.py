"""What a run reports: the terminal, the metrics file, wandb and traces."""
