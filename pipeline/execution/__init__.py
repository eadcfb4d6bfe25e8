"""Running workers over shards: the driver, the tracker, and the executors."""
