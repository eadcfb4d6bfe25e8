"""`shardtok demo`: the real job, from a dozen photographs to a picture of their ids."""
