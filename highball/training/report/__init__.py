"""From metrics files to one page of charts."""
