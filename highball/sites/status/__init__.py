"""`highball status`: a host's run as JSON, as a table, and as a live page."""
