"""`shardtok show`: one sample or one packed sequence, read from one shard."""
