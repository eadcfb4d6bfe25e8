"""Finding shards, reading them in each input format, and writing them."""
