"""Running micro-batches through stages: schedules and their executor."""
