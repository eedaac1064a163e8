"""A host and its sites, each in its own home behind NAT."""
