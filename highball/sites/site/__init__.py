"""A site: ranks that take exact steps together, and sync with a host through their first rank, the leader."""
