"""The host: one process with one open port, which aggregates the sites' work and keeps the global model."""
