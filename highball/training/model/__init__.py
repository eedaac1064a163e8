"""A rank's part of the model, and a whole stored model in one process."""
