"""The Parquet format: a file is a shard, and a row is a sample."""
