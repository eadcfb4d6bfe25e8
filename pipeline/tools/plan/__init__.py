"""`shardtok plan`: what the shards still to do will give and cost, from a bounded sample."""
