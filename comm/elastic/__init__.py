"""Replicas that come and go: heartbeats, a numbered membership, and a vote on every sync."""
