"""Replicas that come and go: heartbeats, a numbered quorum, and a commit vote on every sync."""
