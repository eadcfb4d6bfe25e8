"""The datasets that hand outputs and input shards to a trainer."""
