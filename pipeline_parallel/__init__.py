"""Pipeline parallelism: the schedules, the executor that runs them, and the transfers between stages."""
