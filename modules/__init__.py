"""Cutting a transformers model into stages, loading it and exporting it."""
