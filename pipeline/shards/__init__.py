"""Finding, reading and writing shards."""
