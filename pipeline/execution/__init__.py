"""Runs a task over shards: planning, attempts, retries and commits, for any kind of work."""
