"""Splitting a transformers model into pipeline stages and tensor-parallel shards, loading it and exporting it."""
