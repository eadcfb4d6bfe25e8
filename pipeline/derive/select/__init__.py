"""`shardtok select`: a new output of tokens from a finished one, with no encoder."""
